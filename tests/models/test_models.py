import pytest
import torch
from torch.testing import assert_close

from models.tiny import CAUSAL_MIXERS, gpt, ids, images, vit
from translution import create_model

VIT_MIXERS = ["attention", "attention:position=rope", "alpha:rank=2", "translution", "translution+attention"]


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("vit-a", {"image_size": 84, "patch_size": 12, "channels": 1, "classes": 10}, (2706346, 4590634, 116164138)),
        ("vit-a", {"image_size": 224, "patch_size": 56}, (4688296, 5334760, 38526184)),
        ("vit-a", {"image_size": 224, "patch_size": 16}, (3046696, 10708840, 488065384)),
        ("gpt-a", {"context": 160, "vocab": 50257}, (21995904, 23734656, 127469952)),
    ],
)
def test_the_papers_parameter_counts(name, options, counts):
    with torch.device("meta"):
        models = [create_model(name, mixer=mixer, **options) for mixer in ("attention", "alpha", "translution")]
    assert tuple(sum(p.numel() for p in model.parameters()) for model in models) == counts
    assert all(p.is_meta for model in models for p in model.parameters())


@pytest.mark.parametrize(("make", "inputs"), [(vit, images), (gpt, ids)])
@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_model_loads_to_equal_the_original(make, inputs, assign):
    mixer = "translution+alpha:rank=2,rope=true"
    original, x = make(mixer, positions="learned"), inputs()
    with torch.device("meta"):
        model = make(mixer, positions="learned")
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(original.state_dict(), assign=assign)
    assert torch.equal(model(x), original(x))


@pytest.mark.parametrize("make", [vit, gpt])
def test_init_weights_draws_every_parameter_as_create_model_does(make):
    model = make("translution+attention", device="meta").to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().fill_(torch.nan)
    torch.manual_seed(1)
    model.init_weights()
    torch.manual_seed(1)
    assert_close(model.state_dict(), make("translution+attention").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("mixer", VIT_MIXERS)
def test_the_class_row_alone_gives_the_logits_and_gradients_of_all_rows(mixer):
    model, x = vit(mixer, image_size=[8, 12], patch_size=[4, 2]), images()
    rows = []
    model.blocks[-1].mlp.register_forward_hook(lambda module, args, output: rows.append(output.shape[1]))
    tokens, options = model._embed(x, None)
    for block in model.blocks:
        tokens = block(tokens, **options)
    expected, actual = model.head(model.norm(tokens[:, 0])), model(x)
    assert rows == [13, 1]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), list(model.parameters())) for y in (actual, expected)))


@pytest.mark.parametrize("stem", ["patch", "linear", "polyphase", "polyphase-conv"])
def test_volumes_train(stem):
    model = vit("alpha:rank=2,sharing=clip,radius=1", image_size=(4, 6, 4), patch_size=2, stem=stem)
    logits = model(images(4, 6, 4))
    logits.square().sum().backward()
    assert logits.shape == (2, 5) and model.config.grid == (2, 3, 2)
    assert all(p.grad.abs().sum() > 0 for p in model.parameters())


@pytest.mark.parametrize("mixer", CAUSAL_MIXERS)
def test_no_token_reads_the_future(mixer):
    model, x = gpt(mixer), ids()
    logits = model(x)
    for t in range(1, 8):
        changed = x.clone()
        changed[:, t] = (x[:, t] + 1) % 23
        other = model(changed)
        assert torch.equal(other[:, :t], logits[:, :t]) and not torch.allclose(other[:, t], logits[:, t])
        assert_close(model(x[:, :t]), logits[:, :t])


@pytest.mark.parametrize("mixer", ["attention", "alpha:rank=2"])
def test_text_positions_count_from_the_first_unmasked_token(mixer):
    model, x = gpt(mixer), ids(5)
    padded = torch.cat([torch.full((2, 3), -100), x], 1)
    assert_close(model(padded, mask=padded >= 0)[:, 3:], model(x))


