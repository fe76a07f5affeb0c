import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data.reading import batch_of
from translution.data.options import DataOptions
from translution.data.pipeline import open_data, reopen_data

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 8, 3), np.uint8)
LABELS = np.arange(12) % 3


@pytest.fixture
def saved(tmp_path):
    def save(name="data.npz", writer=np.savez, **arrays):
        writer(tmp_path / name, **arrays)
        return tmp_path / name

    return save


def everything(data, name="train"):
    return data.split(name).examples(range(len(data.split(name))))


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "arrays",
    [
        {"train_images": PIXELS, "train_labels": LABELS[:, None].astype(np.uint8)},
        {"X_train": PIXELS.transpose(0, 3, 1, 2), "y_train": np.eye(3)[LABELS]},
        {"x": np.asfortranarray(PIXELS), "y": LABELS.astype(float), "notes": np.array([None])},
        {"data": PIXELS.astype(float), "target": LABELS.astype(str)},
        {"arr_0": PIXELS.astype(">i2"), "arr_1": LABELS.astype("S")},
    ],
)
def test_keys_layouts_and_types_give_the_same_examples(saved, writer, arrays):
    clean = open_data(saved("clean.npz", images=PIXELS, labels=LABELS))
    data = open_data(saved(writer=writer, **arrays))
    assert data.kind.task.classes == ("0", "1", "2")
    torch.testing.assert_close(everything(data), everything(clean))


@pytest.mark.parametrize("values", [LABELS / 2, np.stack([LABELS * 10, 7 - LABELS], 1)], ids=["one", "several"])
def test_fractions_and_rows_of_numbers_are_regressed(saved, values):
    data = open_data(saved(x_train=PIXELS, y_train=values, x_val=PIXELS, y_val=values))
    assert data.kind.task.name == "regression"
    np.testing.assert_allclose(data.kind.task.predictions(everything(data)[1]), values.reshape(12, -1), 0, 1e-5)


def test_rows_of_flags_are_several_labels(saved):
    flags = np.stack([LABELS > 0, LABELS > 1, np.arange(12) % 2], 1)
    data = open_data(saved(x_train=PIXELS, y_train=flags, x_val=PIXELS, y_val=flags))
    assert data.kind.task.name == "multilabel"
    assert everything(data)[1].tolist() == flags.tolist()


def test_volumes_are_resized_and_standardised(saved):
    volumes = np.random.default_rng(0).normal(-500, 300, (12, 6, 8, 10)).astype(np.float32)
    path = saved(volumes=volumes, labels=LABELS)
    inputs, _ = everything(open_data(path))
    assert inputs.shape[1:] == (1, 6, 8, 10)
    assert abs(inputs.mean()) < 0.05
    assert abs(inputs.std() - 1) < 0.05
    for side in (3, 12):
        assert everything(open_data(path, DataOptions(image_size=side)))[0].shape[1:] == (1, side, side, side)


def test_an_ambiguous_shape_asks_for_the_layout(saved, refused):
    path = saved(x=PIXELS[:, :3], y=LABELS)
    refused(lambda: open_data(path), "(12, 3, 8, 3)", "--layout")
    assert open_data(path, DataOptions(layout="NDHW")).kind.image_size == (3, 8, 3)
    assert open_data(path, DataOptions(layout="NHWC")).kind.image_size == (3, 8)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": PIXELS}, "expected images and labels"),
        ({"pictures": PIXELS, "kinds": LABELS}, "pictures, kinds"),
        ({"x": PIXELS, "images": PIXELS, "y": LABELS}, "keep one"),
        ({"x": PIXELS, "y": LABELS[:5]}, "12 examples but 5 labels"),
        ({"x": PIXELS, "y": np.where(LABELS, LABELS / 2, np.nan)}, "nan for example 0"),
        ({"x": PIXELS, "y": PIXELS[..., 0]}, "masks go in a folder"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "pickled"),
        ({"x": PIXELS.reshape(12, -1), "y": LABELS}, "reshape"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "no examples"),
        ({"x": np.where(PIXELS > 250, np.nan, PIXELS), "y": LABELS}, "NaN"),
        ({"x": PIXELS * 1j, "y": LABELS}, "complex"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_val": PIXELS, "y_val": LABELS + 1}, "class '3'"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_val": PIXELS / 255, "y_val": LABELS}, "rescale"),
    ],
)
def test_wrong_arrays_are_named(saved, refused, arrays, cause):
    refused(lambda: open_data(saved(**arrays)), "data.npz", cause)


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_named_or_harmless(saved, writer):
    path = saved(writer=writer, x=PIXELS[:, :5, :5, 0], y=LABELS)
    content, expected = path.read_bytes(), open_data(path).fingerprint

    @settings(max_examples=120)
    @given(st.integers(0, len(content) - 1), st.integers(0, 255))
    def check(place, flipped):
        damage = bytes([content[place] ^ flipped]) + content[place + 1 :] if flipped else b""
        path.write_bytes(content[:place] + damage)
        try:
            assert open_data(path).fingerprint == expected
        except ValueError as error:
            assert "data.npz" in str(error)
            assert "\n" not in str(error)

    check()


