"""Images with masks: as users save them, as they go wrong, and from training to written masks."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import translution
from translution.data.batches import TrainBatches
from translution.data.options import Augment, DataOptions
from translution.data.pipeline import open_data
from translution.tasks.base import IGNORED

COLOURS = np.array([(0, 0, 0), (0, 128, 0), (200, 0, 0), *[(9, 9, 9)] * 252, (224, 224, 192)], np.uint8)


def scene(number, size=(18, 26)):
    """A green box and a red one. Each pixel's colour tells its class."""
    random, classes = np.random.default_rng(number), np.zeros(size, np.uint8)
    for value, (top, left) in enumerate(random.integers(0, np.array(size) - 8, (2, 2)), 1):
        classes[top : top + 8, left : left + 8] = value
    return COLOURS[classes] + random.integers(0, 40, (*size, 3), np.uint8), classes


def paletted(classes):
    (image := Image.fromarray(classes)).putpalette(COLOURS.tobytes())
    return image


FORMS = {
    "indices": Image.fromarray,
    "16 bits": lambda classes: Image.fromarray(classes.astype(np.uint16) * 300),
    "indices in colour": lambda classes: Image.fromarray(classes).convert("RGB"),
    "spread greys": lambda classes: Image.fromarray(np.array([0, 128, 255], np.uint8)[classes]),
    "palette": paletted,
    "colours": lambda classes: Image.fromarray(COLOURS[classes]),
    "colours, each with its own palette": lambda classes: paletted(classes).remap_palette(
        np.roll([0, 1, 2], classes.argmax()).tolist()
    ),
    "a transparent background": lambda classes: Image.fromarray(
        np.dstack([COLOURS[classes] | 1, 255 * (classes > 0).astype(np.uint8)])
    ),
}


def write(root, form=Image.fromarray, image="{split}/images/{n}.png", mask="{split}/masks/{n}.png", **scenes):
    for split, numbers in {"train": range(12), "val": range(12, 16)}.items():
        for n in numbers:
            pixels, classes = scene(n, **scenes)
            for name, picture in ((image, Image.fromarray(pixels)), (mask, form(classes))):
                (path := root / name.format(split=split, n=n)).parent.mkdir(parents=True, exist_ok=True)
                picture.save(path)
    return root


def masks(root, split="val", **options):
    return (own := open_data(root, DataOptions(**options)).split(split)).examples(range(len(own)))[1]


EXPECTED = torch.from_numpy(np.stack([scene(n)[1] for n in range(12, 16)])).long()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_mask_gives_the_same_classes(tmp_path, form):
    assert masks(write(tmp_path, form)).equal(EXPECTED)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{split}/{n}.png", "annotations/{split}/{n}.png"),
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("{split}_images/{n}.bmp", "{split}_masks/{n}_mask.gif"),
        ("{split}/JPEGImages/A{n}.png", "{split}/SegmentationClass/a{n}.PNG"),
        ("set/{split}/Img/img_{n}.png", "set/{split}/GT/gt_{n}.tif"),
    ],
)
def test_the_usual_layouts(tmp_path, image, mask):
    assert masks(write(tmp_path, image=image, mask=mask)).equal(EXPECTED)


def test_0_and_255_are_two_classes_and_among_indices_255_is_unlabelled(tmp_path):
    for name, form in {"grey": lambda c: np.uint8(255) * (c > 0), "one bit": lambda c: c > 0}.items():
        assert masks(write(tmp_path / name, lambda c, form=form: Image.fromarray(form(c)))).equal((EXPECTED > 0).long())
    root = write(tmp_path / "holes", lambda c: paletted(np.where(c == 2, 255, c).astype(np.uint8)))
    assert masks(root).equal(EXPECTED.where(EXPECTED < 2, IGNORED))
    assert masks(root, mask_values="0,1,255").equal(EXPECTED)
    assert masks(write(tmp_path / "listed", FORMS["colours"]), mask_values="#000000,#008000").equal(masks(root))


def with_stray(path):
    (classes := np.array(Image.open(path)))[0, 0] = 77
    Image.fromarray(classes).save(path)


FAULTS = {
    r"train/images/3\.png has no mask": lambda root: (root / "train/masks/3.png").unlink(),
    r"train/masks/3\.png has 9 × 9 pixels": lambda root: Image.new("L", (9, 9)).save(root / "train/masks/3.png"),
    r"train/masks/3\.png is a JPEG": lambda root: Image.new("L", (26, 18)).save(root / "train/masks/3.png", "JPEG"),
    r"train/masks/3\.png has the value 77": lambda root: with_stray(root / "train/masks/3.png"),
    r"val/masks/13\.png has the value 77": lambda root: with_stray(root / "val/masks/13.png"),
    r"train/masks/3\.png is empty": lambda root: (root / "train/masks/3.png").write_bytes(b""),
    r"mask of .*3\.png could be": lambda root: shutil.copy(root / "train/masks/3.png", root / "train/masks/3.bmp"),
}


