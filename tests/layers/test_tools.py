"""What PyTorch offers for transforming, tracing and shipping a module works, or names the way that does."""

import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from translution import (
    AlphaTranslution,
    DepthwiseTranslution,
    PointTranslution,
    Translution,
    create_mixer,
    create_model,
    list_mixers,
)

both = pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
every = pytest.mark.parametrize("kind", [Translution, AlphaTranslution, DepthwiseTranslution])


@both
@pytest.mark.parametrize("tokens", [9, 1100])
def test_per_example_gradients_equal_a_loops(kind, tokens):
    layer = kind(4, 2, 9, **({"sharing": "clip", "radius": 2} if tokens > 9 else {})).double()
    weights, x = dict(layer.named_parameters()), torch.randn(2, tokens, 4).double()

    def loss(weights, example):
        return torch.func.functional_call(layer, weights, example[None]).square().sum()

    found = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    for index, example in enumerate(x):
        expected = dict(zip(weights, torch.autograd.grad(loss(weights, example), [*weights.values()]), strict=True))
        assert_close({name: grads[index] for name, grads in found.items()}, expected)
    assert_close(torch.func.grad(loss)(weights, example), expected)


@both
def test_jacobians_and_ensembles(kind):
    layers, x = [kind(4, 2, 3) for _ in range(2)], torch.randn(1, 3, 4)
    assert_close(torch.func.jacrev(layers[0])(x), torch.autograd.functional.jacobian(layers[0], x))
    stacked, _ = torch.func.stack_module_state(layers)
    found = torch.func.vmap(lambda weights: torch.func.functional_call(layers[0], weights, x))(stacked)
    assert_close(found, torch.stack([layer(x) for layer in layers]))


@both
def test_higher_derivatives_name_the_reference(kind):
    layer, x = kind(4, 2, 3), torch.randn(1, 3, 4)
    for transform in (torch.func.hessian, lambda f: torch.func.grad(lambda x: torch.func.grad(f)(x).square().sum())):
        with pytest.raises(RuntimeError, match="backend='reference'"):
            transform(lambda x: layer(x).sum())(x)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_flop_counter_counts_the_useful_work(backend):
    def count(layer):
        with FlopCounterMode(display=False) as counter:
            layer(torch.randn(5, 6, 12, requires_grad=True)).sum().backward()
        return counter.get_total_flops() / (3 * 2 * 5)  # multiply-adds of one example's forward pass

    assert count(Translution(12, 3, 6, causal=True, backend=backend)) == 21 * (3 * 12 * 12 + 2 * 12) + 6 * 12 * 12
    projections, dense, narrow = 6 * 12 * (3 * 12 + 3 * 6 + 6 + 12), 36 * 2 * 12, 36 * (3 * 6 * 6 + 2 * 6)
    assert count(AlphaTranslution(12, 3, 6, rank=2, backend=backend)) == projections + dense + narrow


