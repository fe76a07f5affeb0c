"""What `train` does for speed leaves its results, and the process, as they were."""

import copy
import subprocess
import sys

import pytest
import torch

from models.tiny import encoder, gpt, lm
from training import tiny
from translution import list_mixers
from translution.training import loop
from translution.training.optimizers import Optimizer, muon, rowwise
from translution.training.speed.fusing import fuse


def gradients(model, ids, precision):
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
        logits = model.train()(ids)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten()).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize("mixer", [*list_mixers(), "lean"])
def test_every_mixer_gets_the_fused_step(mixer):
    model = (lm() if mixer == "lean" else encoder(mixer)).float()
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    ids = torch.randint(23, (4, 8))
    torch.manual_seed(1)
    expected = gradients(copy.deepcopy(model), ids, "float32")
    fuse(fused := copy.deepcopy(model))
    assert {type(module) for module in fused.modules()} - {type(module) for module in model.modules()}
    for precision, tolerance in (("float32", 1e-5), ("bfloat16", 0.05)):
        torch.manual_seed(1)
        assert (gradients(copy.deepcopy(fused), ids, precision) - expected).norm() < tolerance * expected.norm()
    assert fused.state_dict().keys() == model.state_dict().keys()


def test_targets_give_the_loss_of_the_logits():
    model, ids, targets = gpt("depthwise"), torch.randint(23, (3, 8)), torch.randint(-3, 23, (3, 8))
    logs = model(ids).log_softmax(2).gather(2, targets.clamp(min=0)[..., None])[..., 0]
    torch.testing.assert_close(model(ids, targets=targets), -logs[targets >= 0].sum())


@pytest.fixture(params=["none", "tf32"])
def products(request):
    torch.backends.mkldnn.matmul.fp32_precision = request.param
    yield
    torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("shape", [(96, 96), (64, 256), (200, 40)])
@pytest.mark.parametrize("fall", [0, 3, 12])
def test_iterating_on_the_gram_matrix_is_newton_schulz(shape, fall, products):
    """The singular values fall by `fall` powers of ten."""
    left, _, right = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    sizes = torch.logspace(0, -fall, min(shape), dtype=torch.float64)
    found = muon.orthogonalise((left * sizes @ right * 1e-6).float()[None])[0]
    sizes, (a, b, c) = sizes / sizes.norm(), muon.NEWTON_SCHULZ
    for _ in range(muon.ITERATIONS):
        sizes = a * sizes + b * sizes**3 + c * sizes**5
    assert (found - left * sizes @ right).norm() < 5e-3 * sizes.norm()


def test_rowwise_steps_are_the_same_from_sparse_gradients_and_leave_other_rows():
    start, batches, ends = torch.randn(50, 4), torch.randint(20, (5, 3, 6)), []
    for sparse in (False, True):
        table = torch.nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=sparse)
        optimizer = Optimizer([{"params": [table.weight], "rowwise": True, "rate": 10}], (), lr=0.01)
        for number, ids in enumerate(batches):
            table(ids).square().sum().backward()
            table.weight.grad = rowwise.coalesced(table.weight.grad) if sparse else table.weight.grad
            optimizer.step()
            if number == 0:
                moves = (table.weight - start)[ids.unique()].square().mean(1).sqrt()
                torch.testing.assert_close(moves, torch.full_like(moves, 0.1))
        ends.append(table.weight.detach())
    torch.testing.assert_close(*ends)
    assert torch.equal(ends[1][20:], start[20:])


def keeps_subnormals():
    return bool((torch.full((2**17,), 1e-30) * 1e-10).count_nonzero() == 2**17)


def test_subnormals_are_flushed_only_inside_a_step(text, tmp_path, monkeypatch, threads):
    threads(2)
    inside, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self: inside.append(keeps_subnormals()) or step(self))
    loop.train(text, tmp_path / "run", **tiny.TEXT)
    assert inside and keeps_subnormals()
    assert not any(inside) or not torch.cpu.get_capabilities().get("sse2")


SETTINGS = """
import os, resource, torch
def settings():
    torch.ones(2**24).sum()
    before = resource.getrusage(0).ru_minflt
    torch.ones(2**24).sum()
    given_back = resource.getrusage(0).ru_minflt > before + 16
    subnormal = int((torch.full((2**17,), 1e-30) * 1e-10).count_nonzero())
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TORCHINDUCTOR")}
    return given_back, subnormal, torch.get_num_threads(), torch.get_float32_matmul_precision(), environment
first = settings()
import translution
for mixer in ("depthwise", "alpha", "translution"):
    model = translution.create_model("gpt-a", mixer=mixer, depth=1, context=8, vocab=9)
    with torch.autocast("cpu", torch.bfloat16):
        model(torch.ones(2, 8).long()).sum().backward()
assert settings() == first
"""


@pytest.mark.slow
def test_importing_and_calling_change_no_setting_of_the_process():
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
