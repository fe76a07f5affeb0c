"""What each of two gloo processes does for test_distributed.py. It leaves its findings in files."""

import json
import os
import signal
import socket
from contextlib import suppress

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from training import tiny
from translution import create_model
from translution.inference.evaluation import evaluate
from translution.training import loop
from translution.training.options import Execution
from translution.training.parallel import gather, materialise, replicate
from translution.training.step import compute_gradient
from translution.training.world import join

LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
# An odd batch, so that the processes' shares differ, and a validation split whose last batch leaves one idle.
IMAGES = tiny.NOISY | {"dropout": 0.0, "batch_size": 7, "mixer": "translution+alpha:rank=2", "eval_every": 2}
MUON = IMAGES | {"optimizer": "muon", "mixer": "translution+depthwise", "checkpoint_every": 2, "average": 3, "steps": 9}
TEXT = tiny.TEXT | {"batch_size": 5, "accumulate": 2, "activation_checkpointing": True}
LM = TEXT | {"model": "lm-a", "mixer": None, "depth": 2, "lr": 5e-4}
PAIRS = LM | {"model": "seq2seq-a", "context": None, "source": "en", "target": "fr", "dropout": 0.0}
PYRAMID = {"dim": 16, "heads": 2, "batch_size": 7, "steps": 12, "quiet": True, "device": "cpu"}


def gradients(world, execution):
    """The gradient of one batch whose rows have unequal numbers of targets, and the model."""
    model = create_model("gpt-a", **tiny.MODEL | {"mixer": "translution+alpha"}, context=9, vocab=11, device="meta")
    materialise(model, execution, world, seed=0)
    inputs, targets = torch.randint(11, (2, 5, 9), generator=torch.Generator().manual_seed(0))
    targets[0, 1:] = targets[4, 5:] = -100
    rows = world.share(5)
    module = replicate(model, execution, world)
    found = compute_gradient(module, inputs[rows], targets[rows], world, pieces=execution.accumulate)
    return gather({name: p.grad for name, p in model.named_parameters()}, world), found, model


def work(rank, parallel, root):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.init_process_group("gloo", init_method=(root / "store").as_uri(), rank=rank, world_size=2)
    found = {}
    with join("cpu") as world:
        grads, found["gradient"], model = gradients(world, Execution(parallel=parallel, accumulate=2))
    if rank == 0:
        save_file({name: grad.clone() for name, grad in grads.items()}, root / "gradients.safetensors")
    tables = [p for name, p in model.named_parameters() if name.endswith("_table")]
    held = sum((p.to_local() if parallel == "fsdp" else p).numel() for p in tables)
    found["share"] = held / sum(p.numel() for p in tables)

    five, one, text = root / "five.npz", root / "one.npz", root / "corpus.txt"
    found["five"] = loop.train(five, root / "five", **IMAGES, parallel=parallel)
    found["one"] = loop.train(one, root / "one", **IMAGES, parallel=parallel)
    found["text"] = loop.train(text, root / "text", **TEXT, parallel=parallel)
    found["lm"] = loop.train(text, root / "lm", **LM, parallel=parallel)
    found["pairs"] = loop.train(root / "pairs.tsv", root / "pairs", **PAIRS, parallel=parallel)
    found["pyramid"] = loop.train(five, root / "pyramid", **PYRAMID, parallel=parallel)
    found["masks"] = loop.train(root / "scenes", root / "masks", **PYRAMID, parallel=parallel)
    found["muon"] = loop.train(five, root / "muon", **MUON, parallel=parallel)
    found["tuned"] = loop.train(five, root / "tuned", **IMAGES, init=root / "five", image_size=12, parallel=parallel)
    found["evaluate"] = [evaluate(root / "five", data, batch_size=2, device="cpu") for data in (five, one)]

    timed = LM | {"parallel": parallel, "steps": None}
    loop.train(text, root / "timed", **timed, time=2)
    found["longer"] = loop.train(text, root / "timed", time=3, resume=True, parallel=parallel, quiet=True)

    loop.train(five, root / "whole", **tiny.NOISY, parallel=parallel)
    seed_dropout = loop.seed_dropout
    if rank == 1:  # one process's signal must stop both
        loop.seed_dropout = tiny.signal_at(3, signal.SIGTERM)
    for name, options in (("resumed", tiny.NOISY), ("left", IMAGES), ("muon resumed", MUON)):
        with suppress(KeyboardInterrupt):
            loop.train(five, root / name, **options, parallel=parallel)
        found[f"{name} checkpoint"] = (root / name / "checkpoint.safetensors").exists()
    loop.seed_dropout = seed_dropout
    loop.train(five, root / "resumed", **tiny.NOISY, parallel=parallel, resume=True)
    loop.train(five, root / "muon resumed", **MUON, parallel=parallel, resume=True)
    loop.train(five, root / "begun alone", **IMAGES, parallel=parallel, resume=True)

    try:  # only the first process meets the lock
        loop.train(five, root / "locked", **IMAGES, parallel=parallel)
    except OSError as error:
        found["locked"] = str(error)
    (root / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