@pytest.mark.parametrize(("cause", "damage"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_bad_mask_is_named(tmp_path, cause, damage):
    damage(write(tmp_path))
    with pytest.raises(ValueError, match=cause):
        open_data(tmp_path)


def test_masks_of_0_and_1_beside_masks_of_0_and_255_are_not_guessed_at(tmp_path):
    with pytest.raises(ValueError, match="holds 0 and 1, but"):
        open_data(write(tmp_path, lambda c: Image.fromarray(np.uint8(1 + 254 * (c.argmax() % 2)) * (c > 0))))


@pytest.mark.parametrize("augment", [Augment(shift=0.2), Augment(zoom=0.5, flip=True), Augment(crop=True)], ids=repr)
def test_augmentation_moves_an_image_and_its_mask_together(tmp_path, augment):
    data = open_data(write(tmp_path, FORMS["spread greys"]))
    batches = TrainBatches(data.split("train"), batch_size=12, seed=0, augment=augment)
    (inputs, targets), plain = batches.get(0), TrainBatches(data.split("train"), batch_size=12, seed=0).get(0)[1]
    pixels = 255 * (inputs.movedim(1, -1) * torch.tensor(data.kind.std) + torch.tensor(data.kind.mean))
    shown = (pixels[..., None, :] - 20 - torch.from_numpy(COLOURS[:3])).norm(dim=-1).argmin(-1)
    assert (shown == targets)[targets >= 0].float().mean() > 0.98 and not targets.equal(plain)
    assert {*targets.unique().tolist()} <= {IGNORED, 0, 1, 2} and batches.get(0, slice(3, 5))[1].equal(targets[3:5])
    with pytest.raises(ValueError, match="never blended"):
        TrainBatches(data.split("train"), batch_size=2, seed=0, augment=Augment(mixup=1))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = write(tmp_path_factory.mktemp("scenes"), paletted)
    translution.train(root, out := tmp_path_factory.mktemp("run"), dim=16, steps=60, quiet=True)
    return out


def test_the_score_is_that_of_the_written_masks_at_their_own_size_without_unlabelled_pixels(run, tmp_path, cli):
    def holed(classes):
        return paletted(np.where(np.arange(len(classes))[:, None] < 3, 255, classes).astype(np.uint8))

    root = write(tmp_path / "larger", holed, size=(23, 31))
    lines = cli("predict", run, root / "val/images", "--out", tmp_path / "out", "--json").out.splitlines()
    written = [Image.open(json.loads(line)["mask"]) for line in lines]
    assert {(own.mode, own.size, *own.getpalette()[3:6]) for own in written} == {("P", (31, 23), 0, 128, 0)}
    chosen, truth = np.stack(written)[:, 3:], np.stack([scene(n, (23, 31))[1] for n in range(12, 16)])[:, 3:]
    ious = [((chosen == c) & (truth == c)).sum() / ((chosen == c) | (truth == c)).sum() for c in range(3)]
    metrics = translution.evaluate(run, root)
    assert [metrics[f"iou/{c}"] for c in range(3)] == pytest.approx(ious) and metrics["miou"] == pytest.approx(
        np.mean(ious)
    )
    assert metrics["miou"] > 0.7 > 2 * metrics["baseline"]
    (answer,) = translution.predict(run, [Image.open(root / "val/images/12.png")])
    assert np.array_equal(answer["mask"], written[0])


def test_predict_replaces_only_its_own_masks(run, tmp_path):
    root = write(tmp_path / "data")
    before, image = (root / "val/masks/12.png").read_bytes(), root / "val/images/12.png"
    with pytest.raises(FileExistsError, match=r"12\.png exists"):
        translution.predict(run, [image], out=root / "val/masks")
    assert (root / "val/masks/12.png").read_bytes() == before
    for _ in range(2):
        answers = translution.predict(run, [image, image], out=tmp_path / "out")
        assert [answer["mask"] for answer in answers] == [
            str(tmp_path / "out" / name) for name in ("12.png", "12-2.png")
        ]


def test_inspect_draws_an_overlay(run, tmp_path, cli):
    cli("inspect", run, "--input", write(tmp_path) / "val/images/12.png", "--out", tmp_path / "out")
    assert Image.open(tmp_path / "out/overlay.png").width > 500


def test_a_classifier_and_a_segmenter_start_from_each_other(run, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.stack([scene(n)[0] for n in range(20)]), y=np.arange(20) % 2)
    translution.train(tmp_path / "a.npz", tmp_path / "classes", init=run, steps=1, lr=0, quiet=True)
    translution.train(write(tmp_path / "data"), tmp_path / "back", init=tmp_path / "classes", steps=1, lr=0, quiet=True)
    assert (
        translution.load(tmp_path / "back")
        .blocks[1]
        .filters.weight.equal(translution.load(run).blocks[1].filters.weight)
    )


@pytest.mark.slow
def test_the_exported_segmenter_gives_the_same_mask(run, tmp_path):
    translution.export(run, tmp_path / "a.onnx")
    session, pixels = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "a.onnx"), scene(50)[0]
    logits = session.run(["logits"], {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})[0]
    assert np.array_equal(logits[0].argmax(0), translution.predict(run, [Image.fromarray(pixels)])[0]["mask"])
