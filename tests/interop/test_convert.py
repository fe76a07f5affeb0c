import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from translution import AlphaTranslution, convert
from translution.interop.conversion import find_host

CAUSAL = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "bert-decoder"]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def test_output_is_unchanged_yet_every_added_weight_learns(hosts, any_host, mixer):
    model, x = hosts.build(any_host), hosts.inputs(any_host)
    before, keys = hosts.logits(model, x).detach(), set(model.state_dict())
    assert convert(model, mixer, freeze=True) is model
    assert_close(hosts.logits(model, x), before, rtol=1e-5, atol=1e-5)
    added = hosts.added(model)
    assert set(model.state_dict()) == keys | set(added)
    assert {key for key, p in model.named_parameters() if p.requires_grad} == set(added)
    optimizer = torch.optim.SGD(added.values(), lr=0.1)
    for _ in range(2):  # the first step moves the zeros, behind which all else waits
        optimizer.zero_grad()
        hosts.logits(model, x).square().mean().backward()
        optimizer.step()
    for key, parameter in added.items():
        parts = parameter.grad.chunk(3 if "alpha" in mixer else 2) if key.endswith("down") else [parameter.grad]
        assert all(part.any() for part in parts), key


@pytest.mark.filterwarnings("ignore:this model was converted as causal")
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["gpt2", "mistral", "bert"])
def test_every_kind_of_mask_means_what_it_meant(hosts, name, implementation, mixer):
    plain, ids = hosts.build(name, attn_implementation=implementation), hosts.inputs(name)
    model = convert(copy.deepcopy(plain), mixer)
    padding = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 1, 0, 0]])
    calls = [{"attention_mask": padding}, {"attention_mask": torch.randn(2, 1, 9, 9)}]
    if name != "bert":
        calls += [{"is_causal": False}, {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1]] * 2)}]
    for call in calls:
        assert_close(model(ids, use_cache=False, **call).logits, plain(ids, use_cache=False, **call).logits, **CLOSE)


@pytest.mark.parametrize("relative", ["qkv", "q", "kv", "v"])
@pytest.mark.parametrize("name", ["gpt2", "timm"])
def test_the_branch_is_alphas_without_the_halving(hosts, name, relative):
    options = {"rank": 2, "relative": relative, "sharing": "clip", "radius": 2}
    mixer = "alpha:" + ",".join(f"{key}={value}" for key, value in options.items())
    host = find_host(hosts.trained(name, mixer).double())
    attention, branch = host.attentions[0], host.branches()[0]
    layer = AlphaTranslution(24, 4, host.grid, causal=host.causal, class_token=host.class_token, **options).double()
    qkv, out = (attention.c_attn, attention.c_proj) if name == "gpt2" else (attention.qkv, attention.proj)
    with torch.no_grad():
        qkv.bias.zero_()
        state = {f"{key}.weight" if "table" not in key else key: x.clone() for key, x in branch.state_dict().items()}
        state["proj.weight"], state["out.weight"] = (
            (part.weight.T if name == "gpt2" else part.weight).clone() for part in (qkv, out)
        )
        if relative != "v":
            state["proj.weight"][:24] *= 2
            state["down.weight"][:8] *= 2
        if "v" in relative:
            state["out.weight"] *= 2
        layer.load_state_dict(state | {"out.bias": out.bias})
    x = torch.randn(2, branch.geometry.tokens(host.grid), 24, dtype=torch.float64)
    assert_close(attention(x)[0] if name == "gpt2" else attention(x), layer(x))


@pytest.mark.parametrize("name", CAUSAL)
def test_no_causal_host_reads_the_future(hosts, name, mixer):
    model, ids = hosts.trained(name, mixer), hosts.inputs(name)
    whole = model(ids).logits
    assert not torch.allclose(whole, hosts.build(name)(ids).logits, atol=1e-2)
    changed = torch.cat([ids[:, :5], ids[:, 5:] - 1], 1)
    assert torch.equal(model(changed).logits[:, :5], whole[:, :5])
    assert_close(model(ids[:, :5]).logits, whole[:, :5], **CLOSE)


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "bert"])
def test_a_padded_batch_equals_its_rows_alone(hosts, name, mixer):
    model, ids = hosts.trained(name, mixer), hosts.inputs(name)
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 5 + [0] * 4])
    batch = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert batch.isfinite().all()
    for row, real in enumerate(mask.bool()):
        assert_close(batch[row, real], model(ids[None, row, real]).logits[0], **CLOSE)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_left_padding_as_minus_infinity_gives_the_hosts_logits(hosts, name, mixer):
    plain, ids = hosts.build(name), hosts.inputs(name)
    allowed = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril() & (torch.arange(9) >= 3)
    mask = torch.zeros(allowed.shape).masked_fill(~allowed, -torch.inf)
    found = convert(copy.deepcopy(plain), mixer)(ids, attention_mask=mask).logits
    assert_close(found[:, 3:], plain(ids, attention_mask=mask).logits[:, 3:], **CLOSE)
    model = hosts.trained(name, mixer)
    logits = model(ids, attention_mask=mask).logits[:, 3:]
    assert_close(logits, model(ids, attention_mask=allowed).logits[:, 3:], **CLOSE)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(logits.sum(), list(hosts.added(model).values())))


