"""The pyramid as a model, as a timm backbone, and as what `train` picks for images."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import translution
from mixers.listed import shaken
from training import tiny
from translution import create_model
from translution.data.images import pictures
from translution.data.images.augment import shifted
from translution.data.pipeline import open_data
from translution.models.families import stages
from translution.ops.maps.max_pool import max_pool
from translution.runs.folder import read_run

SMALL = {"dim": 16, "quiet": True, "batch_size": 32}


def pyramid(size=16, **options):
    return shaken(create_model("pyramid-a", **{"dim": 16, "heads": 2, "classes": 3, "image_size": size} | options), 0.1)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 21), min_size=1, max_size=3), st.sampled_from(["both", "none"]), st.integers(1, 2))
def test_any_size_on_any_axes_and_an_answer_ignores_its_batch(size, pool, views):
    model, x = pyramid([24] * len(size), pool=pool, views=views), torch.randn(3, 3, *size)
    y = model(x)
    assert y.shape == (3, 3, *size * (pool == "none"))
    assert_close(model(x[1:2]), y[1:2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mixer", ["conv", "depthwise", "alpha+attention:position=rope", "gmlp"])
@pytest.mark.parametrize("options", [{}, {"pool": "none"}, {"downsample": "after"}], ids=str)
def test_the_kernels_follow_float64_and_reach_every_parameter(mixer, options, tmp_path, monkeypatch):
    def same_winners(maps, rank):
        """Rounding decides a near tie, and with it where a gradient goes. So float64 pools float32's values."""
        if maps.dtype == torch.float32:
            pooled.append(maps.detach().double())
            return max_pool(maps, rank)
        assert_close(rounded := pooled.pop(0), maps, rtol=2e-4, atol=2e-4)
        return max_pool(maps + (rounded - maps).detach(), rank)

    model, x = pyramid(24, mixer=mixer, views=2, **options).train(), torch.randn(6, 3, 24, 24)
    model.whiten(x)
    translution.save(model, tmp_path)
    exact, found, pooled = translution.load(tmp_path, dtype=torch.float64).train(), [], []
    monkeypatch.setattr(stages, "max_pool", same_winners)
    for own, inputs in ((model, x), (exact, x.double())):
        torch.manual_seed(0)
        found.append([*torch.autograd.grad(own(inputs).square().mean(), [*own.parameters()]), *own.buffers()])
    assert all(own.any() for own in found[0])
    assert_close(*found, rtol=2e-4, atol=2e-4, check_dtype=False)


@pytest.mark.parametrize(
    ("size", "pool", "widths"),
    [(64, "both", [16, 32, 64, 128]), (32, "both", [32, 128, 256]), (64, "none", [32, 64, 96, 128])],
)
def test_a_classifiers_stages_double_in_width_and_a_segmenters_grow_evenly(size, pool, widths):
    maps = pyramid(size, dim=widths[-1], pool=pool).maps(torch.randn(1, 3, size, size))
    assert [own.shape[-1] for own in maps] == widths


@pytest.mark.parametrize(
    ("options", "downsample"),
    [({}, "after"), *((own, "before") for own in ({"dim": 128}, {"pool": "none"}, {"size": 224}, {"size": [32] * 3}))],
)
def test_only_a_wide_classifier_of_small_photos_pools_after_its_convolutions(options, downsample):
    assert pyramid(**{"size": 32, "dim": 192} | options).config.downsample == downsample


def test_where_a_stage_pools_is_stored_and_outlives_a_new_size(tmp_path):
    late, early, x = pyramid(downsample="after"), pyramid(downsample="before"), torch.randn(2, 3, 17, 21)
    early.load_state_dict(late.state_dict())
    translution.save(late, tmp_path)
    assert_close(translution.resize(translution.load(tmp_path), image_size=300)(x), late(x))
    assert not torch.allclose(early(x), late(x), atol=1e-3)


@pytest.mark.parametrize(("pool", "rows"), [("both", 1), ("none", 0)])
def test_a_classifiers_mirror_image_lies_a_row_lower(pool, rows):
    model, x, seen = pyramid(pool=pool, views=2), torch.randn(2, 3, 16, 16), []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(x)
    assert torch.equal(seen[0], x) and torch.equal(seen[1][:, :, rows:], x.flip(-1)[:, :, : 16 - rows])


def test_tables_are_resized_for_other_images():
    model = pyramid(mixer="conv+alpha")
    with pytest.raises(ValueError, match="grid"):
        model(torch.randn(1, 3, 32, 32))
    assert translution.resize(model, image_size=32)(torch.randn(1, 3, 32, 32)).shape == (1, 3)


def letters(count, size=16):
    """A `b` or a `d`, anywhere, in noise."""
    random, labels = np.random.default_rng(count), np.arange(count) % 2
    images = random.integers(0, 60, (count, size, size), np.uint8)
    for image, label, (top, left) in zip(images, labels, random.integers(1, size - 8, (count, 2)), strict=True):
        image[top : top + 7, left + 3 * label] = image[top + 4 : top + 7, left : left + 4] = 255
    return images, labels


