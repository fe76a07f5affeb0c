"""What every mixer promises. A new one is tested by being in the registry."""

import pytest
import torch
from torch.testing import assert_close

from mixers.listed import EVERY, able, layer, shaken, tokens, unable
from models.tiny import encoder, gpt, ids, images, vit
from translution import create_mixer, load, save

every = pytest.mark.parametrize("mixer", EVERY)


def mask_of(*rows):
    return torch.tensor([[mark == "1" for mark in row] for row in rows])


@every
@pytest.mark.parametrize("grid", [(6,), (2, 3), (3, 1, 2)])
@pytest.mark.parametrize("batch", [0, 1, 3])
def test_shapes(mixer, grid, batch):
    x = tokens(6, batch, dim=12).requires_grad_()
    y = layer(mixer, grid, dim=12)(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape and y.dtype == x.dtype and x.grad.isfinite().all()


@every
def test_a_token_reads_its_neighbours(mixer):
    mix, x = layer(mixer), tokens().requires_grad_()
    (gradient,) = torch.autograd.grad(mix(x)[0, 4].square().sum(), x)
    if mixer == "hamburger":  # its dictionary is fitted without gradients
        gradient = mix(x) - mix(x + (torch.arange(8) == 4)[:, None] * (torch.arange(2) == 0)[:, None, None])
    assert (gradient[0].abs().sum(1) > 1e-9).sum() > 1 and not gradient[1].any()


@every
@pytest.mark.parametrize("family", ["vit", "encoder"])
def test_every_parameter_gets_a_gradient(mixer, family):
    model, x = (vit(mixer, dropout=0.1), images()) if family == "vit" else (encoder(mixer, dropout=0.1), ids())
    shaken(model).train()(x).square().sum().backward()
    learned = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert [name for name, p in learned.items() if p.grad is None or not p.grad.isfinite().all()] == []
    assert [name for name, p in learned.items() if "blocks.0" in name and not p.grad.any()] == []


@pytest.mark.parametrize("mixer", able("causal"))
@torch.no_grad()
def test_nothing_reads_the_future(mixer):
    model, x = shaken(gpt(mixer)), ids()
    whole = model(x)
    for place in range(1, 8):
        changed = model((x + (torch.arange(8) == place)) % 23)
        assert torch.equal(changed[:, :place], whole[:, :place]) and not torch.equal(changed, whole)
        assert_close(model(x[:, :place]), whole[:, :place])


@pytest.mark.parametrize("mixer", able("causal"))
@torch.no_grad()
def test_generation_equals_recomputing(mixer):
    model, x = shaken(gpt(mixer)), ids()
    cache = model.new_cache()
    assert_close(torch.cat([model(part, cache=cache) for part in x.split([3, 2, 1, 2], 1)], 1), model(x))
    assert torch.equal(model.generate(x[:, :3], 30), model.generate(x[:, :3], 30, cache=False))


@pytest.mark.parametrize("mixer", able("causal"))
def test_left_padded_prompts_continue_as_they_would_alone_or_are_refused(mixer):
    model, x, mask = shaken(gpt(mixer)), ids(4), mask_of("0011", "1111")
    if mixer in able("left_padding"):
        assert torch.equal(model.generate(x, 4, mask=mask)[:1, 2:], model.generate(x[:1, 2:], 4))
    else:
        with pytest.raises(ValueError, match=r"padded on the left.*slots"):
            model.generate(x, 4, mask=mask)


@pytest.mark.parametrize("mixer", able("padding"))
@pytest.mark.parametrize("filler", [1e4, torch.nan])
def test_padding_reaches_no_real_token(mixer, filler):
    mix, x, mask = layer(mixer), tokens(batch=3), mask_of("11011100", "11111111", "00000000")
    filled = x.masked_fill(~mask[..., None], filler).requires_grad_()
    y = mix(filled, mask=mask)
    y.sum().backward()
    assert torch.equal(y[mask], mix(x, mask=mask)[mask]) and y.isfinite().all() and filled.grad.isfinite().all()
    assert_close(y[1], mix(x[1:2])[0])


@every
@torch.no_grad()
def test_a_padded_text_is_classified_as_it_would_be_alone(mixer):
    model, x = shaken(encoder(mixer, classes=3)), ids(7)
    assert_close(model(x, mask=mask_of("1111000", "1111111")), torch.cat([model(x[:1, :4]), model(x[1:])]))


@pytest.mark.parametrize("mixer", able("left_padding"))
def test_padding_on_the_left_changes_nothing(mixer):
    mix, x = layer(mixer), tokens(batch=1)
    assert_close(mix(x, mask=mask_of("00011111"))[:, 3:], mix(x[:, 3:]))


@pytest.mark.parametrize("mixer", able("pairs"))
def test_a_mask_of_pairs_keeps_groups_apart(mixer):
    mix, x, group = layer(mixer), tokens(), torch.arange(8) % 2
    pairs = (group[:, None] == group).expand(2, 8, 8)
    assert_close(mix(x + group[:, None], mask=pairs)[:, ::2], mix(x, mask=pairs)[:, ::2])


USES = {
    "causal": lambda mixer: layer(mixer, causal=True)(tokens()),
    "class_token": lambda mixer: layer(mixer, 7, class_token=True)(tokens()),
    "pairs": lambda mixer: layer(mixer)(tokens(), mask=torch.ones(2, 8, 8, dtype=torch.bool)),
    "smaller": lambda mixer: layer(mixer, 11)(tokens()),
    "larger": lambda mixer: layer(mixer, 5)(tokens()),
}


@every
@pytest.mark.parametrize("ability", USES)
def test_what_is_declared_runs_and_the_rest_is_refused_with_a_reason(mixer, ability):
    if mixer in unable(ability):
        with pytest.raises(ValueError, match=r"cannot .*: \w|sharing=") as refusal:
            USES[ability](mixer)
        assert "does not list" not in str(refusal.value)
    else:
        assert USES[ability](mixer).shape == (2, 8, 8)


@every
@torch.no_grad()
def test_a_hybrid_is_saved_and_loaded(mixer, tmp_path):
    models = [(vit(f"{mixer}+alpha:rank=2"), images()), (encoder(f"attention+{mixer}"), ids())]
    for model, x in [*models, *[(gpt(f"{mixer}+attention"), ids()) for _ in range(mixer in able("causal"))]]:
        save(shaken(model), tmp_path)
        loaded = load(tmp_path)
        assert torch.equal(loaded(x), model(x)) and loaded.config == model.config
        assert loaded.count_parameters() == model.count_parameters()


@every
@pytest.mark.parametrize("masked", [False, True])
def test_autocast(mixer, masked):
    mix, x = layer(mixer, dtype=torch.float32, causal=masked and mixer in able("causal")), tokens().float()
    mask = mask_of("11111100", "11111111") if masked else None
    with torch.autocast("cpu", torch.bfloat16):
        y = mix(x.requires_grad_(), mask=mask)
    y.float().sum().backward()
    exact = mix(x, mask=mask)
    assert (y - exact).norm() < 0.05 * exact.norm()
    assert all(p.grad.dtype == torch.float32 for p in mix.parameters() if p.requires_grad)


def assert_compiles(mixer, backend):
    torch.compiler.reset()
    mix, x = layer(mixer, dtype=torch.float32, causal=mixer in able("causal")), tokens().float().requires_grad_()
    mask, inputs = mask_of("11111100", "11111111"), [x, *(p for p in mix.parameters() if p.requires_grad)]
    found, expected = (f(x, mask=mask) for f in (torch.compile(mix, fullgraph=True, backend=backend), mix))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, expected)), atol=1e-3, rtol=1e-3)


