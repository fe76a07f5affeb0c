"""The one reader and writer of files that carry a format's name and version."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from translution.atomic import replacing

Record = dict[str, Any]


@dataclass(frozen=True)
class Format:
    name: str
    version: int = 1
    required: Mapping[str, Any] = field(default_factory=dict)  # the keys that a record must have, and their types
    migrate: Callable[[Record, int], Record] = lambda record, version: record  # from an older version to this one

    def header(self) -> dict[str, str]:
        """For a safetensors file's metadata."""
        return {"format": self.name, "version": str(self.version)}

    def version_of(self, path: object, header: Any) -> int:
        """Raises unless this release reads the file that has this record or metadata."""
        if not isinstance(header, Mapping) or header.get("format") != self.name:
            raise ValueError(f"{path} is not a {self.name.replace('-', ' ')} file: expected the format {self.name!r}")
        if str(version := header.get("version")) not in map(str, range(1, self.version + 1)):
            raise ValueError(
                f"{path} has format version {version}, but this release reads up to version {self.version}; "
                "if a newer release wrote it, upgrade translution"
            )
        return int(header["version"])

    def read(self, path: Path) -> Record:
        """The record in a JSON file, in the current version and without its header."""
        try:
            record = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is truncated or is not JSON: {error}") from error
        version = self.version_of(path, record)
        del record["format"], record["version"]
        try:
            msgspec.convert(record, msgspec.defstruct("Record", self.required.items()))
            return record if version == self.version else self.migrate(record, version)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it lacks the field {error}") from error
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error

    def text(self, record: Record, indent: int = 2) -> str:
        return json.dumps({"format": self.name, "version": self.version, **record}, indent=indent) + "\n"

    def write(self, path: Path, record: Record, *, staging: str | None = None, indent: int = 2) -> None:
        with replacing(path, staging) as file:
            file.write_bytes(self.text(record, indent).encode())
