"""Stored runs of earlier releases, brought up to date once, as they are loaded. No reader of data knows a version."""

from translution.formats import Record

_TASK_FIELDS = ("classes", "label_separator", "target_names", "target_mean", "target_std", "with_forces")
_FROM_INIT = ("context", "tokenizer", "image_size", "channels", "cutoff", "symmetry", "axes")


def migrate_data(record: Record, version: int) -> Record:
    """data.json, from versions 1 and 2."""
    record["cut"] |= {"release": version}
    kind, name = record["kind"], record.pop("task", "classification")
    if kind in ("text", "masked"):
        return record | {"in_pieces": version == 1, "documents": "joined"}
    task = {key: record.pop(key) for key in _TASK_FIELDS if key in record}
    record["task"] = task | {"name": "atomistic" if "with_forces" in task else name}
    record["table"] = record.get("table", {}) | {"decimal": "point", "bare_titles": True}
    if kind == "labelled":
        return record | {"plain_spaces": False, "calibrated": False}
    if kind == "points":
        atoms = bool(record["elements"])
        unused = ("mean", "std", "layout") if atoms else ("elements", "references", "keys", "forces")
        record["kind"] = "atoms" if atoms else "clouds"
        return {key: value for key, value in record.items() if key not in unused}
    del record["channels"]
    if kind == "sequences":
        (record["length"],) = record.pop("image_size")
        return record
    white, deep = record.pop("white"), record.pop("deep", False)
    return record | {"stem": "patch", "scale": {"white": white, "eight_bit": not 1 < white < 128, "deep": deep}}


def migrate_run(record: Record, version: int) -> Record:
    """run.json, from version 1, which held as given the defaults that have changed since, and those of --init."""
    options, unset = record["options"], {"context": 160, "center_crop": 1.0, "stem": "patch"}
    unset["documents"] = "joined"
    if options.get("init"):
        unset |= {name: options.get(name) for name in _FROM_INIT}
    options = {"schedule": "cosine", "decay": 1.0} | options
    return {key: value for key, value in record.items() if key != "data_version"} | {"options": options, "unset": unset}


def migrate_comparison(record: Record, version: int) -> Record:
    """results.json, from version 1."""
    entries = [migrate_run(entry, version) for entry in record["entries"]]
    release = record.pop("data_version", 1)
    return record | {"entries": entries, "release": release}
