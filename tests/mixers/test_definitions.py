"""The mixers that have no peer, each against a slow reading of its definition."""

import math
from itertools import pairwise, product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mixers.listed import layer, shaken, tokens
from models.tiny import gpt, vit
from translution.layers.rivals.hamburger import factorise

pytestmark = pytest.mark.usefixtures("no_gradients")
both_ways = pytest.mark.parametrize("causal", [False, True])


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def by_pairs(mix, x, score, value, causal=False):
    """Softmax attention over two heads, from functions of (head, query, key)."""
    rows = []
    for i in range(len(x)):
        keys, heads = range(i + 1 if causal else len(x)), []
        for h in range(2):
            weights = torch.stack([score(h, i, j) for j in keys]).softmax(0)
            heads.append(sum(weight * value(h, i, j) for weight, j in zip(weights, keys, strict=True)))
        rows.append(mix.out(torch.cat(heads)))
    return torch.stack(rows)


def parts(mix, x):
    """The projection's parts, each as (tokens, head, 4)."""
    return mix.proj(x).view(len(x), -1, 2, 4).unbind(1)


@both_ways
@pytest.mark.parametrize(
    "kind", ["dense", "random", "fixed", "factorised-dense", "factorised-random", "dense/random/dot"]
)
def test_synthesizer(kind, causal):
    mix, x = layer(f"synthesizer:kind={kind},rank=3", 6, causal=causal), tokens(6, 1)[0]
    *qk, v = parts(mix, x)

    def synthetic(name, part, h, i, j):
        if name.endswith("dense"):
            row = part.hidden(x[i]).relu().view(2, 4)[h] @ part.weight[h]
            return row[j] if name == "dense" else torch.outer(row[:2], row[2:]).flatten()[j]
        return part.rows[h, i] @ part.columns[h, j] if name == "factorised-random" else part.rows[h, i, j]

    def score(h, i, j):
        terms = [synthetic(name, part, h, i, j) for name, part in zip(kind.split("/"), mix.parts, strict=False)]
        return torch.stack([*terms, qk[0][i, h] @ qk[1][j, h] / 2]) @ mix.shares[:, h].softmax(0) if qk else terms[0]

    assert_close(mix(x[None])[0], by_pairs(mix, x, score, lambda h, i, j: v[j, h], causal))
    assert all(p.requires_grad for p in mix.parameters()) == (kind != "fixed")


@both_ways
def test_shaw(causal):
    mix, x = layer("attention:position=shaw,radius=2", causal=causal), tokens(batch=1)[0]
    (q, k, v), tables = parts(mix, x), mix.relative

    def row(i, j):
        return max(-2, min(2, i - j)) + (0 if causal else 2)

    def score(h, i, j):
        return q[i, h] @ (k[j, h] + tables.k_table[row(i, j)]) / 2

    expected = by_pairs(mix, x, score, lambda h, i, j: v[j, h] + tables.v_table[row(i, j)], causal)
    assert_close(mix(x[None])[0], expected)


def test_linformer():
    mix, x = layer("linformer:rank=3"), tokens(batch=1)[0]
    q, k, v = parts(mix, x)
    k, v = (torch.einsum("rn,nhe->hre", matrix, part) for matrix, part in zip(mix.compress, (k, v), strict=True))
    heads = [(q[:, h] @ k[h].T / 2).softmax(1) @ v[h] for h in range(2)]
    assert_close(mix(x[None])[0], mix.out(torch.cat(heads, 1)))


@both_ways
def test_performer(causal):
    mix, x = layer("performer:features=9", 150, causal=causal), tokens(150, 1)[0]  # more than one chunk
    q, k, v = parts(mix, x)
    q, k = ((y @ mix.directions.T - y.square().sum(-1, keepdim=True) / 2).exp() for y in (q / 4**0.25, k / 4**0.25))
    kernel = torch.einsum("ihm,jhm->hij", q, k)
    kernel = kernel.tril() if causal else kernel
    mixed = torch.einsum("hij,jhe->ihe", kernel / kernel.sum(2, keepdim=True), v)
    assert_close(mix(x[None])[0], mix.out(mixed.flatten(1)))


@both_ways
def test_performer_tends_to_softmax_attention(causal):
    exact, x, errors = layer("attention", causal=causal), 0.5 * tokens(), []
    for features in (16, 1024, 65_536):
        mix = layer(f"performer:features={features}", causal=causal)
        mix.load_state_dict(exact.state_dict() | {"directions": mix.directions})
        errors.append((mix(x) - exact(x)).norm() / (exact(x) - exact.out.bias).norm())
    assert errors[2] < errors[1] / 2 < errors[0] / 4 and errors[2] < 0.01


def test_external_attention():
    mix, x = layer("external:memories=5,expansion=3"), tokens(batch=1)[0]
    heads = []
    for head in mix.proj(x).split(4, 1):
        weights = (head @ mix.keys.weight.T).softmax(0)
        heads.append(weights / weights.sum(1, keepdim=True) @ mix.values.weight.T)
    assert len(heads) == 6
    assert_close(mix(x[None])[0], mix.out(torch.cat(heads, 1)))


