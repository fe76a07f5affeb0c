"""`PointTranslution` against its definition and its symmetries, in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from translution import PointTranslution
from translution.ops.points.basis import SOFTENING, harmonics

BACKENDS = ["native", "torch"]
SYMMETRIES = ["rotation", "translation"]


def made(dim=8, heads=2, cutoff=1.5, **options):
    layer = PointTranslution(dim, heads, cutoff, dtype=torch.float64, **options)
    for table in (layer.k_table, layer.v_table, layer.key_bias):
        torch.nn.init.normal_(table, std=0.5)
    return layer


def cloud(count=12, axes=3, dim=8):
    return torch.randn(count, dim).double(), 2 * torch.rand(count, axes).double()


def with_gradients(layer, x, positions, *more, **keywords):
    x, positions = x.clone().requires_grad_(), positions.clone().requires_grad_()
    y = layer(x, positions, *more, **keywords)
    return y, *torch.autograd.grad(y.sin().sum(), [x, positions, *layer.parameters()])


@settings(max_examples=40)
@given(
    symmetry=st.sampled_from(SYMMETRIES),
    axes=st.integers(1, 3),
    degree=st.integers(0, 4),
    relative=st.sampled_from(["v", "kv", "k", ""]),
    head_dim=st.sampled_from([1, 3, 4, 16]),
    count=st.integers(1, 20),
)
def test_every_back_end_equals_the_definition(symmetry, axes, degree, relative, head_dim, count):
    layer = made(symmetry=symmetry, axes=axes, degree=degree, relative=relative, head_dim=head_dim, backend="reference")
    inputs = (*cloud(count, axes), torch.randint(2, (count,)))
    expected = with_gradients(layer, *inputs)
    for layer.backend in BACKENDS:
        assert_close(with_gradients(layer, *inputs), expected)


@pytest.mark.parametrize("degree", [2, 3, 4])
def test_float32_on_several_threads_equals_the_definition(degree):
    layer, (x, positions) = made(64, 4, degree=degree, backend="reference"), cloud(70, dim=64)
    expected, threads = with_gradients(layer, x, positions), torch.get_num_threads()
    layer.float().backend = "native"
    torch.set_num_threads(3)
    try:
        found = with_gradients(layer, x.float(), positions.float())
    finally:
        torch.set_num_threads(threads)
    for got, wanted in zip(found, expected, strict=True):
        assert (got - wanted).abs().max() < 1e-3 * wanted.abs().max()


@pytest.mark.parametrize("symmetry", SYMMETRIES)
def test_shifts_order_and_batching_change_nothing(symmetry):
    layer, (x, positions), (other, others) = made(symmetry=symmetry), cloud(), cloud(5)
    y, order = layer(x, positions), torch.randperm(17)
    assert_close(layer(x, positions + torch.tensor([3.0, -1e4, 0.5])), y)
    together = torch.cat([x, other]), torch.cat([positions, others]), torch.tensor([2] * 12 + [0] * 5)
    assert_close(layer(*(part[order] for part in together)), torch.cat([y, layer(other, others)])[order])


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_only_rotation_ignores_turns_and_reflections(axes):
    (x, positions), turn = cloud(axes=axes), torch.linalg.qr(torch.randn(axes, axes).double())[0]
    blind, seeing = made(axes=axes), made(axes=axes, symmetry="translation")
    for moved in (positions @ turn, positions * torch.tensor([-1, 1, 1][:axes])):
        assert_close(blind(x, moved), blind(x, positions))
    assert not torch.allclose(seeing(x, moved), seeing(x, positions))


@pytest.mark.parametrize(("degree", "sees"), [(0, False), (1, True), (2, True)])
def test_harmonics_see_the_angle_between_two_neighbours(degree, sees):
    layer, x = made(degree=degree), cloud(3)[0]
    straight, bent = (torch.tensor([[0.0, 0, 0], [1, 0, 0], end]).double() for end in ([-1, 0, 0], [0, 1, 0]))
    assert torch.allclose(layer(x, straight)[0], layer(x, bent)[0]) != sees


def test_each_degrees_dot_product_is_its_legendre_polynomial():
    offsets = cloud(20)[1]
    softened = offsets / (offsets.square().sum(1, keepdim=True) + SOFTENING**2).sqrt()
    lengths = softened.norm(dim=1).outer(softened.norm(dim=1))
    for n, own in enumerate(harmonics(offsets, 4).split([1, 3, 5, 7, 9], 1)):
        assert_close(own @ own.T, lengths**n * torch.special.legendre_polynomial_p(softened @ softened.T / lengths, n))


@pytest.mark.parametrize("symmetry", SYMMETRIES)
def test_outputs_and_gradients_are_smooth_across_the_cutoff(symmetry):
    layer, x = made(symmetry=symmetry), cloud(3)[0]
    inside, outside = (
        torch.tensor([[0, 0, 0], [0, -0.5, 0], [0, 1.5 + step, 0]], dtype=x.dtype) for step in (-1e-6, 1e-6)
    )
    assert_close(with_gradients(layer, x, inside), with_gradients(layer, x, outside), atol=1e-8, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("symmetry", SYMMETRIES)
def test_second_derivatives(backend, symmetry):
    layer = made(4, symmetry=symmetry, relative="kv", rows=4, backend=backend)
    names = ["k_table", "v_table", "key_bias"]

    def call(x, positions, *tables):
        return torch.func.functional_call(layer, dict(zip(names, tables, strict=True)), (x, positions))

    inputs = [*(part.requires_grad_() for part in cloud(5, dim=4)), *(getattr(layer, name) for name in names)]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("symmetry", SYMMETRIES)
@pytest.mark.parametrize("count", [0, 1, 2])
def test_no_point_a_lone_one_and_two_at_one_place_are_finite(backend, symmetry, count):
    layer, positions = made(symmetry=symmetry, backend=backend), torch.ones(count, 3).double().requires_grad_()
    y = layer(cloud(count)[0], positions)
    (forces,) = torch.autograd.grad(y.sum(), positions, create_graph=True)
    (y.sum() + forces.square().sum()).backward()
    assert y.shape == (count, 8)
    assert all(part.isfinite().all() for part in [y, forces, positions.grad, *(p.grad for p in layer.parameters())])


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_cell_equals_its_doubled_cell(axes):
    layer, (x, positions) = made(axes=axes), cloud(4, axes)
    cell = (torch.eye(axes) + 0.2 * torch.rand(axes, axes)).double()  # smaller than the cutoff
    doubled = torch.cat([2 * cell[:1], cell[1:]])
    twice = layer(x.repeat(2, 1), torch.cat([positions, positions + cell[0]]), cell=doubled)
    assert_close(twice, layer(x, positions, cell=cell).repeat(2, 1))


def test_autocast_stays_near_float32():
    layer, (x, positions) = PointTranslution(8, 2, 1.5), cloud()
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x.float(), positions.float())
    assert_close(y.float(), layer(x.float(), positions.float()), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "options", [{"cutoff": 0}, {"cutoff": "5"}, {"axes": 4}, {"symmetry": "none"}, {"rows": 3}, {"degree": 5}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        made(**options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(1, 12, 8)),
        ("positions", torch.zeros(12, 2)),
        ("positions", torch.full((12, 3), torch.nan)),
        ("batch", torch.zeros(12)),
        ("batch", torch.full((12,), -1)),
        ("cell", torch.ones(3)),
        ("cell", torch.ones(3, 3)),
    ],
)
def test_a_wrong_input_is_named(name, value):
    x, positions = cloud()
    with pytest.raises(ValueError, match=name):
        made()(**{"x": x, "positions": positions, name: value})
