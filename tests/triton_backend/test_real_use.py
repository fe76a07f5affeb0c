"""What users do on a GPU, with every layer. The same tests run slowly on the CPU, which checks the tests themselves."""

import copy
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from cases import assert_agrees
from translution import convert, create_mixer, create_model
from translution.geometry.plan import PLANS
from translution.layers.registry import mixers_for
from translution.ops import dispatch
from translution.ops.pairs import triton as kernels

GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
everywhere = pytest.mark.parametrize(
    "on", [pytest.param("cuda", marks=GPU), pytest.param("cpu", marks=pytest.mark.slow)]
)
gpu_only = pytest.mark.parametrize("on", [pytest.param("cuda", marks=GPU)])
OURS = ["depthwise", "alpha:sharing=clip,radius=4", "translution:sharing=log,radius=2"]


def step(layer, x, run=None):
    y = (run or layer)(x)
    grads = torch.autograd.grad(
        y.square().sum(), [p for p in layer.parameters() if p.requires_grad], materialize_grads=True
    )
    return {index: value.detach().cpu() for index, value in enumerate([y, *grads])}


def assert_equals_the_cpu(layer, x, run=None):
    assert_agrees(step(layer, x, run), step(copy.deepcopy(layer).cpu().double(), x.cpu().double()), 1e-3)


@everywhere
@pytest.mark.parametrize("mixer", mixers_for(causal=True))
def test_every_mixer(on, mixer):
    assert_equals_the_cpu(create_mixer(mixer, 32, 2, 24, causal=True).to(on), torch.randn(3, 24, 32, device=on))


@everywhere
@pytest.mark.parametrize("mixer", OURS)
def test_mixed_lengths(on, mixer):
    layer = create_mixer(mixer, 32, 2, 64, causal=True).to(on)
    for length in (1, 37, 300, 1100, 37):
        assert_equals_the_cpu(layer, torch.randn(2, length, 32, device=on))
    assert PLANS.currsize <= PLANS.maxsize


@everywhere
@pytest.mark.parametrize("mixer", OURS)
def test_a_long_padded_input_in_bfloat16(on, mixer):
    layer, x = create_mixer(mixer, 32, 2, 64, causal=True).to(on), torch.randn(2, 600, 32, device=on)
    mask = torch.arange(600, device=on) >= torch.tensor([[0], [70]], device=on)
    exact = copy.deepcopy(layer).cpu().double()
    with torch.autocast(on, torch.bfloat16):
        actual = step(layer, x, lambda x: layer(x, mask=mask)[mask].float())
    assert_agrees(actual, step(exact, x.cpu().double(), lambda x: exact(x, mask=mask.cpu())[mask.cpu()]), 5e-2)


@everywhere
@pytest.mark.parametrize("mixer", OURS)
def test_cached_generation(on, mixer):
    model = create_model("gpt-a", mixer=mixer, dim=32, heads=2, depth=1, context=16, vocab=50, device=on)
    ids = torch.randint(50, (2, 5), device=on)
    assert torch.equal(model.generate(ids, 6), model.generate(ids, 6, cache=False))


@gpu_only
@pytest.mark.parametrize("mixer", OURS)
def test_the_compilers_cuda_graphs(on, mixer):
    layer = create_mixer(mixer, 32, 2, 24, causal=True).to(on)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # it warms up, records and then replays
        torch.compiler.cudagraph_mark_step_begin()
        assert_equals_the_cpu(layer, torch.randn(2, 24, 32, device=on), compiled)
        PLANS.clear()


@gpu_only
@pytest.mark.parametrize("mixer", OURS)
@torch.no_grad()
def test_a_captured_graph_outlives_the_plans(on, mixer):
    layer, x = create_mixer(mixer, 32, 2, 24, causal=True).to(on), torch.randn(2, 24, 32, device=on)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    PLANS.clear()
    litter = [torch.full((128,), -1, device=on) for _ in range(256)]  # takes whatever memory that freed
    x.normal_()
    graph.replay()
    del litter
    torch.testing.assert_close(y, layer(x), rtol=1e-4, atol=1e-4)


@everywhere
@pytest.mark.parametrize("mixer", ["alpha", "depthwise"])
def test_a_converted_model_generates_with_a_static_cache(on, mixer):
    """On a GPU, transformers compiles this with CUDA graphs unasked."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = convert(
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).to(on).eval(), mixer
    )
    for weight in model.parameters():
        weight.detach().normal_(std=0.3)
    ids, options = torch.randint(3, 50, (2, 5), device=on), {"max_new_tokens": 6, "min_new_tokens": 6}
    assert torch.equal(model.generate(ids, cache_implementation="static", **options), model.generate(ids, **options))


@gpu_only
def test_triton_runs_on_nvidia_alone(on):
    assert (kernels.unsupported(torch.device(on), torch.float16) is None) == (torch.version.hip is None)


@gpu_only
def test_triton_finds_what_it_builds_with(on):
    assert os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    assert Path(sysconfig.get_paths()["include"], "Python.h").exists()


@gpu_only
def test_a_passing_out_of_memory_does_not_rule_triton_out(on, monkeypatch):
    def full(*arguments):
        raise RuntimeError("Triton Error [CUDA]: out of memory")

    layer, x = create_mixer("translution:backend=triton", 40, 2, 3).to(on), torch.randn(2, 3, 40, device=on)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(pytest.importorskip("triton").runtime.driver.active.utils, "load_binary", full)
        layer(x)
    assert layer(x).isfinite().all() and dispatch.resolve("auto", x.device, x.dtype) == "triton"


@everywhere
def test_processes_wait_longer_than_a_checkpoint_takes(on, tmp_path):
    """A group of one, though `join` is told that torchrun started two."""
    program = f"""
import torch.distributed as dist
from translution.training import world
start, store = dist.init_process_group, dist.FileStore({str(tmp_path / "store")!r}, 1)
dist.init_process_group = lambda *given, **options: start(*given, store=store, rank=0, world_size=1, **options)
with world.join({on!r}) as joined:
    print(dist.group.WORLD._get_backend(joined.device).options._timeout)
"""
    environment = os.environ | {"WORLD_SIZE": "2"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.strip().endswith("2:00:00"), done.stderr
