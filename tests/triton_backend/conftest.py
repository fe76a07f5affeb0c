import dataclasses
import os
import sys

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# Triton reads TRITON_INTERPRET once, on import. Without a GPU, test_interpreter.py runs these files in a new process.
collect_ignore = [] if INTERPRETED or torch.cuda.is_available() else ["test_kernels.py", "test_windows.py"]


@pytest.fixture(scope="session")
def device():
    if not INTERPRETED:
        yield torch.device("cuda")
        return
    from triton.runtime import interpreter

    # Half the interpreter's time goes to overflow checks whose result it ignores, and to patching the language again
    # at each call of a helper.
    builder, patch_language, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def patch_once(function):
        if sys._getframe(1).f_locals["self"].__class__ is interpreter.GridExecutor:
            patched.clear()
        elif function.__module__ in patched:
            return None
        patched.add(function.__module__)
        scope = patch_language(function)
        # Triton 3.6 reads a loop's bound with int() of a 1-D array, which NumPy 2.4 refuses.
        scope.set_attr(interpreter.tl.tensor, "__index__", lambda self: self.handle.data.item())
        return scope

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter, "_patch_lang", patch_once)
        yield torch.device("cpu")


@pytest.fixture
def hostile_memory(monkeypatch):
    """Fills new tensors with NaN, so that an element that no kernel writes shows."""
    for home, name in [(torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")]:
        make = getattr(home, name)
        monkeypatch.setattr(home, name, lambda *args, _make=make, **options: _spoil(_make(*args, **options)))


def _spoil(x):
    return x.detach().fill_(torch.nan) if x.is_floating_point() else x


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
