import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from translution.cli import main
from translution.ops import library
from translution.ops.pairs import native

# So that `--precision auto` means float32 on every processor, in child processes too. Tests ask for bfloat16 by name.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    if request.param not in library.libraries():
        pytest.skip(f"this processor does not run {request.param}")
    monkeypatch.setenv("TRANSLUTION_ISA", request.param)
    library.kernels.cache_clear()
    yield
    library.kernels.cache_clear()


@pytest.fixture(params=["fastest", "dots"])
def products(request, instruction_set, monkeypatch):
    """The ways to multiply bfloat16. A processor with AMX also has the dot products that AMD's use."""
    if request.param == "dots":
        if library.kernels().bfloat16_products() != native.BY_TILES:
            pytest.skip("needs AMX, or the emulated build")
        monkeypatch.setattr(native, "bfloat16_products", lambda _: native.BY_DOTS)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data beside the checkout. Tests that need it skip without it."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the folder of outside data, shared/, beside the checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSLUTION_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cli(capsys):
    def call(*args, status=0):
        assert main([str(arg) for arg in args]) == status
        return capsys.readouterr()

    return call
