"""Small made-up files of each kind that users bring."""

import gzip
import pickle
import struct

import numpy as np
import torch
from PIL import Image

SHIFTS = {"H": -13.6, "C": -1029.0, "O": -2042.0}
WORDS = ["it", "was", "a", "warm", "funny", "dull", "film", "and", "the", "dog", "runs", "to", "be", "or", "not"]


def frame(rng):
    """A few atoms joined by springs, with energies as large as a total energy's."""
    symbols = ["C", *rng.choice([*SHIFTS], rng.integers(1, 5))]
    positions = rng.normal(0, 0.6, (len(symbols), 3)).round(6)
    energy = sum(map(SHIFTS.get, symbols)) + np.square(positions[:, None] - positions).sum() / 20
    forces = -(positions[:, None] - positions).sum(1) / 5
    atoms = [" ".join([s, *(f"{v:.6f}" for v in (*p, *f))]) for s, p, f in zip(symbols, positions, forces, strict=True)]
    head = f"Properties=species:S:1:pos:R:3:forces:R:3 energy={energy:.6f} size={positions.std():.6f}"
    return "\n".join([str(len(atoms)), head, *atoms, ""])


def authors_state(family, dim=128, patch=4):
    """Random weights for one block of plain attention, under the authors' names."""
    shapes = {"transformer.layers.0.0.to_qkv.weight": (3 * dim, dim)}
    block = {"0.norm": (dim,), "0.to_out.0": (dim, dim), "1.net.0": (dim,), "1.net.1": (8, dim), "1.net.4": (dim, 8)}
    modules = {"transformer.norm": (dim,), **{f"transformer.layers.0.{key}": shape for key, shape in block.items()}}
    if family == "vit":
        stem = {1: (3 * patch**2,), 2: (dim, 3 * patch**2), 3: (dim,)}
        modules |= {"mlp_head": (3, dim), **{f"to_patch_embedding.{key}": shape for key, shape in stem.items()}}
        shapes |= {"cls_token": (1, 1, dim), "pos_embedding": (1, 5, dim)}
    else:
        modules["norm"] = (dim,)
        shapes |= {"wte.weight": (256, dim), "wpe.weight": (6, dim), "output_head.weight": (256, dim)}
        shapes["transformer.layers.0.0.causal_mask"] = (6, 6)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {key.removesuffix("_mask"): torch.randn(shape) * 0.3 for key, shape in shapes.items()}


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def sentences(rng, count):
    return [" ".join(rng.choice(WORDS, rng.integers(4, 12))) for _ in range(count)]


def picture(rng, path, shape=(16, 16, 3), values=256):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rng.integers(values, size=shape, dtype=np.uint8)).save(path)


def write_images(rng, root):
    for i in range(24):
        for folder in ("photos", "flowers", "cifar", "imagenet/train", "imagenet/val"):
            picture(rng, root / folder / "abc"[i % 3] / f"{i}.jpg")
        picture(rng, root / "streets" / "train" / "images" / f"{i}.jpg")
        picture(rng, root / "streets" / "train" / "masks" / f"{i}.png", (16, 16), 3)
    for name in ("new.jpg", "holiday.jpg", "more-photos/1.jpg", "new/1.jpg"):
        picture(rng, root / name)
    picture(rng, root / "seven.png", (28, 28))
    (root / "labels.csv").write_text(
        "\n".join(["file,label", *(f"cifar/{'abc'[i % 3]}/{i}.jpg,{i % 3}" for i in range(24))])
    )
    (root / "mnist").mkdir()
    for split in ("train", "t10k"):
        digits = idx_bytes(rng.integers(256, size=(40, 28, 28)))
        (root / "mnist" / f"{split}-images-idx3-ubyte").write_bytes(digits)
        (root / "mnist" / f"{split}-labels-idx1-ubyte").write_bytes(idx_bytes(np.arange(40) % 10))
    torch.save({"state_dict": authors_state("vit", patch=112)}, root / "model_best.pth.tar")


def write_arrays(rng, root):
    np.save(root / "scans.npy", rng.integers(256, size=(2, 16, 16, 3), dtype=np.uint8))
    for name, shape in {"vesselmnist3d": (8, 8, 8), "sensors": (20, 5), "shapes": (12, 3)}.items():
        np.savez(root / name, data=rng.normal(size=(30, *shape)), labels=np.arange(30) % 2)


def write_texts(rng, root):
    for folder in ("novels", "wikitext-2", "multi30k", "openwebtext"):
        (root / folder).mkdir()
    for name in (
        "plays",
        "letters",
        "manual",
        "tinyshakespeare",
        "novels/train",
        "wikitext-2/train",
        "wikitext-2/valid",
    ):
        (root / f"{name}.txt").write_text("\n".join(sentences(rng, 800)))
    for split in ("train", "val", "test"):
        for language in ("en", "fr"):
            (root / "multi30k" / f"{split}.{language}.gz").write_bytes(
                gzip.compress("\n".join(sentences(rng, 20)).encode())
            )
        rng.integers(26, size=3000, dtype=np.uint16).tofile(root / "openwebtext" / f"{split}.bin")
    letters = dict(enumerate("abcdefghijklmnopqrstuvwxyz"))
    meta = {"vocab_size": 26, "itos": letters, "stoi": {letter: i for i, letter in letters.items()}}
    (root / "openwebtext" / "meta.pkl").write_bytes(pickle.dumps(meta))
    (root / "letters.en").write_text("\n".join(sentences(rng, 3)))
    (root / "inbox.csv").write_text("\n".join(["text", *sentences(rng, 3)]))
    (root / "reviews.csv").write_text(
        "\n".join(["text,label", *(f"{s},{i % 2}" for i, s in enumerate(sentences(rng, 40)))])
    )


def write_atoms(rng, root):
    for name in ("silicon/train.xyz", "alloy/train.xyz", "frames.xyz", "qm9/train.xyz"):
        (root / name).parent.mkdir(exist_ok=True)
        text = "".join(frame(rng) for _ in range(40))
        (root / name).write_text(text.replace(" energy=", " U0_atomization=") if "qm9" in name else text)
