import copy
import signal

import pytest
import torch
from torch.testing import assert_close

from models.tiny import encoder, gpt, lm
from training import tiny
from translution import list_mixers
from translution.runs.folder import read_log
from translution.training import loop
from translution.training.optimizers import make_optimizer, muon
from translution.training.options import Recipe

CPU = torch.device("cpu")


def stepped(model, make, steps=3):
    """How far each parameter of a copy moves under seeded gradients."""
    twin, generator = copy.deepcopy(model).float(), torch.Generator().manual_seed(0)
    optimizer = make(twin)
    for _ in range(steps):
        for weight in twin.parameters():
            weight.grad = torch.randn(weight.shape, generator=generator)
        optimizer.step()
    return {name: weight.detach() - model.get_parameter(name).float() for name, weight in twin.named_parameters()}


def ours(optimizer, weight_decay=0.05):
    return lambda model: make_optimizer(model, Recipe(optimizer=optimizer, lr=0.01, weight_decay=weight_decay), CPU)


def test_matrices_move_as_under_pytorchs_muon_and_the_rest_as_under_adamw():
    model = gpt("depthwise+attention:position=shaw")
    hidden = [f"blocks.{n}.{name}.weight" for n in (0, 1) for name in ("mixer.proj", "mixer.out", "mlp.up", "mlp.down")]

    def pytorchs(twin):
        weights = [twin.get_parameter(name) for name in hidden]
        return torch.optim.Muon(weights, lr=0.01, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")

    found, expected, adamw = stepped(model, ours("muon")), stepped(model, pytorchs), stepped(model, ours("adamw"))
    for name, move in found.items():
        if name in hidden:
            assert (move - expected[name]).norm() < 0.05 * move.norm(), name  # PyTorch's works in bfloat16
        else:
            assert torch.equal(move, adamw[name]), name


@pytest.mark.parametrize("chunk", [1, muon.CHUNK])
def test_a_table_is_orthogonalised_row_by_row(chunk, monkeypatch):
    monkeypatch.setattr(muon, "CHUNK", chunk)
    model = gpt("translution").float()
    table = model.blocks[0].mixer.v_table
    before, grad = table.detach().clone(), torch.randn_like(table) * torch.logspace(-4, 2, len(table))[:, None, None]
    grad[1] = 0
    table.grad = grad.clone()
    ours("muon", weight_decay=0)(model).step()
    moves = (before - table.detach()) / (0.01 * 0.2 * max(table.shape[1:]) ** 0.5)
    assert not moves[1].any()
    for row in (0, 2, -1):
        left, sizes, right = torch.linalg.svd(grad[row], full_matrices=False)
        in_its_basis = left.T @ moves[row] @ right.T
        assert_close(in_its_basis, in_its_basis.diag().diag(), atol=2e-3, rtol=0)
        assert ((in_its_basis.diag() - 1).abs() < 0.35)[sizes > 0.01 * sizes[0]].all()


@pytest.mark.parametrize("mixer", list_mixers())
def test_every_mixer_takes_a_step(mixer):
    model = encoder(mixer)
    found, adamw = stepped(model, ours("muon"), 1), stepped(model, ours("adamw"), 1)
    assert all(move.isfinite().all() and move.any() for move in found.values())
    assert any(not torch.equal(found[name], adamw[name]) for name in found)


def test_it_learns_and_resumes_bit_for_bit(arrays, tmp_path, monkeypatch):
    options = tiny.NOISY | {"mixer": "depthwise+translution", "optimizer": "muon", "lr": 0.02, "steps": 30}
    options |= {"checkpoint_every": 100, "crop": False, "mixup": 0, "cutmix": 0}
    loop.train(arrays, tmp_path / "whole", **options)
    losses = [record["loss"] for record in read_log(tmp_path / "whole")]
    assert losses[-1] < 0.5 * losses[0]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "seed_dropout", tiny.signal_at(3, signal.SIGTERM))
        loop.train(arrays, tmp_path / "stopped", **options)
    with pytest.raises(ValueError, match="--optimizer was muon, now adamw"):
        loop.train(arrays, tmp_path / "stopped", **options | {"optimizer": "adamw"}, resume=True)
    loop.train(arrays, tmp_path / "stopped", **options, resume=True)
    tiny.assert_same_weights(tmp_path / "stopped", tmp_path / "whole")


def test_a_lean_models_parts_get_their_own_rates_and_only_its_matrices_decay():
    model = lm()
    optimizer = make_optimizer(model, Recipe(optimizer="muon", lr=0.01, weight_decay=0.1), CPU)
    found = {
        p: (g["lr"], g["weight_decay"], bool(g.get("rowwise"))) for g in optimizer.param_groups for p in g["params"]
    }
    assert found.keys() == {*model.parameters()}
    assert found[model.blocks[0].mlp.up.weight] == (0.01, 0.1, False)
    assert found[model.blocks[0].mixer.near_weight] == (0.02, 0, False)
    assert [found[part.weight] for part in (model.embedding, model.ngrams)] == [(0.15, 0, True), (0.04, 0, True)]
    assert found[model.head.weight] == (0.0125, 0, False)
