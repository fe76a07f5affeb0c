import re
from pathlib import Path

import translution
from translution.data.recognise import KINDS

# The registry lists them, a migration knows the old ones, and `import` makes a run of two.
MAY_NAME_THEM = {"data/recognise.py", "runs/migration.py", "cli/import_.py"}


def test_no_file_outside_a_kinds_folder_knows_its_class_or_asks_for_its_name():
    root = Path(translution.__file__).parent
    for file in root.rglob("*.py"):
        name, source = file.relative_to(root).as_posix(), file.read_text(encoding="utf-8")
        for kind in KINDS if name not in MAY_NAME_THEM else ():
            if not name.startswith("/".join(kind.__module__.split(".")[1:3])):
                assert f"from {kind.__module__} import" not in source, name
                assert not re.search(r"kind\.(name|holds) (==|!=|in) ", source), name
