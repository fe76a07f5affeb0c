"""A run as a folder for transformers: config, weights, tokenizer and model card."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from translution import __version__, atomic
from translution.hf.folders import quietly
from translution.hf.model import RUN_FOLDER, TranslutionConfig, TranslutionForCausalLM
from translution.hf.tokenizer import as_transformers
from translution.layers.registry import describe_mixers
from translution.runs.data import load_fitted, save_fitted
from translution.runs.folder import RUN, read_run
from translution.runs.opening import open_run

CARD = "README.md"

_SIGNATURE = "<!-- Written by translution export. With this line, another export may replace the folder's files. -->"
_OPTIONAL = ("tokenizer.json", "tokenizer_config.json", f"{RUN_FOLDER}/tokenizer.json")
_USAGE = """```python
import translution.hf  # teaches transformers this architecture
from transformers import AutoModelForCausalLM{0}

name = "..."  # this folder, or its name on the Hub
model = AutoModelForCausalLM.from_pretrained(name)
{1}```"""


def export_folder(run: str | os.PathLike[str], out: Path) -> dict[str, str]:
    """Returns what the folder's model takes."""
    own, kind = open_run(run, device=torch.device("cpu"))
    if own.config.family != "gpt":
        raise ValueError(f"--format transformers is for a language model that generates, and {run} is none")
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} is a file; expected a folder, so choose another --out")
    tokenizer = as_transformers(kind.tokenizer, None if own.any_length else own.config.context)
    end = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), kind.tokenizer.end)
    with torch.device("meta"):
        model = TranslutionForCausalLM(TranslutionConfig(**end).describe(own.config))
    model.model.load_state_dict(own.state_dict(), assign=True)

    out.mkdir(parents=True, exist_ok=True)
    with atomic.writing(out), atomic.staging(out) as staged, quietly():
        model.save_pretrained(staged)
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        # The hashes of the run's text stay at home. Its validation cut follows from the seed.
        fitted = load_fitted(Path(run).expanduser())
        cut = replace(fitted.cut, trained=fitted.cut.trained[:0], held=fitted.cut.held[:0])
        save_fitted(replace(fitted, cut=cut), staged / RUN_FOLDER)
        (staged / CARD).write_text(_card(Path(run).expanduser(), own, kind, tokenizer is not None), encoding="utf-8")
        _publish(staged, out)
    takes = f"{kind.tokenizer.unit}s" if tokenizer is not None else "token ids, and has no tokenizer"
    return {"translution": __version__, "task": kind.task.name, "input": takes}


def _publish(staged: Path, out: Path) -> None:
    """Until the config is in place, the folder does not load."""
    names = sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file())
    taken = [name for name in (*names, *_OPTIONAL) if (out / name).exists()]
    exported = (out / CARD).is_file() and _SIGNATURE.encode() in (out / CARD).read_bytes()
    if taken and (not exported or (out / "training_args.bin").exists()):
        raise FileExistsError(f"{out} has a {taken[0]}, and is no earlier export; choose another --out")
    for name in sorted({*taken} - {CARD}, key=lambda name: name != "config.json"):
        (out / name).unlink()
    (out / RUN_FOLDER).mkdir(exist_ok=True)
    for name in sorted(names, key=lambda name: (name == "config.json", name != CARD)):
        (staged / name).chmod(out.stat().st_mode & 0o666)  # safetensors ignores the umask
        atomic.publish(staged / name, out / name)


def _card(run: Path, model: Any, kind: Any, has_tokenizer: bool) -> str:
    """It names neither the run nor its data."""
    config, unit, record = model.config, kind.tokenizer.unit, read_run(run) if (run / RUN).is_file() else {}
    facts = {
        "parameters": f"{model.count_parameters():,}",
        "mixers": re.sub(r"[^\w ,:=+-]", lambda found: f"&#{ord(found[0])};", describe_mixers(config.mixers)),
        "width, depth and heads": f"{config.dim}, {config.depth} and {config.heads}",
        "vocabulary": f"{config.vocab:,} {unit}s",
        "context": f"{config.context:,} {unit}s" + " in training, and any length after it" * model.any_length,
    }
    for name, value in (record.get("result") or {}).items():
        if name in ("perplexity", "bits_per_byte") and isinstance(value, float):
            facts[f"validation {name.replace('_', ' ')}"] = f"{value:.4g}"
    tokenizing = (", AutoTokenizer", "tokenizer = AutoTokenizer.from_pretrained(name)\n") if has_tokenizer else ("", "")
    parts = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- translution\n---",
        _SIGNATURE,
        "# A Translution language model",
        f"A causal language model, exported by translution {__version__}. It needs that package to load.",
        _USAGE.format(*tokenizing),
        "\n".join(["| | |\n|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())]),
    ]
    return "\n\n".join(parts) + "\n"