def test_a_llama_that_is_not_causal_gets_branches_for_later_tokens(hosts, mixer):
    model, ids = hosts.trained("llama", mixer, is_causal=False), hosts.inputs("llama")
    for layer in model.model.layers:  # leaves the branch as the only way from one token to another
        torch.nn.init.zeros_(layer.self_attn.v_proj.weight)
    changed = torch.cat([ids[:, :5], ids[:, 5:] - 1], 1)
    assert not torch.allclose(model(changed).logits[:, 4], model(ids).logits[:, 4], atol=1e-3)
    with pytest.warns(UserWarning, match="converted as causal"):
        hosts.trained("llama", mixer)(ids, is_causal=False)


@pytest.mark.parametrize("scaled", [False, True])
def test_an_adapter_on_a_float16_host_trains(hosts, mixer, scaled):
    model, ids = convert(hosts.build("llama").half(), mixer, freeze=True), hosts.inputs("llama")
    optimizer, losses = torch.optim.AdamW(hosts.added(model).values(), 0.01), []
    scaler = torch.amp.GradScaler("cpu", init_scale=64, enabled=scaled)
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("padded", [False, True])
def test_a_long_input_in_blocks_equals_one_pass(hosts, padded):
    ids, mask = hosts.inputs("llama", 1100)[:1], (torch.arange(1100)[None] >= 7 * padded).long()
    results = []
    for implementation in ("sdpa", "eager"):  # eager returns the weights, so it takes one pass
        model = hosts.trained("llama", num_hidden_layers=1, attn_implementation=implementation)
        logits = model(ids, attention_mask=mask).logits[:, 7:]
        results.append([logits, *torch.autograd.grad(logits.square().mean(), list(hosts.added(model).values()))])
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "vit"])
def test_gradient_checkpointing_gives_the_same_gradients(hosts, name, reentrant, mixer):
    model, x, grads = hosts.trained(name, mixer).train(), hosts.inputs(name), []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(x).logits.square().mean().backward()
        grads.append([parameter.grad for parameter in hosts.added(model).values()])
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*grads)


@pytest.mark.parametrize("name", ["gpt2", "bert", "vit"])
def test_eager_hosts_still_return_their_attention_weights(hosts, name):
    model, x = hosts.build(name, attn_implementation="eager"), hosts.inputs(name)
    before = model(x, output_attentions=True).attentions
    assert len(before) == 2
    assert_close(convert(model, "alpha")(x, output_attentions=True).attentions, before, **CLOSE)


@pytest.mark.parametrize("name", ["gpt2", "vit", "timm"])
def test_copies_are_whole_and_apart(hosts, name, mixer):
    other, x = hosts.build(name), hosts.inputs(name)
    untouched = hosts.logits(other, x)
    model = hosts.trained(name, mixer)
    expected = hosts.logits(model, x)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with torch.no_grad():
        for parameter in hosts.added(model).values():
            parameter.zero_()
    assert all(torch.equal(hosts.logits(twin, x), expected) for twin in copies)
    assert torch.equal(hosts.logits(other, x), untouched)


@pytest.mark.parametrize("name", ["vit", "timm"])
def test_other_image_sizes_get_their_own_offsets(hosts, name):
    """With no absolute positions, a model built for 8 × 8 equals one built for the image's own size."""

    def build(size):
        if name == "timm":
            return hosts.trained(name, img_size=size, dynamic_img_size=True, pos_embed="none")
        return hosts.trained(name, image_size=size)

    square = copy.deepcopy(build((8, 8)))
    state = square.state_dict()
    if name == "vit":
        state.pop("vit.embeddings.position_embeddings").zero_()
    for size in ((4, 16), (16, 4), (10, 12)):
        exact, x = build(size), torch.randn(2, 3, *size)
        exact.load_state_dict(state, strict=False)
        if name == "vit":
            exact.vit.embeddings.position_embeddings.data.zero_()
        branch = find_host(exact).branches()[0]
        grids = []
        for model in (square, exact):
            hook = find_host(model).branches()[0].register_forward_pre_hook
            hook(lambda _, args, kwargs, grids=grids: grids.append(kwargs["grid"]), with_kwargs=True)
        call = {"interpolate_pos_encoding": True} if name == "vit" else {}
        assert_close(hosts.logits(square, x, **call), hosts.logits(exact, x), **CLOSE)
        assert grids == [branch.geometry.grid] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"qk_norm": True, "scale_attn_norm": True},
        {"class_token": False, "global_pool": "avg", "qkv_bias": False},
        {"reg_tokens": 2},
    ],
)
def test_timm_variants_and_masks_are_unchanged(hosts, options, mixer):
    plain, x = hosts.build("timm", **options), hosts.inputs("timm")
    model, tokens = convert(copy.deepcopy(plain), mixer), 24 + plain.num_prefix_tokens
    masks = torch.rand(2, 1, 1, tokens) > 0.3, torch.randn(tokens, tokens)
    for call in ({}, {"is_causal": True}, *({"attn_mask": mask} for mask in masks)):
        assert_close(model(x, **call), plain(x, **call), **CLOSE)


