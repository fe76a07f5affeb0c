"""The kernels on bfloat16, against the float64 reference. `test_builds.py` repeats this on emulated instructions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import assert_agrees, assert_autocast_matches_reference, kernels_run
from translution import create_mixer
from translution.geometry import Geometry
from translution.geometry.documents import numbered
from translution.geometry.stencil import Stencil
from translution.ops import library
from translution.ops.pairs import native
from translution.ops.window import definition
from translution.ops.window.operator import window_sum

PRIMITIVES = {"scores_forward", "scores_backward", "values_forward", "values_backward"}


@pytest.mark.parametrize(
    ("mixer", "kernels"),
    [
        ("attention", {"attention"}),
        ("attention:position=rope,taps=3,max_distance=5", {"attention", "window"}),
        ("depthwise", {"attention", "window"}),
        ("alpha:rope=true", {"dense", *PRIMITIVES}),
        ("alpha:rank=32,relative=qk", {"dense", "scores_forward", "scores_backward"}),
        ("translution", PRIMITIVES),
        ("translution:sharing=clip,radius=1", PRIMITIVES),
    ],
)
def test_layers_stay_on_their_kernels_under_autocast(products, threads, mixer, kernels):
    threads(2)
    layer, documents = create_mixer(mixer, 68, 2, 10, causal=True), torch.tensor([[0] * 10, [0] * 7 + [1] * 3])
    with kernels_run() as ran:
        native.bfloat16_products(library.kernels()), ran.clear()  # its check at first use runs every primitive
        assert_autocast_matches_reference(layer, torch.randn(2, 10, 68), documents=documents)
    assert set(ran) == kernels


@settings(max_examples=60)
@given(
    grid=st.sampled_from([(1,), (9,), (170,), (7, 9), (3, 4, 5)]),
    head_dim=st.sampled_from([2, 7, 42, 85]),
    form=st.sampled_from(["plain", "turned", "gated", "gated with no base"]),
    narrow=st.tuples(*[st.booleans()] * 4),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_windows_on_any_mix_of_types(instruction_set, threads, grid, head_dim, form, narrow, flags):
    """The sums are float32, so a result is as good as one rounding leaves it."""
    threads(3)
    causal, packed, partial = flags
    stencil, tokens = Stencil.of_radius(Geometry.create(grid, causal=causal), 2, 2), torch.Size(grid).numel()
    widths = (3 * head_dim,) if "gated" in form else (2 * head_dim, head_dim, 5)
    documents = numbered((torch.rand(2, tokens) < 0.2).cumsum(1)) if packed and len(grid) == 1 else None
    outputs = tokens // 3 * partial, tokens - tokens // 4 * partial
    window = definition.Window(stencil, grid, outputs, widths, head_dim * (form == "turned"), documents=documents)
    result = 2, outputs[1] - outputs[0], sum(widths)
    shapes = {"x": (2, tokens, sum(widths)), "weight": (len(stencil.offsets), sum(widths))}
    shapes |= {"gate": result} if "gated" in form else {}
    shapes |= {"base": result} if form == "gated" else {}
    inputs, upstream = {name: torch.randn(s).bfloat16() for name, s in shapes.items()}, torch.randn(result).bfloat16()

    def run(function, dtypes):
        leaves = {name: x.to(dtype).requires_grad_() for (name, x), dtype in zip(inputs.items(), dtypes, strict=False)}
        y = torch.cat(function(**{"base": None, "gate": None} | leaves, window=window), 2)
        return dict(zip(["y", *leaves], [y, *torch.autograd.grad(y, [*leaves.values()], upstream.to(y))], strict=True))

    with kernels_run() as ran:
        found = run(window_sum, [torch.bfloat16 if flag else torch.float32 for flag in narrow])
    assert ran == ["window"] * 2
    for name, expected in run(definition.window_sum, [torch.float64] * 4).items():
        assert_agrees({name: found[name]}, {name: expected}, 2**-8 if found[name].dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("mixer", ["alpha", "translution"])
def test_scores_are_not_rounded_before_the_softmax(mixer):
    """Above 128, bfloat16 has only whole numbers, and these scores lie 0.7 apart."""
    layer = create_mixer(mixer + ":rank=2" * (mixer == "alpha"), 2, 1, 2, head_dim=2 if mixer == "translution" else 1)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            parameter.copy_(torch.eye(2).repeat(3, 1).view_as(parameter) if "table" in name or "down" in name else 0)
    x = torch.tensor([[[16.0, 1.0], [16.0, 2.0]]]) * (2**0.5 if mixer == "alpha" else 1)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer.attention_weights(x)
    torch.testing.assert_close(found.float(), layer.attention_weights(x), atol=0.01, rtol=0)


def test_tiles_that_give_wrong_products_are_not_used(monkeypatch):
    class Faulty:
        def bfloat16_products(self):
            return native.BY_TILES

    def run(form, products):
        return [x if x is None else x * 1.2 for x in exact(form, products=native.EXACT)]

    exact = native.run
    monkeypatch.setattr(native, "run", run)
    with pytest.warns(RuntimeWarning, match="in float32, not on AMX: .* differed"):
        assert native.bfloat16_products(Faulty()) == native.EXACT