@every
def test_compiles_as_one_graph(mixer):
    assert_compiles(mixer, "aot_eager")


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["synthesizer", "amlp", "fnet", "dynamicconv", "performer"])
def test_compiles_with_inductor(mixer):
    assert_compiles(mixer, "inductor")


@pytest.mark.parametrize(
    ("mixer", "options", "message"),
    [
        ("lightconv:taps=0", {}, "taps must be at least 1"),
        ("lightconv:taps=3x3", {}, "taps"),
        ("convs2s:taps=5000", {}, "up to 4,096 taps"),
        ("dgcnn", {"grid": (2, 2), "causal": True}, "one if causal"),
        ("synthesizer:kind=dot", {}, "a synthetic form"),
        ("synthesizer:kind=sparse", {}, "sparse"),
        ("gmlp:matrix=banded", {}, "banded"),
        ("resmlp:scale=0", {}, "above 0"),
        ("hamburger:updates=1001", {}, "at most 1,000"),
        ("fnet:rank=2", {}, "it takes none"),
        ("attention:radius=2", {}, "needs position='shaw' or 'swin'"),
        ("fnet+gmlp", {}, "one layer"),
    ],
)
def test_a_wrong_option_is_named(mixer, options, message):
    with pytest.raises(ValueError, match=message):
        create_mixer(mixer, 8, 2, **{"grid": 8} | options)
