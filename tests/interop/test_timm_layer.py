import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from mixers.listed import able
from translution import AlphaTranslution, list_mixers, timm_attention

timm = pytest.importorskip("timm")


def build(mixer="alpha:rank=2", grid=(2, 3), **options):
    layer = timm_attention(mixer, grid, class_token=options.get("class_token", True))
    sizes = {"img_size": (8, 12), "patch_size": 4, "embed_dim": 24, "depth": 2, "num_classes": 2}
    return timm.create_model("vit_tiny_patch16_224", attn_layer=layer, **{**sizes, **options})


@pytest.mark.parametrize("mixer", list_mixers())
def test_every_mixer_trains_inside_timm(mixer):
    pooled = {} if mixer in able("class_token") else {"class_token": False, "global_pool": "avg"}
    model = build(mixer, fix_init=mixer not in ("conv", "convs2s", "dgcnn", "fnet", "resmlp"), **pooled)
    x, labels = torch.randn(4, 3, 8, 12), torch.tensor([0, 1, 0, 1])
    model.set_grad_checkpointing()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(25):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    idle = [
        name for name, parameter in model.named_parameters() if parameter.requires_grad and not parameter.grad.any()
    ]
    # Only the class token leaves the last block, and it has no neighbours.
    assert idle == [f"blocks.{len(model.blocks) - 1}.attn.mixer.near_weight"] * (mixer == "depthwise")
    assert torch.equal(model(x).argmax(1), labels)


@pytest.mark.parametrize("class_token", [True, False])
def test_a_block_computes_the_layer(class_token):
    attention = build(class_token=class_token, global_pool="avg").blocks[0].attn
    layer = AlphaTranslution(24, 3, (2, 3), rank=2, class_token=class_token)
    layer.load_state_dict(attention.mixer.state_dict())
    x, mask = torch.randn(2, 6 + class_token, 24), torch.rand(2, 6 + class_token, 6 + class_token) > 0.3
    assert_close(attention(x), layer(x))
    assert_close(attention(x, attn_mask=mask[:, None]), layer(x, mask=mask))


def test_the_model_can_be_copied():
    model, x = build(grid=2, img_size=8), torch.randn(2, 3, 8, 8)
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_an_image_with_as_many_patches_in_another_shape_is_refused():
    model = build(grid=2, img_size=8, dynamic_img_size=True)
    assert model(torch.randn(1, 3, 8, 8)).shape == (1, 2)
    for wrong in (model, copy.deepcopy(model), build(grid=2, img_size=(4, 16))):
        with pytest.raises(ValueError, match="has 1 × 4 patches, but timm_attention was told of 2 × 2"):
            wrong(torch.randn(1, 3, 4, 16))


def test_what_cannot_be_honoured_is_refused():
    x = torch.randn(1, 3, 8, 12)
    for call, message in (
        (lambda: build(qk_norm=True), "qk_norm=False"),
        (lambda: build("fnet", fix_init=True), "fix_init=False"),
        (lambda: build("alpha*2"), "must name one"),
        (lambda: build("alpha:rnak=2"), "no option 'rnak'"),
        (lambda: build(grid=3)(x), "passed 7 tokens"),
        (lambda: build()(x, is_causal=True), "causal"),
        (lambda: build()(x, attn_mask=torch.zeros(7, 7)), "must be boolean"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
