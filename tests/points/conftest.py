import numpy as np
import pytest

SHIFTS = {"H": -13.6, "C": -1029.0, "O": -2042.0}


def frame(rng):
    """A few atoms joined by springs, with energies as large as a total energy's."""
    symbols = ["C", *rng.choice([*SHIFTS], rng.integers(1, 5))]
    positions = rng.normal(0, 0.6, (len(symbols), 3)).round(6)
    energy = sum(map(SHIFTS.get, symbols)) + np.square(positions[:, None] - positions).sum() / 20
    forces = -(positions[:, None] - positions).sum(1) / 5
    atoms = [" ".join([s, *(f"{v:.6f}" for v in (*p, *f))]) for s, p, f in zip(symbols, positions, forces, strict=True)]
    head = f"Properties=species:S:1:pos:R:3:forces:R:3 energy={energy:.6f} size={positions.std():.6f}"
    return "\n".join([str(len(atoms)), head, *atoms, ""])


@pytest.fixture(scope="session")
def frames():
    rng = np.random.default_rng(0)
    return [frame(rng) for _ in range(240)]


@pytest.fixture(scope="session")
def molecules(frames, tmp_path_factory):
    folder = tmp_path_factory.mktemp("molecules")
    (folder / "train.xyz").write_text("".join(frames[:200]))
    (folder / "val.xyz").write_text("".join(frames[200:]))
    return folder
