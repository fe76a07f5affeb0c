"""A Hugging Face Hub in this process, whose repositories are folders."""

import shutil
from concurrent.futures import Future
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub


def mock_hub(monkeypatch, root):
    def create_repo(self, repo_id, **_):
        (root / repo_id).mkdir(parents=True, exist_ok=True)
        return SimpleNamespace(repo_id=repo_id)

    def put(content, repo_id, name):
        (target := root / repo_id / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(content, target)

    def create_commit(self, repo_id, operations, **_):
        for operation in operations:
            put(operation.path_or_fileobj, repo_id, operation.path_in_repo)

    def upload_folder(self, *, repo_id, folder_path, path_in_repo="", ignore_patterns=(), **_):
        for path in filter(Path.is_file, Path(folder_path).rglob("*")):
            name = path.relative_to(folder_path).as_posix()
            if not any(fnmatch(name, pattern) for pattern in ignore_patterns):
                put(path, repo_id, Path(path_in_repo, name))
        (done := Future()).set_result(None)
        return done

    def load_card(cls, name, *_, **__):
        if not Path(name).is_file():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return cls(Path(name).read_text())

    for method in (create_repo, create_commit, upload_folder):
        monkeypatch.setattr(huggingface_hub.HfApi, method.__name__, method)
    monkeypatch.setattr(huggingface_hub.ModelCard, "load", classmethod(load_card))
    return root


def downloaded(root, repo_id):
    """A cache from which the libraries, while offline, take the repository by its name."""
    own = root / ".cache" / f"models--{repo_id.replace('/', '--')}"
    shutil.copytree(root / repo_id, own / "snapshots" / ("0" * 40))
    (own / "refs").mkdir()
    (own / "refs" / "main").write_text("0" * 40)
    return str(own.parent)
