"""Registers with parts of PyTorch that are too slow to import ahead of need."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Calls `action` now if the module `name` has been imported, or else as soon as it has."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            if module.__name__ != name:  # a zip file's loader serves many modules
                return execute(module)  # type: ignore[no-any-return]
            del spec.loader.exec_module
            execute(module)
            sys.meta_path.remove(self)
            self.action()

        spec.loader.exec_module = execute_then_act
        return spec
