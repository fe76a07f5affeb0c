"""How the files that transformers and PEFT write record a model's branches.

The branches go into the library's own weights file and their options into its own config, since `Trainer` pushes no
other files. That config also gets `NOTICE`, in a field that the library must understand. So the library stops with that
message where it would have loaded the bare host, until `translution.hf` is imported.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from translution.atomic import replacing
from translution.formats import Format
from translution.interop.adapters import Adapter, parse_adapter, read_adapter
from translution.interop.host import Host

FORMAT = Format("translution-branches")
NOTICE = "this model has Translution branches: `import translution.hf` before loading it, or use translution.load"
KEY = "translution_branches"  # of the record in a config
CONFIG, PEFT_CONFIG, BRANCHES = "config.json", "adapter_config.json", "translution.safetensors"
PEFT_PREFIX = "base_model.model.translution."  # of an adapter's tensors among PEFT's
HUB_OPTIONS = ("subfolder", "revision", "cache_dir", "token", "local_files_only")


def mark_config(folder: Path, model: Any, host: Host, adapter: Adapter) -> None:
    """Also marks the converted tower's own config, from which that tower can be loaded alone."""
    marks = {KEY: FORMAT.header() | {"host": adapter.host, "blocks": adapter.blocks}, "transformers_weights": NOTICE}
    with _editing(folder / CONFIG) as config:
        config |= marks
        for name in model.config.sub_configs:
            if getattr(model.config, name) is host.attentions[0].config:
                config[name] |= marks


def unmark_config(config: Any, source: object) -> Adapter:
    """Takes the marks off a config that transformers has read. The adapter has no tensors."""
    record = getattr(config, KEY, None)
    for part in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        for key in (KEY, "transformers_weights"):
            vars(part).pop(key, None)
    return _recorded(record, {}, source)


def mark_peft(folder: Path, base: Any, adapter: Adapter, facts: dict[str, Any], *, pickled: bool = False) -> None:
    """`facts` has the PEFT adapter's true `peft_type`, and the names of the `active` ones."""
    config = {"config": base.config.to_diff_dict()} if hasattr(base, "save_pretrained") else {}
    options = adapter._replace(model={"class": type(base).__name__, **config}).options()
    with _editing(folder / PEFT_CONFIG) as marked:
        marked |= {"peft_type": NOTICE, KEY: FORMAT.header() | options | facts}
    path = folder / f"adapter_model.{'bin' if pickled else 'safetensors'}"
    tensors = torch.load(path, weights_only=True) if pickled else load_file(path)
    tensors |= {PEFT_PREFIX + key: value for key, value in adapter.tensors.items()}
    with replacing(path) as file:
        torch.save(tensors, file) if pickled else save_file(tensors, file, {"format": "pt"})
        file.chmod(path.stat().st_mode)


def peft_branches(source: Any, options: dict[str, Any]) -> tuple[Adapter | None, dict[str, Tensor] | None]:
    """The branches saved with a PEFT adapter, in a folder or on the Hub; and its own weights, if they were read."""
    hub = {key: options[key] for key in HUB_OPTIONS if options.get(key)}
    found = import_module("transformers.utils").find_adapter_config_file(str(source), **hub)
    if found is not None and (record := json.loads(Path(found).read_bytes()).get(KEY)):
        tensors = import_module("peft").load_peft_weights(str(source), "cpu", **hub)
        own = {key.removeprefix(PEFT_PREFIX): tensors.pop(key) for key in [*tensors] if key.startswith(PEFT_PREFIX)}
        return _recorded(record, own, source), tensors
    folder = Path(source, hub.get("subfolder", ""))
    return unmarked_branches(folder) or (unmarked_branches(folder.parent) if is_named_adapter(folder) else None), None


def is_named_adapter(folder: Path) -> bool:
    """Whether PEFT wrote it while saving to the folder above. A save of its own has a card, or is a checkpoint."""
    own = any((folder / name).exists() for name in ("README.md", "trainer_state.json", BRANCHES))
    return (folder / PEFT_CONFIG).is_file() and not own


def unmarked_branches(folder: Path) -> Adapter | None:
    """Those of a folder from before there were marks. Its adapter file names the model's class, unlike a later one."""
    adapter = read_adapter(folder / BRANCHES) if (folder / BRANCHES).is_file() else None
    return adapter if adapter and (adapter.model or adapter.host.get("family") == "timm-vit") else None


def _recorded(record: Any, tensors: dict[str, Tensor], source: object) -> Adapter:
    FORMAT.version_of(source, record)
    return parse_adapter(record, tensors, source)


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    yield (config := json.loads(path.read_bytes()))
    with replacing(path) as file:
        file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