def test_the_default_tells_a_b_from_a_d(tmp_path):
    np.savez(tmp_path / "a.npz", **dict(zip("xy", letters(300), strict=True)))
    translution.train(tmp_path / "a.npz", tmp_path / "run", steps=60, **SMALL)
    options = read_run(tmp_path / "run")["options"]
    assert (options["model"], options["views"], options["flip"]) == ("pyramid-a", 2, False) and options["shift"]
    images, labels = letters(50)
    answers = translution.predict(tmp_path / "run", images)
    assert [int(answer["class"]) for answer in answers] == labels.tolist()
    assert min(answer["probability"] for answer in answers) > 0.9  # not the 0.9 of its smoothed labels


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_images_whose_label_is_a_place_are_not_moved(tmp_path, task):
    labels = np.arange(240) % 12
    images = np.random.default_rng(0).integers(0, 60, (240, 16, 16), np.uint8)
    images[np.arange(240), :, 2 + labels] = 255
    np.savez(tmp_path / "a.npz", x=images, y=labels)
    metrics = translution.train(tmp_path / "a.npz", tmp_path / "run", task=task, steps=80, **SMALL)
    assert not read_run(tmp_path / "run")["options"]["shift"]
    assert metrics.get("accuracy", metrics.get("r2")) > 0.95


def test_a_shift_moves_whole_pixels_and_repeats_the_edge():
    x = torch.arange(8.0).expand(2, 1, 8, 8)
    assert shifted(x, np.array([[0.5, 0], [0.5, 0.99]]), 0.25)[:, 0, 0].tolist() == [
        [0, 0, 0, 1, 2, 3, 4, 5],
        [2, 3, 4, 5, 6, 7, 7, 7],
    ]


@pytest.mark.parametrize("flag", [{"patch_size": 4}, {"stem": "patch"}, {"pool": "class"}, {"positions": "learned"}])
def test_a_flag_that_only_a_vit_has_means_one(tmp_path, flag):
    data = tiny.write_arrays(tmp_path / "a.npz")
    translution.train(data, tmp_path / "run", steps=1, **SMALL, **flag)
    assert translution.load(tmp_path / "run").config.family == "vit"
    with pytest.raises(ValueError, match=next(iter(flag)).replace("_", "-")):
        translution.train(data, tmp_path / "other", model="pyramid-a", steps=1, **flag)


def test_a_resumed_run_has_the_same_weights_and_statistics(tmp_path):
    data, options = tiny.write_arrays(tmp_path / "a.npz", size=(16, 16)), SMALL | {"steps": 6, "shift": 0.1}
    translution.train(data, tmp_path / "whole", **options)
    tiny.interrupt(data, tmp_path / "cut", 3, **options)
    translution.train(data, tmp_path / "cut", resume=True, **options)
    tiny.assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    assert tiny.weights(tmp_path / "cut")["blocks.0.norm.mean"].any()


def test_a_picture_is_decoded_once(tmp_path, monkeypatch):
    split = open_data(tiny.write_folders(tmp_path)).split("train")
    expected = split.examples(range(len(split)))
    monkeypatch.setattr("translution.data.images.files.read_picture", None)
    assert_close(split.examples(range(len(split))), expected, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"optimize": True}, {"subsampling": 0}])
@pytest.mark.parametrize("channels", [(), (3,)])
def test_the_short_way_through_a_small_jpeg_gives_pillows_pixels_and_key(tmp_path, monkeypatch, options, channels):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 13, *channels), np.uint8)).save(
        path := tmp_path / "a.jpg", **options
    )
    assert pictures._plain_jpeg(path.read_bytes())
    pixels, screened = pictures.read_picture(path), pictures.screen(str(path))
    monkeypatch.setattr(pictures, "_SMALL", 8)
    assert pictures.screen(str(path)) == screened
    assert np.array_equal(pixels, np.atleast_3d(Image.open(io.BytesIO(path.read_bytes()))))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_timm_gives_its_features_and_its_head():
    timm = pytest.importorskip("timm")
    pytest.importorskip("translution.timm")
    x, name = torch.randn(2, 1, 64, 96), "translution_pyramid_a"
    model = timm.create_model(name, in_chans=1, num_classes=7)
    assert_close(model.eval().forward_head(model.forward_features(x)), model(x))
    assert model(x).shape == (2, 7) and model.get_classifier().out_features == 7
    assert_close(torch.jit.script(model)(x), model(x), rtol=1e-4, atol=1e-4)
    model.reset_classifier(0, "")
    assert model(x).shape == (2, model.num_features, 2, 3)
    assert not any(module.training for module in model.modules())
    for indices in ((0, 1, 2, 3), (0, 2)):
        backbone = timm.create_model(name, features_only=True, in_chans=1, out_indices=indices)
        info, maps = backbone.feature_info, backbone(x)
        shapes = [
            (2, width, 64 // step, 96 // step) for width, step in zip(info.channels(), info.reduction(), strict=True)
        ]
        assert [own.shape for own in maps] == shapes and len(maps) == len(indices)
        maps[-1].sum().backward()
        assert all(own.grad is not None for own in backbone.parameters() if own.requires_grad)
