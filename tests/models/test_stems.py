import gzip
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from models.tiny import images, vit
from translution.models.families.stems import best_phase, central_phase, patchify, roll_back


def test_a_patch_is_flattened_as_row_column_channel():
    x = images()
    assert torch.equal(patchify(x, (4, 2))[:, 7], x[:, :, 4:, 2:4].permute(0, 2, 3, 1).flatten(1))


def test_only_the_linear_stem_sees_brightness():
    x = images()
    for stem, blind in [("patch", True), ("linear", False)]:
        model = vit(stem=stem)
        assert torch.allclose(model(x + 1), model(x)) == blind


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(-20, 20)), min_size=1, max_size=3))
@pytest.mark.parametrize("phase", [best_phase, central_phase])
def test_the_phase_follows_any_shift(phase, axes):
    patch, grid, shift = zip(*axes, strict=True)
    x = images(*(p * g for p, g in zip(patch, grid, strict=True)))
    moved = x.roll(shift, tuple(range(2, x.ndim)))
    expected = (phase(x, patch) + torch.tensor(shift)) % torch.tensor(patch)
    assert torch.equal(phase(moved, patch), expected)


def test_each_image_rolls_by_its_own_phase():
    x = images()
    expected = torch.stack([x[0].roll((-1, 0), (1, 2)), x[1].roll((-3, -1), (1, 2))])
    assert torch.equal(roll_back(x, torch.tensor([[1, 0], [3, 1]])), expected)


@pytest.mark.parametrize("side", [1, 2, 3, 5])
@pytest.mark.parametrize("background", [0.0, 1.0])
@pytest.mark.parametrize("mixer", ["alpha:rank=2,sharing=wrap", "translution:sharing=wrap,max_distance=1"])
@pytest.mark.parametrize("stem", ["polyphase", "polyphase-conv"])
def test_a_symmetric_square_on_a_flat_canvas_does_not_tie(side, background, mixer, stem):
    model = vit(mixer, image_size=(16, 12), patch_size=4, stem=stem)
    x = torch.full((2, 16, 12), background, dtype=torch.float64)
    x[:, :side, :side] = 1 - background
    logits = model(torch.stack([x.roll(shift, (1, 2)) for shift in itertools.product(range(-2, 4), repeat=2)]))
    assert_close(logits, logits[:1].expand_as(logits))


@pytest.mark.parametrize(("size", "patch"), [((16, 12), 4), ((12, 9), (6, 3)), ((20,), (4,))])
def test_the_convolutions_keep_the_invariance(size, patch):
    model = vit("alpha:rank=2,sharing=wrap", image_size=size, patch_size=patch, stem="polyphase-conv")
    x, axes = torch.rand(2, *size, dtype=torch.float64), tuple(range(1, len(size) + 1))
    logits = model(torch.stack([x.roll(shift, axes) for shift in itertools.product(range(7), repeat=len(size))]))
    assert_close(logits, logits[:1].expand_as(logits))
    assert not torch.allclose(model(x.flip(1)[None]), logits[:1])


def test_wrapping_once_equals_circular_padding():
    stem, x = vit(image_size=(16, 12), patch_size=(4, 6), stem="polyphase-conv").stem, images(16, 12)
    features = roll_back(x, stem.phase(x))
    for convolution in stem.convolutions[::2]:
        padding = [convolution.kernel_size[0] // 2] * 4
        features = convolution(torch.nn.functional.pad(features, padding, mode="circular")).relu()
    assert_close(stem(x), stem.norm(stem.proj(stem.patch_norm(patchify(features, (1, 3))))))


def digits(shared, count):
    with gzip.open(shared / "data" / "mnist" / "t10k-images-idx3-ubyte.gz") as file:
        pixels = torch.frombuffer(bytearray(file.read(16 + 784 * count)[16:]), dtype=torch.uint8)
    return torch.nn.functional.pad(pixels.view(count, 1, 28, 28) / 255, (28,) * 4)


@torch.no_grad()
def largest_change(x, shifts, mixer="alpha:rank=2,sharing=wrap", stem="polyphase"):
    model = vit(mixer, image_size=84, patch_size=12, channels=1, stem=stem, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.mul_(3 if "mixer." in name else 1)  # a fresh model's tables hardly reach its logits
    logits = model(x)
    return max((model(x.roll(shift, (2, 3))) - logits).abs().max() for shift in shifts)


def test_real_digits_keep_their_logits_under_every_phase_of_shift(shared):
    x = digits(shared, 8)
    shifts = [(row + 12 * (column % 7), column + 12 * (row % 7)) for row in range(12) for column in range(12)]
    assert largest_change(x, shifts) < 1e-4
    assert largest_change(x, shifts[::5], stem="polyphase-conv") < 1e-4
    assert largest_change(x, shifts[:5], stem="patch") > 1e-2
    assert largest_change(x, shifts[:5], mixer="alpha:rank=2") > 1e-2


@pytest.mark.slow
def test_all_test_digits_keep_their_logits_and_one_does_under_all_shifts(shared):
    x = digits(shared, 10_000)
    assert max(largest_change(part, [torch.randint(84, (2,)).tolist()]) for part in x.split(200)) < 1e-4
    columns = torch.cat([x[:1].roll(column, 3) for column in range(84)])
    assert largest_change(columns, [(row, 1) for row in range(84)]) < 1e-4
