import pytest

from training import tiny


@pytest.fixture(scope="session")
def arrays(tmp_path_factory):
    return tiny.write_arrays(tmp_path_factory.mktemp("arrays") / "stripes.npz")


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return tiny.write_text(tmp_path_factory.mktemp("text") / "corpus.txt")
