"""Random layer options, and the comparison with the float64 reference, for the tests of every backend."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import strategies as st

from translution import AlphaTranslution, Translution
from translution.ops import library
from translution.ops.pairs.definition import Form

SUBSETS = ["", "q", "k", "v", "qk", "qv", "kv", "qkv"]
SHARING = ("none", "clip", "log", "wrap", "absolute", "none")


@st.composite
def geometries(draw, longest=(19, 5, 3), modes=SHARING):
    """A layer's geometry options, and the grid of an input that it takes."""
    rank = draw(st.integers(1, 3))
    sizes = st.lists(st.integers(1, longest[rank - 1]), min_size=rank, max_size=rank)
    grid, other = draw(sizes), draw(sizes)
    sharing = draw(st.sampled_from(modes))
    order = draw(st.sampled_from(["plain", "class_token"] + ["causal"] * (sharing != "wrap")))
    options = {"grid": grid, "sharing": sharing, "causal": order == "causal", "class_token": order == "class_token"}
    if sharing in ("clip", "log"):
        options["radius"] = draw(st.lists(st.integers(1, 3), min_size=rank, max_size=rank))
    if sharing != "absolute" and draw(st.booleans()):
        options["max_distance"] = draw(st.lists(st.integers(0, 6), min_size=rank, max_size=rank))
    if sharing == "wrap" or draw(st.booleans()):
        other = grid
    elif sharing in ("none", "absolute") and "max_distance" not in options:
        other = [min(a, b) for a, b in zip(grid, other, strict=True)]
    return options, tuple(other)


@st.composite
def layers(draw, batches=(1, 2, 3, 5, 16, 17, 37), widths=(1, 3, 7, 8, 13, 24), modes=SHARING):
    """A layer with an input and the keywords of a call."""
    options, grid = draw(geometries(modes=modes))
    torch.manual_seed(draw(st.integers(0, 99)))
    alpha, relative = draw(st.booleans()), draw(st.sampled_from(SUBSETS[::-1]))
    dim, heads, head_dim = draw(st.sampled_from([1, 5, 16, 50])), draw(st.integers(1, 3)), draw(st.sampled_from(widths))
    if head_dim in (8, 24) and (alpha or relative in "v"):
        options["rope"] = draw(st.booleans())
    if heads > 1 and draw(st.integers(0, 3)) == 0:
        options["kv_heads"] = 1
    if alpha:
        options["rank"] = draw(st.sampled_from([1, 3, 8]))
    layer = (AlphaTranslution if alpha else Translution)(dim, heads, head_dim=head_dim, relative=relative, **options)
    batch, tokens = draw(st.sampled_from(batches)), layer.geometry.tokens(grid)
    mask_shape = draw(st.sampled_from([None, (batch, tokens), (batch, tokens, tokens)]))
    mask = None if mask_shape is None else torch.rand(mask_shape) < 0.7
    return layer, torch.randn(batch, tokens, dim), {"mask": mask, "grid": grid}


def results(layer, x, backend=None, dtype=None, **call):
    """The output and every gradient of a copy of the layer."""
    dtype = dtype or x.dtype
    layer, x = copy.deepcopy(layer).to(dtype), x.detach().to(dtype).requires_grad_()
    if backend:
        layer.backend = backend
    y = layer(x, **call)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    parameters = dict(layer.named_parameters())
    grads = torch.autograd.grad(y, [x, *parameters.values()], upstream.to(y))
    return dict(zip(["y", "x", *parameters], [y.detach(), *grads], strict=True))


def assert_agrees(actual, expected, tolerance):
    """Each tensor is within `tolerance` of its largest expected entry, or of 1."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        error = (actual[name].double() - wanted.double()).abs().max()
        assert error <= tolerance * max(wanted.abs().max(), 1), f"{name} is off by {error}"


def assert_matches_reference(layer, x, backend, **call):
    expected = results(layer, x, "reference", torch.float64, **call)
    assert_agrees(results(layer, x, backend, torch.float64, **call), expected, 1e-11)
    assert_agrees(results(layer, x, backend, torch.float32, **call), expected, 2e-5)


def assert_autocast_matches_reference(layer, x, **call):
    """The backward pass runs outside autocast, as PyTorch advises."""
    expected, layer = results(layer, x, "reference", torch.float64, **call), copy.deepcopy(layer)
    layer.__class__ = type("Narrow", (type(layer),), {"forward": torch.autocast("cpu")(type(layer).forward)})
    found = results(layer, x, "native", **call)
    assert found["y"].dtype == torch.bfloat16
    for name, wanted in expected.items():
        assert (found[name] - wanted).norm() <= 0.015 * wanted.norm(), name


@contextmanager
def kernels_run():
    """Lists the kernels that are called, by name."""
    ran, kernels = [], library.kernels()

    class Watched:
        def __getattr__(self, name):
            ran.append(name)
            return getattr(kernels, name)

    with mock.patch.object(library, "kernels", return_value=Watched()):
        yield ran


def run_job(backend, job, plan, heads, weights=None, xq=None, xk=None, tq=None, tk=None):
    """The gradients that one job of a backend gives, without the Nones."""
    return [x for x in backend.run(Form(job, plan, heads, (weights, xq, xk, tq, tk))) if x is not None]


def every_job(backend, plan, heads, weights, xq, xk, grad, tq, tk):
    """The scores and their four gradients, then the values and their three."""
    return [
        *run_job(backend, "scores_forward", plan, heads, None, xq, xk, tq, tk),
        *run_job(backend, "scores_backward", plan, heads, weights, xq, xk, tq, tk),
        *run_job(backend, "values_forward", plan, heads, weights, None, xk, None, tk),
        *run_job(backend, "values_backward", plan, heads, weights, grad, xk, None, tk),
    ]


def scores_by(backend, plan, xq, xk, tq, tk, heads):
    return run_job(backend, "scores_forward", plan, heads, None, xq, xk, tq, tk)[0]


def values_by(backend, plan, weights, x, table):
    return run_job(backend, "values_forward", plan, weights.shape[1], weights, None, x, None, table)[0]
