"""`translution bench`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from translution.bench import table
from translution.bench.cases import SUITES, Case
from translution.cli import parsing
from translution.formats import Format

FORMAT = Format("translution-bench")

Suite = Literal["step", "savings", "layers", "depthwise", "shapes", "long", "options", "decoding", "scaling"]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Time whole training steps, and the layers once they agree with the reference, beside the peak rate."""

    suite: tuple[Suite, ...] = ("step", "layers", "long", "decoding")
    """The built-in cases to run."""
    mixer: str | None = None
    """Run one case of your own instead: this mixer, on the input that the next flags describe."""
    grid: tuple[int, ...] = (7, 7)
    """The input's shape, such as 160 for a sequence or 14x14 for an image's patches."""
    batch_size: int = 8
    """Examples in the input."""
    dim: int = 192
    """Width of a token."""
    heads: int = 3
    """Number of heads."""
    causal: bool = False
    """Let a token see only those before it."""
    class_token: bool = False
    """Put a class token before the grid."""
    mixers: tuple[str, ...] = ()
    """For the scaling suite, which also takes the batch size, dim, heads and causal. Unset: every mixer."""
    tokens: Sequence[int] = (64, 128, 256, 512, 1024, 2048, 4096)
    """The lengths of the scaling suite."""
    plot: Path = Path("scaling.png")
    """Where the scaling suite draws its picture."""
    backend: Literal["auto", "torch", "native", "triton"] = "auto"
    """The backend of the Translution layers."""
    device: str = "cpu"
    """Such as cpu or cuda."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Anything but float32 runs under autocast. auto is what `train` takes for whole steps, and float32 for layers."""
    seconds: float = 3.0
    """About how long to time each case."""
    out: Path | None = None
    """Also write the figures to this JSON file, whose format is translution-bench, version 1."""


def parse(args: Sequence[str]) -> Options:
    return parsing.parse(Options, "bench", args, sizes=True)


def _own_case(options: Options, mixer: str) -> Case:
    return Case(
        mixer, options.grid, options.batch_size, options.causal, options.class_token, options.dim, options.heads
    )


def _layer_precision(options: Options) -> str:
    return "float32" if options.precision == "auto" else options.precision


def _check(options: Options) -> None:
    usual, scaling = Options(), options.mixer is None and "scaling" in options.suite
    given = _own_case(options, "")
    if scaling:
        given = _own_case(usual, "")._replace(grid=given.grid, class_token=given.class_token)
    if options.mixer is None and given != _own_case(usual, ""):
        raise ValueError("the flags that describe an input need --mixer, such as --mixer alpha")
    if not scaling and (options.mixers, (*options.tokens,), options.plot) != (usual.mixers, usual.tokens, usual.plot):
        raise ValueError("--mixers, --tokens and --plot need --suite scaling; --mixer runs one case of your own")
    if options.precision == "float16" and options.mixer is None and "step" in options.suite:
        raise ValueError("`train` takes no float16, so name the suites without step, as in --suite layers")
    if not options.tokens:
        raise ValueError("--tokens needs at least one length")
    for flag, path in (("--out", options.out), ("--plot", options.plot)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} must be a file in a folder that exists, got {path}")


def _run_scaling(options: Options, settings: dict[str, Any]) -> list[Any]:
    from translution.bench import scaling
    from translution.extras import require
    from translution.layers.registry import mixers_for
    from translution.report.scaling import draw_scaling

    require("matplotlib", "plots")
    mixers = options.mixers or (*mixers_for(causal=options.causal), *scaling.LONG_FORMS)
    cases = [_own_case(options, mixer)._replace(grid=(min(options.tokens),)) for mixer in mixers]
    for case in cases:
        scaling.build(case, "meta")  # a mistake in any is named before all timing
    kind = "causal mixer" if options.causal else "mixer"
    title = f"one {kind} at batch {options.batch_size}, dim {options.dim}, {_layer_precision(options)}"
    print(f"\nscaling: {title}\n")
    rows = table.print_table(table.SCALING_COLUMNS, scaling.run_scaling(cases, options.tokens, **settings))
    draw_scaling(rows, options.plot, title.capitalize())
    print(f"\nThe picture is {options.plot}.")
    return rows


def run(options: Options) -> None:
    _check(options)

    import torch

    from translution import checks
    from translution.bench import decoding, layers, measure, savings, step
    from translution.training.world import choose_device

    checks.integer("--batch-size", options.batch_size)
    device, dtype = choose_device(options.device), getattr(torch, _layer_precision(options))
    about = {**measure.machine(device), "precision": _layer_precision(options)}
    print(", ".join(f"{name}: {value}" for name, value in about.items()))
    suites = SUITES if options.mixer is None else {"own": [_own_case(options, options.mixer)]}
    results: dict[str, Any] = {}
    settings: dict[str, Any] = {"backend": options.backend, "device": device, "dtype": dtype}
    for suite in options.suite if options.mixer is None else suites:
        if suite == "scaling":
            results[suite] = _run_scaling(options, settings)
            continue
        if suite == "step":
            print("\nstep: loading, forward, backward and Muon, as in `train`\n")
            rows = step.run_steps(
                backend=options.backend, device=device, precision=options.precision, seconds=options.seconds
            )
            results[suite] = table.print_table(table.STEP_COLUMNS, rows)
            continue
        if suite == "savings":
            print("\nsavings: forward plus backward, against the same layer without\n")
            results[suite] = table.print_table(
                table.SAVING_COLUMNS, savings.run_savings(seconds=options.seconds, **settings)
            )
            continue
        if suite == "decoding":
            print(f"\ndecoding: gpt-a, batch 1, up to {decoding.CONTEXT} tokens\n")
            rows = decoding.run_decoding(backend=options.backend, device=device)
            results[suite] = table.print_table(table.DECODING_COLUMNS, rows)
            continue
        print(f"\n{suite}: forward plus backward; memory is the peak beyond weights and their gradients\n")
        gather = suite in ("layers", "own")
        rows = (layers.run_case(case, seconds=options.seconds, gather=gather, **settings) for case in suites[suite])
        first, *others = table.LAYER_COLUMNS if gather else table.LAYER_COLUMNS[:-2]
        results[suite] = table.print_table(
            [first._replace(width=max(len(c.mixer) for c in suites[suite])), *others], rows
        )
    if options.out is not None:
        figures = {"format": FORMAT.name, "version": FORMAT.version, "machine": about, "suites": results}
        options.out.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
