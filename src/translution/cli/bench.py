"""`translution bench`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from translution.bench import table
from translution.bench.cases import SUITES, Case

FORMAT_VERSION = 1

Suite = Literal["layers", "shapes", "long", "options", "decoding"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Check the layers against the reference, then time them beside torch.mm, attention and a per-pair gather."""

    suite: tuple[Suite, ...] = ("layers", "long", "decoding")
    """The built-in cases to run."""
    mixer: str | None = None
    """Run one case of your own instead: this mixer, on the input that the next flags describe."""
    grid: tuple[int, ...] = (7, 7)
    """The input's shape."""
    batch_size: int = 8
    dim: int = 192
    heads: int = 3
    causal: bool = False
    class_token: bool = False
    backend: Literal["auto", "torch", "native", "triton"] = "auto"
    device: str = "cpu"
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The layers' precision. Anything but float32 runs under autocast."""
    seconds: float = 3.0
    """About how long to time each case."""
    out: Path | None = None
    """Also write the figures to this JSON file."""


def _own_case(options: Options, mixer: str) -> Case:
    return Case(
        mixer, options.grid, options.batch_size, options.causal, options.class_token, options.dim, options.heads
    )


def run(options: Options) -> None:
    if options.mixer is None and _own_case(options, "") != _own_case(Options(), ""):
        raise ValueError("the flags that describe an input need --mixer, such as --mixer alpha")
    if options.out is not None and (options.out.is_dir() or not options.out.parent.is_dir()):
        raise ValueError(f"--out must be a file in a folder that exists, got {options.out}")

    import torch

    from translution import checks
    from translution.bench import decoding, layers, measure
    from translution.training.world import choose_device

    checks.whole("--batch-size", options.batch_size)
    device, dtype = choose_device(options.device), getattr(torch, options.dtype)
    about = {**measure.machine(device), "dtype": options.dtype}
    print(", ".join(f"{name}: {value}" for name, value in about.items()))
    suites = SUITES if options.mixer is None else {"own": [_own_case(options, options.mixer)]}
    results: dict[str, Any] = {}
    for suite in options.suite if options.mixer is None else suites:
        if suite == "decoding":
            print(f"\ndecoding: gpt-a, batch 1, up to {decoding.CONTEXT} tokens\n")
            rows = decoding.run_decoding(backend=options.backend, device=device)
            results[suite] = table.print_table(table.DECODING_COLUMNS, rows)
            continue
        print(f"\n{suite}: forward plus backward; memory is the peak beyond weights and their gradients\n")
        settings: dict[str, Any] = {"backend": options.backend, "device": device, "dtype": dtype}
        gather = suite in ("layers", "own")
        rows = (layers.run_case(case, seconds=options.seconds, gather=gather, **settings) for case in suites[suite])
        first, *others = table.LAYER_COLUMNS if gather else table.LAYER_COLUMNS[:-2]
        results[suite] = table.print_table(
            [first._replace(width=max(len(c.mixer) for c in suites[suite])), *others], rows
        )
    if options.out is not None:
        figures = {"format_version": FORMAT_VERSION, "machine": about, "suites": results}
        options.out.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