@pytest.mark.parametrize("imports", ["torch, translution", pytest.param("translution, torch", marks=pytest.mark.slow)])
def test_an_exported_program_loads_in_a_fresh_process(imports, tmp_path):
    model = torch.nn.Sequential(Translution(8, 2, 5), AlphaTranslution(8, 2, 5), DepthwiseTranslution(8, 2, 5))
    program = torch.export.export(model, (torch.ones(2, 5, 8),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, tmp_path / "model.pt2")
    code = f"""import {imports}
print(torch.export.load("model.pt2").module()(torch.arange(120.0).view(3, 5, 8).sin()).square().sum().item())
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
assert torch.ops.translution.pair_scores in flop_registry"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(
        model(torch.arange(120.0).view(3, 5, 8).sin()).square().sum().item(), 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mixer"),
    [
        ("vit", "translution+depthwise+alpha"),  # its last block has one query
        ("vit", "attention:position=rope,taps=3+alpha+translution"),
        ("vit", "attention:position=swin+attention:position=shaw+depthwise"),
        ("vit", "fnet+linformer+performer"),
        ("gpt", "translution+depthwise+alpha"),
        ("encoder", "translution+depthwise+alpha"),
    ],
)
def test_onnx_from_one_example_takes_any_batch(family, mixer, tmp_path):
    sizes = (
        {"image_size": (8, 12), "patch_size": 2, "channels": 1, "classes": 5}
        if family == "vit"
        else {"context": 24, "vocab": 50}
    )
    model = create_model(f"{family}-a", mixer=mixer, dim=32, depth=3, heads=2, **sizes)
    draw = (lambda n: torch.randn(n, 1, 8, 12)) if family == "vit" else lambda n: torch.randint(50, (n, 24))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(3):
        optimizer.zero_grad()
        model(draw(4)).logsumexp(-1).mean().backward()
        optimizer.step()

    path = tmp_path / "model.onnx"
    torch.onnx.export(model.eval(), (draw(1),), path, dynamic_shapes=({0: "batch"},), external_data=False)
    session, x = onnxruntime.InferenceSession(path), draw(5)
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(found), model(x), atol=1e-4, rtol=0)
    assert path.stat().st_size < 4 * model.count_parameters() + 1e6


@every
def test_torchscript_and_fx_name_export(kind):
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        torch.jit.script(torch.nn.Sequential(kind(8, 2, 5)))
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        torch.fx.symbolic_trace(torch.nn.Sequential(kind(8, 2, 5)))


@pytest.mark.filterwarnings("ignore")
def test_tracing_holds_for_another_batch_or_names_export():
    layer, x = DepthwiseTranslution(8, 2, (2, 5)), torch.randn(3, 10, 8)
    assert_close(torch.jit.trace(layer, torch.randn(2, 10, 8))(x), layer(x))
    with pytest.raises(RuntimeError, match=r"torch\.export\.export"):
        torch.jit.trace(AlphaTranslution(8, 2, (2, 5)), x)


@every
@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_and_parametrisations(kind):
    layer, x = kind(16, 2, 9), torch.randn(3, 9, 16)
    expected = layer(x)
    assert (
        torch.ao.quantization.quantize_dynamic(layer, {torch.nn.Linear})(x) - expected
    ).norm() < 0.1 * expected.norm()
    torch.nn.utils.parametrizations.weight_norm(layer, "near_weight" if kind is DepthwiseTranslution else "v_table")
    assert_close(layer(x), expected)


class Float64(TorchDispatchMode):
    """Lists the operators that give float64, which Apple's GPUs lack."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if any(getattr(x, "dtype", None) in (torch.float64, torch.complex128) for x in tree_leaves(result)):
            self.found.add(function.overloadpacket.__name__)
        return result


@pytest.mark.parametrize(
    "mixer", [*list_mixers(), "alpha:rope=true,sharing=clip,radius=1", "attention:position=convit"]
)
def test_a_float32_layer_makes_no_float64(mixer, monkeypatch):
    monkeypatch.setattr("translution.ops.kernel.are_real", lambda *tensors: True)  # to see inside the custom ops
    layer = create_mixer(mixer, 8, 2, (3, 4))
    layer.backend = "torch"
    with Float64() as seen:
        layer(torch.randn(2, 12, 8, requires_grad=True), mask=torch.rand(2, 12) < 0.8).sum().backward()
    assert not seen.found


@pytest.mark.parametrize("periodic", [False, True])
def test_the_search_for_neighbours_keeps_float64_on_the_host(periodic):
    layer, positions = PointTranslution(8, 2, 1.0, backend="torch"), 2 * torch.rand(20, 3, requires_grad=True)
    with Float64() as seen:
        layer(torch.randn(20, 8), positions, cell=2 * torch.eye(3) if periodic else None).sum().backward()
    assert seen.found <= ({"_to_copy", "detach", "lift_fresh"} if periodic else set())  # the copies that vesin reads