def test_masked_patches_reach_neither_logits_nor_gradients():
    model, x = vit("translution+attention"), images()
    mask = torch.ones(2, 12, dtype=torch.bool)
    mask[:, 1] = False
    expected = model(x, mask=mask)
    assert not torch.allclose(expected, model(x))
    assert_close(model(x, mask=torch.ones(2, 12, 12, dtype=torch.bool)), model(x))
    x[:, :, :4, 2:4] = torch.nan
    actual = model(x, mask=mask)
    actual.sum().backward()
    assert torch.equal(actual, expected) and all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    ("mixer", "positions", "expected"),
    [
        ("attention", "auto", "learned"),
        ("alpha+attention", "auto", "learned"),
        ("alpha+attention:position=rope", "auto", "none"),
        ("attention", "none", "none"),
        ("alpha", "learned", "learned"),
    ],
)
def test_positions_are_resolved(mixer, positions, expected):
    model = vit(mixer, positions=positions)
    assert model.config.positions == expected and (model.positions is None) == (expected == "none")


@pytest.mark.parametrize(("make", "inputs", "tokens"), [(vit, images, 13), (gpt, ids, 8)])
def test_attention_maps_are_those_of_each_blocks_own_input(make, inputs, tokens):
    model, x, seen = make("translution+attention"), inputs(), []
    hook = model.blocks[1].mixer.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    model(x)
    hook.remove()
    maps = model.attention_maps(x)
    assert [m.shape for m in maps] == [(2, 2, tokens, tokens)] * 2
    assert_close(maps[1], model.blocks[1].mixer.attention_weights(seen[0]))


@pytest.mark.parametrize(("make", "inputs"), [(vit, images), (gpt, ids)])
def test_dropout_acts_only_in_training_and_an_empty_batch_runs(make, inputs):
    model, x = make(dropout=0.5), inputs()
    assert torch.equal(model(x), model(x))
    assert not torch.equal(model.train()(x), model(x))
    assert model(x[:0]).shape == (0, *model(x).shape[1:])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: create_model("vit-z"), ValueError, "unknown model 'vit-z'; expected one of vit-a"),
        (lambda: vit(context=8), TypeError, "no option 'context'; expected one of image_size"),
        (lambda: vit(image_size=9, patch_size=4), ValueError, "9x9 is not a multiple .* 4x4; 8x8 would be"),
        (lambda: vit(patch_size=(2, 2, 2)), ValueError, "patch_size must be one size or 2"),
        (lambda: vit(stem="conv"), ValueError, "stem must be one of 'patch'.*got 'conv'"),
        (lambda: vit(dim=16.0), TypeError, "dim must be an integer, got 16.0"),
        (lambda: vit(depth=10**6), ValueError, "depth must be at most 1,024"),
        (lambda: vit(heads=32), ValueError, "dim 16 .* 32 heads"),
        (lambda: vit(positions="yes"), ValueError, "positions must be one of"),
        (lambda: vit("attention", backend="cuda"), ValueError, "backend must be one of"),
        (lambda: vit(dtype=torch.int64), TypeError, "floating-point"),
        (lambda: gpt("alpha:sharing=wrap"), ValueError, "cannot be causal.*'clip'"),
        (lambda: gpt("alpha:sharing=log"), ValueError, "needs a radius"),
        (lambda: gpt("translution:rope=true"), ValueError, "relative='v'"),
        (lambda: vit()(images()[0]), ValueError, r"\(batch, 2, 8, 12\), got \(2, 8, 12\)"),
        (lambda: vit()(images().byte()), TypeError, "floating-point tensor, got torch.uint8"),
        (lambda: vit()(images().float()), TypeError, "torch.float32 but the model is torch.float64"),
        (lambda: vit()(images(), mask=torch.ones(2, 13).bool()), ValueError, r"\(2, 12\).*got \(2, 13\)"),
        (lambda: vit(stem="polyphase")(images(), mask=torch.ones(2, 12).bool()), ValueError, "stem='patch'"),
        (lambda: gpt()(ids().float()), TypeError, "got torch.float32"),
        (lambda: gpt()(ids()[0]), ValueError, r"\(batch, tokens\).*got \(8,\)"),
        (lambda: gpt()(torch.tensor([[1, 23]])), ValueError, "token id 23 is outside the vocabulary, 0 to 22"),
        (lambda: gpt()(ids(), mask=torch.ones(2, 8)), TypeError, "torch.bool.*got torch.float32"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize(("make", "inputs"), [(vit, images), (gpt, ids)])
def test_a_model_compiles_as_one_graph(make, inputs):
    options = {"stem": "polyphase"} if make is vit else {}
    model, x = make("alpha:rank=2+attention", **options), inputs()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