def test_stack_of_ffn():
    block, x = shaken(vit("ffn-stack")).blocks[0], tokens(13, 1, 16)[0]
    mix, y = block.mixer, x + block.mlp(block.mlp_norm(x))
    columns = [channel + mix.down(F.gelu(mix.up(mix.norm(channel)))) for channel in y.T]
    assert mix.up.out_features == 4 * 13
    assert_close(block(x[None])[0], torch.stack(columns, 1))


@both_ways
@pytest.mark.parametrize("name", ["gmlp", "amlp"])
def test_gmlp_and_amlp_with_a_toeplitz_matrix(name, causal):
    mix, x = layer(name, causal=causal), tokens(batch=1)[0]
    gated, gate = F.gelu(mix.up(x)).chunk(2, 1)
    rows = []
    for i in range(8):
        keys = range(i + 1 if causal else 8)
        total = mix.bias[i] + sum(mix.offset_table[i - j + (0 if causal else 7)] * mix.norm(gate[j]) for j in keys)
        if name == "amlp":
            q, k, v = mix.proj(x).chunk(3, 1)
            total = total + mix.lift((k[keys] @ q[i] / math.sqrt(64)).softmax(0) @ v[keys])
        rows.append(mix.down(gated[i] * total))
    assert_close(mix(x[None])[0], torch.stack(rows))


def conv1d(x, weight, bias, dilation, causal, groups=1):
    span = (weight.shape[2] - 1) * dilation
    padding = (span, 0) if causal else (span // 2, span - span // 2)
    return F.conv1d(F.pad(x.mT, padding), weight, bias, dilation=dilation, groups=groups).mT


@both_ways
@pytest.mark.parametrize(("taps", "dilation"), [(3, 1), (4, 2), (7, 3)])
def test_lightweight_and_gated_convolutions(taps, dilation, causal):
    options, x = f"taps={taps},dilation={dilation}", tokens()
    mix = layer(f"lightconv:{options}", causal=causal)
    kernels = torch.stack([mix.kernel[channel // 4].softmax(0) for channel in range(8)])[:, None]
    assert_close(mix(x), mix.out(conv1d(F.glu(mix.proj(x)), kernels, None, dilation, causal, groups=8)))
    for name in ("convs2s", "dgcnn"):
        mix = layer(f"{name}:{options}", causal=causal)
        a, b = conv1d(x, mix.weight, mix.bias, dilation, causal).chunk(2, 2)
        gate = b.sigmoid()
        assert_close(mix(x), (x + a * gate) * math.sqrt(0.5) if name == "convs2s" else x * (1 - gate) + a * gate)


@pytest.mark.parametrize("name", ["lightconv", "dynamicconv"])
@pytest.mark.parametrize(("grid", "causal"), [((8,), False), ((8,), True), ((3, 4), False), ((2, 3, 2), False)])
def test_convolutions_tap_by_tap(name, grid, causal):
    places = list(product(*map(range, grid)))
    mix, x = layer(f"{name}:taps=3,dilation=2", grid, causal=causal), tokens(len(places), 1)[0]
    z, rows = dict(zip(places, F.glu(mix.proj(x)).view(-1, 2, 4), strict=True)), []
    for place in places:
        kernel = (mix.kernel if name == "lightconv" else mix.predict(z[place].flatten()).view(2, -1)).softmax(1)
        taps = product(*([p - 4, p - 2, p] if causal else [p - 2, p, p + 2] for p in place))
        rows.append(mix.out(sum(kernel[:, n, None] * z[tap] for n, tap in enumerate(taps) if tap in z).flatten()))
    assert_close(mix(x[None])[0], torch.stack(rows))


@pytest.mark.parametrize(("name", "rates"), [("dilatedconv", [1, 2, 4, 8, 1, 2, 4]), ("dgcnn", [1, 2, 4, 8, 16, 1, 1])])
def test_dilation_follows_the_depth(name, rates):
    assert [mixer.dilation[0] for mixer in gpt(name, depth=7).mixers] == rates


def test_hamburgers_error_never_rises():
    z, start = tokens(20, 3).relu(), torch.rand(3, 8, 4, dtype=torch.float64)
    factors = [factorise(z, start, updates) for updates in range(12)]
    errors = [(z - codes @ dictionary.mT).square().sum((1, 2)) for codes, dictionary in factors]
    assert all((later <= earlier).all() for earlier, later in pairwise(errors)) and (errors[-1] < errors[0] / 2).all()
    assert all((factor >= 0).all() for pair in factors for factor in pair)


def test_hamburger_repeats_in_evaluation_and_redraws_in_training():
    mix, x = layer("hamburger:rank=3"), tokens()
    assert torch.equal(mix(x), mix(x)) and not torch.equal(mix.train()(x), mix(x))