@pytest.mark.parametrize("shape", [(10**9, 8, 8), (2, 10**5, 10**5), (10**7, 1024, 1024)])
def test_sizes_past_the_limits_are_refused_from_the_header(saved, refused, shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "u1", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path := saved(y=LABELS), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
    refused(lambda: open_data(path), "data.npz", "limits")


@pytest.mark.parametrize("trained", [np.int64, np.uint8, np.float32])
@pytest.mark.parametrize("scored", [np.int64, np.uint8, np.float16])
def test_the_type_of_the_same_values_changes_nothing(saved, trained, scored):
    run = open_data(saved(x=(PIXELS // 15).astype(trained), y=LABELS))
    again = reopen_data(saved("again.npz", x=(PIXELS // 15).astype(scored), y=LABELS), run)
    torch.testing.assert_close(everything(again, "val"), everything(run, "val"))
    torch.testing.assert_close(
        batch_of((PIXELS // 15).astype(scored), run.kind), batch_of((PIXELS // 15).astype(trained), run.kind)
    )


def test_values_that_vary_by_little_beside_their_mean_keep_their_contrast(saved):
    run = open_data(saved(x=1e9 + PIXELS * 1.0, y=LABELS))
    expected = (PIXELS - PIXELS.mean((0, 1, 2))) / PIXELS.std((0, 1, 2))
    np.testing.assert_allclose(batch_of(1e9 + PIXELS * 1.0, run.kind).movedim(1, -1), expected, atol=0.15)


@pytest.mark.parametrize(
    "stack",
    [
        PIXELS,
        PIXELS[..., 0],
        PIXELS[..., :1],
        PIXELS.transpose(0, 3, 1, 2),
        PIXELS.repeat(2, -1),
        PIXELS[..., None, :].repeat(5, 3),
    ],
    ids=["NHWC", "NHW", "NHW1", "NCHW", "NDHW", "NDHWC"],
)
def test_prediction_reads_one_example_or_many_as_training_did(saved, tmp_path, stack):
    data = open_data(saved(x_train=stack, y_train=LABELS, x_val=stack, y_val=LABELS))
    expected = everything(data)[0]
    np.save(tmp_path / "one.npy", stack[5])
    np.save(tmp_path / "stack of one.npy", stack[5:6])
    assert torch.equal(batch_of(tmp_path / "one.npy", data.kind), expected[5:6])
    assert torch.equal(batch_of(tmp_path / "stack of one.npy", data.kind), expected[5:6])
    assert torch.equal(batch_of(saved("many.npz", images=stack, labels=LABELS), data.kind), expected)


def test_prediction_refuses_another_range_or_rank(saved, refused):
    kind = open_data(saved(x=PIXELS, y=LABELS)).kind
    torch.testing.assert_close(batch_of(PIXELS / 255, kind), batch_of(PIXELS, kind))
    unit = open_data(saved(x=PIXELS / 255, y=LABELS)).kind
    torch.testing.assert_close(batch_of(PIXELS, unit), batch_of(PIXELS / 255, unit))
    refused(lambda: batch_of(saved("wide.npz", x=PIXELS * 1.0), unit), "wide.npz", "rescale")
    floats = open_data(saved(x=PIXELS * 1.0, y=LABELS)).kind
    refused(lambda: batch_of(saved("unit.npz", x=PIXELS / 255), floats), "unit.npz", "rescale")
    refused(lambda: batch_of(saved("flat.npz", x=PIXELS.ravel()), kind), "flat.npz", "2 axes")
    refused(lambda: batch_of(saved("deep.npz", x=PIXELS.repeat(2, -1)), kind), "deep.npz", "2 axes")


def test_prediction_centres_an_image_and_keeps_a_whole_canvas(saved):
    data = open_data(saved(x=PIXELS[..., 0], y=LABELS), DataOptions(canvas="dynamic"))
    moved = everything(data)[0]
    canvases = (moved[:, 0] * 255).round().byte().numpy()
    assert torch.equal(batch_of(saved("canvases.npz", x=canvases), data.kind), moved)
    centred = batch_of(saved("one.npz", x=PIXELS[0, ..., 0]), data.kind)
    assert np.array_equal((centred[0, 0, 6:12, 8:16] * 255).round(), PIXELS[0, ..., 0])


def test_real_medmnist(shared):
    data = open_data(shared / "data" / "vesselmnist3d.npz")
    assert {name: len(split) for name, split in data.splits.items()} == {"train": 1335, "val": 191, "test": 382}
    assert data.kind.model_options() == {"image_size": (28, 28, 28), "channels": 1, "classes": 2}