def test_half_precision_and_autocast(hosts, mixer):
    model, ids = hosts.trained("llama", mixer), hosts.inputs("llama")
    exact = model(ids).logits
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(ids).logits
    mixed.sum().backward()
    assert all(parameter.grad.dtype == torch.float32 for parameter in hosts.added(model).values())
    for logits in (mixed, model.bfloat16()(ids).logits):
        assert (logits - exact).norm() < 0.1 * exact.norm()
    assert {p.dtype for p in hosts.added(convert(hosts.build("llama").bfloat16(), mixer)).values()} == {torch.float32}


def test_back_ends_agree(hosts):
    ids = hosts.inputs("gpt2")
    fast, *others = (
        hosts.trained("gpt2", f"alpha:rank=2,backend={name}")(ids).logits for name in ("auto", "torch", "reference")
    )
    assert_close(others, [fast, fast], **CLOSE)


def test_layers_and_hybrids(hosts):
    model = convert(hosts.build("gpt2", num_hidden_layers=4), "alpha:rank=3+alpha:rank=1,sharing=none", [-1, 0])
    convert(model, "alpha:rank=2,radius=31", layers=range(1, 2))
    found = {index: (branch.rank, branch.geometry.rows) for index, branch in find_host(model).branches().items()}
    assert found == {3: (3, 10), 0: (1, 32), 1: (2, 32)}


def test_a_device_maps_hook_runs_the_branch(hosts):
    hooks = pytest.importorskip("accelerate.hooks")
    model, expected, ids = hosts.build("gpt2"), hosts.trained("gpt2"), hosts.inputs("gpt2")
    hooks.attach_execution_device_hook(model, torch.device("cpu"))
    convert(model, "alpha:rank=2,radius=2").load_state_dict(expected.state_dict())
    assert torch.equal(model(ids).logits, expected(ids).logits)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt2", {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 6, "vocab_size": 50257}),
        ("vit", {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}),
        ("vit", {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}),
        ("timm", {"embed_dim": 192, "num_heads": 3}),
    ],
)
@pytest.mark.parametrize("branch", ["alpha", "depthwise"])
def test_the_default_adds_at_most_five_percent(hosts, name, sizes, branch):
    with torch.device("meta"):
        model = hosts.build(name, **sizes)
    before = sum(parameter.numel() for parameter in model.parameters())
    assert 0 < sum(parameter.numel() for parameter in hosts.added(convert(model, branch)).values()) <= 0.05 * before


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"mixer": "translution"}, ValueError, "takes an 'alpha' mixer"),
        ({"mixer": "alpha:max_distance=3"}, ValueError, "no mixer option 'max_distance'"),
        ({"mixer": "alpha:sharing=wrap"}, ValueError, "sharing must be one of"),
        ({"mixer": "alpha+alpha:rank=0"}, ValueError, "rank must be at least 1"),
        ({"mixer": "alpha:relative=x"}, ValueError, "relative must hold"),
        ({"mixer": "alpha*3"}, ValueError, "names 3 block"),
        ({"mixer": "alpha:rank=100000"}, MemoryError, "smaller rank"),
        ({"layers": [0, 2]}, ValueError, "blocks 0 to 1"),
        ({"layers": [1, -1]}, ValueError, "none twice"),
        ({"layers": []}, ValueError, "at least one"),
        ({"layers": 1}, TypeError, "list of block indices"),
        ({"layers": [0.0]}, TypeError, "integers"),
    ],
)
def test_a_refusal_changes_nothing(hosts, call, error, message):
    model = hosts.build("gpt2")
    before = repr(model)
    with pytest.raises(error, match=message):
        convert(model, **call, freeze=True)
    assert repr(model) == before
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_unsupported_hosts_are_refused(hosts):
    library = pytest.importorskip("transformers")
    other = library.T5Model(library.T5Config(vocab_size=9, d_model=8, num_layers=1, num_heads=1, d_ff=8))
    for model in (other, torch.nn.Linear(2, 2), "gpt2", hosts.build("timm", attn_layer="diff")):
        with pytest.raises(TypeError, match=r"not a supported host.*GPT-2, Llama.*timm"):
            convert(model)
    for model, message in (
        (hosts.build("gemma2", attn_logit_softcapping=50.0), "softcapping"),
        (hosts.build("timm", patch_drop_rate=0.5), "drops patches"),
        (hosts.build("llama", attn_implementation="flex_attention"), "set_attn_implementation"),
        (hosts.trained("gpt2", layers=[1]), "block 1 is already converted"),
    ):
        before = repr(model)
        with pytest.raises(ValueError, match=message):
            convert(model, "alpha")
        assert repr(model) == before


@pytest.mark.parametrize(("name", "weight"), [("gpt2", "near_weight"), ("bert", "near_weight"), ("vit", "v_table")])
def test_the_default_branch_is_the_one_that_won_on_that_kind_of_data(hosts, name, weight):
    assert any(key.endswith(weight) for key in hosts.added(convert(hosts.build(name))))
