"""Tests whether few attention blocks cost recall: an lm and its controls learn to copy from far back in the context.

    python examples/lm_copying.py

A row is a run of random tokens, of a random length, which then repeats. So only content can say where to look.
The runs grow longer as training goes on. The MLPs are narrow, since this task needs none.
"""

import torch
from torch import Tensor

from translution import create_model
from translution.training.optimizers import make_optimizer
from translution.training.options import Recipe
from translution.training.speed.fusing import fuse

CONTEXT, VOCAB, BATCH_SIZE, STEPS, LR = 256, 64, 8, 400, 0.01
NEAREST, FARTHEST = 4, 224  # how far back the token to copy lies
MIXERS = {"lm": None, "RoPE": "attention:position=rope", "Primer": "attention:position=rope,taps=4"}


def rows(count: int, nearest: int, farthest: int) -> tuple[Tensor, Tensor]:
    """Inputs, and targets from the third repeated token on."""
    period, place = torch.randint(nearest, farthest + 1, (count, 1)), torch.arange(CONTEXT + 1)
    ids = torch.randint(VOCAB, (count, CONTEXT)).gather(1, place % period)
    return ids[:, :-1], ids.where(place >= period + 2, -1)[:, 1:]


for name, mixer in MIXERS.items():
    torch.manual_seed(0)
    fuse(model := create_model("lm-a", mixer=mixer, dim=64, mlp_dim=32, context=CONTEXT, vocab=VOCAB))
    optimizer = make_optimizer(model, Recipe(optimizer="muon", lr=LR, weight_decay=0), torch.device("cpu"))
    for step in range(STEPS):
        inputs, targets = rows(BATCH_SIZE, NEAREST, min(FARTHEST, 4 * NEAREST + step))
        (model(inputs, targets=targets) / (targets >= 0).sum()).backward()
        for table in (model.embedding, model.ngrams):
            table.weight.grad = table.weight.grad.coalesce()
        optimizer.set_rate(LR * min(1, 2 * (1 - step / STEPS)))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for distance in (32, 128, FARTHEST):
            inputs, targets = rows(32, distance, distance)
            right = (model.eval()(inputs).argmax(2) == targets)[targets >= 0].float().mean()
            print(f"{name}: {right:.1%} of the tokens from {distance} back", flush=True)
