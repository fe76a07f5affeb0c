import pytest
import torch
from torch.testing import assert_close

from models.tiny import gpt, ids, images, vit
from translution import load, save
from translution.models.resize import resize


@pytest.mark.parametrize(
    "mixer", ["alpha:rank=2,sharing=clip,radius=1x2", "translution:max_distance=1", "attention:position=rope"]
)
@pytest.mark.parametrize("size", [(16, 4), (12, 16), (4, 2)])
def test_another_resolution_equals_the_same_weights_built_for_it(mixer, size):
    model, built, x = vit(mixer), vit(mixer, image_size=size), images(*size)
    built.load_state_dict(model.state_dict())
    assert_close(model(x), built(x))


def test_a_smaller_image_equals_the_corner_of_a_masked_one():
    model, x = vit("translution"), images()
    mask = torch.zeros(2, 2, 6, dtype=torch.bool)
    mask[:, :1, :4] = True
    assert_close(model(x[:, :, :4, :8]), model(x, mask=mask.flatten(1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: vit()(images(24, 4)), r"24x4, but the model was built for 8x12.*resize.*sharing=clip"),
        (lambda: vit("attention")(images(4, 4)), r"learned positions.*resize\(model, image_size=\[4, 4\]\)"),
        (lambda: vit("alpha:sharing=wrap")(images(4, 4)), "sharing='wrap' takes only the grid"),
        (lambda: vit("alpha:sharing=wrap")(images(16, 12)), "sharing='wrap' takes only the grid"),
        (lambda: vit()(images(8, 11)), "8x11 is not a multiple"),
        (lambda: gpt()(ids(9)), r"9 tokens, but the model's context is 8.*resize\(model, context=9\).*sharing=log"),
        (lambda: gpt("alpha:max_distance=2+attention")(ids(9)), "learned positions"),
        (lambda: resize(gpt(), image_size=8), "resized by context alone"),
        (lambda: resize(vit()), "resized by image_size alone"),
        (lambda: resize(vit(), image_size=16, mode="cubic"), "mode must be one of"),
        (lambda: resize(gpt("alpha:sharing=absolute"), context=9), "sharing=none can"),
    ],
)
def test_refusals_name_what_would_work(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_axis_that_shares_grows_while_one_that_does_not_is_refused():
    model = vit("alpha:rank=2,sharing=clipxnone,radius=1xnone")
    assert model(images(20, 12)).shape == (2, 5)
    with pytest.raises(ValueError, match="8x14"):
        model(images(8, 14))


@pytest.mark.parametrize(
    "mixer", ["translution+attention", "alpha:rank=2,sharing=log,radius=1", "alpha:max_distance=9"]
)
@pytest.mark.parametrize("context", [5, 20])
def test_a_resized_context_keeps_the_logits_of_lengths_that_both_take(mixer, context, tmp_path):
    model, x = gpt(mixer), ids(context)
    save(resize(model, context=context), tmp_path)
    resized = load(tmp_path)
    assert resized.config.context == context and model.config.context == 8
    assert_close(resized(x)[:, :8], model(x if model.any_length else x[:, :8])[:, :8])
    if model.any_length:
        assert_close(resized(x), model(x))


@pytest.mark.parametrize("mixer", ["translution", "alpha:rank=2,sharing=log,radius=1"])
def test_an_extended_vit_keeps_its_logits_at_the_old_size(mixer):
    model, x = vit(mixer), images()
    assert_close(resize(model, image_size=(20, 24), mode="extend")(x), model(x))


def test_interpolation_maps_each_offset_to_its_place_on_the_old_grid():
    model = vit("translution+attention")
    resized = resize(model, image_size=(16, 12))
    old, new = (m.mixers[0].k_table for m in (model, resized))
    assert torch.equal(new[-3:], old[-3:])
    old, new = old[:-3].unflatten(0, (3, 11)), new[:-3].unflatten(0, (7, 11))
    assert_close(new, torch.stack([old[0], old[0], old[:2].mean(0), old[1], old[1:].mean(0), old[2], old[2]]))
    grid = model.positions[1:].T.reshape(1, 16, 2, 6)
    expected = torch.nn.functional.interpolate(grid, (4, 6), mode="bilinear").flatten(2)[0].T
    assert_close(resized.positions, torch.cat([model.positions[:1], expected]))
    assert resized(images(16, 12)).shape == (2, 5)


def test_wrapped_tables_are_interpolated_round_the_circle():
    model = vit("alpha:rank=2,sharing=wrap")
    old = model.mixers[0].v_table[:-3].unflatten(0, (2, 6))
    new = resize(model, image_size=(8, 24)).mixers[0].v_table[:-3].unflatten(0, (2, 12))
    assert_close(new[:, ::2], old)
    assert_close(new[:, 1::2], (old + old.roll(-1, 1)) / 2)


@pytest.mark.parametrize("mixer", ["alpha:sharing=wrap,max_distance=2", "alpha:sharing=wrap", "translution+attention"])
@pytest.mark.parametrize("mode", ["interpolate", "extend"])
def test_the_same_size_gives_an_independent_equal_copy(mixer, mode):
    model = vit(mixer, backend="torch")
    copy = resize(model, image_size=(8, 12), mode=mode)
    assert_close(copy.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not {p.data_ptr() for p in copy.parameters()} & {p.data_ptr() for p in model.parameters()}
    assert copy.mixers[0].backend == "torch" and all(p.requires_grad for p in copy.parameters())
    assert resize(model, image_size=(28, 6), mode=mode)(images(28, 6)).isfinite().all()
