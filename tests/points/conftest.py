import numpy as np
import pytest

from stand_ins import frame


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
