"""`translution compare`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from translution.cli import parsing
from translution.comparison.options import CompareOptions
from translution.comparison.study import with_defaults


@dataclass(frozen=True, kw_only=True)
class Options(CompareOptions):
    """Train several mixers on the same batches, and say which is best, with their quality, speed and memory.

    It takes the flags of `train`. --init may name an earlier comparison: each mixer then starts from its own run there.
    """

    data: Positional[str]
    """Anything that `train` reads."""
    out: str
    """The folder for the runs, results.json, results.csv and index.html."""


def parse(args: Sequence[str]) -> Options:
    """Reads the flags twice: to learn the study, preset and starting model, and then over the defaults they bring."""
    given = parsing.parse(Options, "compare", args, sizes=True)
    defaults = with_defaults(given)
    return given if defaults == given else parsing.parse(Options, "compare", args, default=defaults, sizes=True)


def run(options: Options) -> None:
    from translution.comparison.running import PAGE, run_comparison
    from translution.comparison.table import as_markdown
    from translution.comparison.verdict import verdict
    from translution.display import printable

    results = run_comparison(options.data, options.out, options)
    print("", *map(printable, verdict(results)), sep="\n")
    print(f"\n{as_markdown(results)}\nThe page is {shlex.quote(str(Path(options.out, PAGE)))}.", flush=True)
    if failed := [entry for entry in results["entries"] if entry["status"] == "failed"]:
        raise ValueError("; ".join(f"{entry['name']} failed: {entry['error']}" for entry in failed))
