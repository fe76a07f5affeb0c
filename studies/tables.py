"""Rewrites the docs' tables of results from the files in figures/.

    python studies/tables.py [COMPARISON...]

Each folder of `translution compare` that is given is first copied to figures/, under the folder's name.
"""

import json
import re
import sys
from pathlib import Path

from translution.comparison.results import RESULTS, read_results
from translution.comparison.table import cells
from translution.report.text import markdown_table

HERE = Path(__file__).parent
TABLE = re.compile(r"(<!-- figures: ([\w-]+) -->\n)(?:\|.*\n)*")


def keep(comparison: Path) -> None:
    """Stores a comparison's results with an entry a line. Copied back as results.json, the file resumes it."""
    results = json.loads((comparison / RESULTS).read_bytes())
    entries = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in results.pop("entries"))
    text = f'{json.dumps(results).removesuffix("}")}, "entries": [\n{entries}\n]}}\n'
    (HERE / "figures" / f"{comparison.resolve().name}.json").write_text(text, encoding="utf-8")


def table(name: str) -> str:
    """The table that `compare` prints, for the entries that have finished, with their epochs."""
    results = read_results(HERE / "figures" / f"{name}.json")
    results["entries"] = [entry for entry in results["entries"] if entry["status"] == "done"]
    titles, rows = cells(results)
    lines = [titles, *([cell.text for cell in row] for row in rows)]
    epochs = ["epochs", *(f"{entry['epochs']:.2g}" for entry in results["entries"])]
    place = titles.index("steps")
    return markdown_table([[*line[:place], n, *line[place:]] for line, n in zip(lines, epochs, strict=True)], left=1)


def with_tables(page: str) -> str:
    return TABLE.sub(lambda match: match[1] + table(match[2]), page)


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        keep(Path(folder))
    for path in (HERE.parent / "docs").glob("*.md"):
        path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
