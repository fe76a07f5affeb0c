import pytest
import torch

from translution.ops import library


@pytest.fixture(params=library.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    if request.param not in library.libraries():
        pytest.skip(f"this processor does not run {request.param}")
    monkeypatch.setenv("TRANSLUTION_ISA", request.param)
    library.kernels.cache_clear()
    yield
    library.kernels.cache_clear()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
