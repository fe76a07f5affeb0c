"""Numbered examples of every kind of data. An example's number decides its content and its label."""

import csv
from dataclasses import dataclass, field

import ase
import ase.io
import numpy as np
from PIL import Image


def random(number):
    return np.random.default_rng(number)


def words(number, count=6):
    return " ".join("".join(random([number, n]).choice([*"abcdefgh"], 4)) for n in range(count))


def pixels(number):
    return random(number).integers(0, 256, (8, 8), np.uint8)


def signal(number):
    values = random(number).normal(5, 2, (8, 3))
    values[8 - number % 3 :] = np.nan
    return values


def molecule(number):
    atoms = ase.Atoms("CHO"[: 2 + number % 2], random(number).normal(size=(2 + number % 2, 3)).round(6))
    atoms.info["energy"], atoms.arrays["forces"] = number % 7 - 100.5 * len(atoms), -atoms.positions
    return atoms


def write_folders(root, numbers):
    for place, number in enumerate(numbers):
        (root / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels(number)).save(root / "ab"[number % 2] / f"{place}.{('png', 'bmp')[place % 2]}")
    return root


def write_table(root, rows):
    with (root / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root / "table.csv"


def write_listed(root, numbers):
    for place, number in enumerate(numbers):
        Image.fromarray(pixels(number)).save(root / f"{place}.png")
    return write_table(root, [("file", "score"), *((f"{place}.png", f"{n}.5") for place, n in enumerate(numbers))])


def write_texts(root, numbers):
    return write_table(root, [("text", "label"), *((words(n), "ab"[n % 2]) for n in numbers)])


def write_tags(root, numbers):
    return write_table(root, [("text", "tags"), *((words(n), ("a|b", "a", "b|c")[n % 3]) for n in numbers)])


def write_array(make):
    def write(root, numbers):
        np.savez(root / "a.npz", x=np.stack([*map(make, numbers)]), y=np.array(numbers) % 2)
        return root / "a.npz"

    return write


def write_molecules(root, numbers):
    ase.io.write(root / "a.xyz", [*map(molecule, numbers)])
    return root / "a.xyz"


def write_documents(root, numbers):
    for place, number in enumerate(numbers):
        (root / f"{place}.txt").write_text(words(number, 400 if number % 8 == 0 else 12) + "\n")
    return root


@dataclass
class Kind:
    writer: object
    value: object = None  # an example as a Python object
    options: dict = field(default_factory=dict)

    def write(self, root, numbers):
        root.mkdir(parents=True)
        return self.writer(root, [*numbers])


LABELLED = {
    "class folders": Kind(write_folders, lambda number: Image.fromarray(pixels(number))),
    "a table of images": Kind(write_listed, lambda number: Image.fromarray(pixels(number))),
    "images": Kind(write_array(pixels), pixels),
    "volumes": Kind(
        write_array(lambda n: random(n).normal(size=(6, 6, 6))), lambda n: random(n).normal(size=(6, 6, 6))
    ),
    "sequences": Kind(write_array(signal), signal, {"layout": "NTC"}),
    "clouds": Kind(write_array(signal), signal, {"layout": "NPC", "axes": 2}),
    "texts": Kind(write_texts, words),
    "tagged texts": Kind(write_tags, words),
    "atoms": Kind(write_molecules, molecule),
}
KINDS = LABELLED | {"documents": Kind(write_documents, options={"context": 8})}
