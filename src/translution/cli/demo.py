"""translution demo"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """Trains small attention and Translution models on moving digits, and leaves a table and a picture.

    It takes a few minutes on a laptop's CPU and downloads nothing.
    """

    out: Path = Path("runs/demo")
    """The folder for demo.png, results.md and the four runs. An earlier demo there is replaced."""
    steps: int | None = None
    """Train each model for this many steps instead, to try the set-up quickly."""


def run(options: Options) -> None:
    from translution.checks import integer
    from translution.extras import require
    from translution.report import demo
    from translution.report.demo_picture import draw_demo

    if options.steps is not None:
        integer("steps", options.steps)
    for module in ("mlxtend", "matplotlib"):
        require(module, "demo")
    out = options.out.expanduser()
    out.mkdir(parents=True, exist_ok=True)
    images, labels = demo.write_digits(out / "digits.npz")
    results = demo.train_all(out / "digits.npz", out, steps=options.steps)
    table = demo.table(results)
    (out / "results.md").write_text(table, encoding="utf-8")
    print(f"\nAccuracy on {len(labels):,} held-out digits, from one seed:\n\n{table}", flush=True)
    draw_demo(results, images, labels, out / "demo.png")
    print(f"The table is in {out / 'results.md'} and the picture in {out / 'demo.png'}.")
