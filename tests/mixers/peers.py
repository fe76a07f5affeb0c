"""Our mixers beside their peers in timm and transformers, with the same random weights.

Run as a program, it times each pair forward plus backward, in turns.
"""

import re
from functools import partial

import torch
import transformers
from timm.models import convit, mlp_mixer, swin_transformer
from transformers.models.llama import modeling_llama as llama

from translution import create_mixer, create_model
from translution.bench import measure
from translution.display import markdown_table


def copy(ours, peer, names, changes=None):
    """Draws the peer's weights and gives them to ours. `names` holds patterns of their keys, and ours for each."""
    state, own = {}, ours.state_dict()
    with torch.no_grad():
        for key, value in peer.named_parameters():
            value.add_(0.05 * torch.randn_like(value))
            for theirs, mine in names.items():
                key = re.sub(theirs, mine, key)
            state[key] = value
        state = changes(state) if changes else state
    ours.load_state_dict({key: value.reshape(own[key].shape) for key, value in state.items()})
    return ours.eval(), peer.eval()


def block(mixer, dim, side):
    return create_model("vit-a", mixer=mixer, dim=dim, depth=1, image_size=side, patch_size=1).blocks[0]


def tokens(batch, side, dim):
    return torch.randn(batch, side * side, dim, requires_grad=True)


BLOCK = {"norm1": "mixer_norm", "norm2": "mlp_norm", "mlp_channels": "mlp", "fc1": "up", "fc2": "down"}


def mixer_block(batch, side, dim):
    peer = mlp_mixer.MixerBlock(dim, side * side)
    return *copy(block("mlp-mixer", dim, side), peer, BLOCK | {"mlp_tokens": "mixer"}), tokens(batch, side, dim)


def resmlp_block(batch, side, dim):
    names = {"linear_tokens": "mixer", "ls1": "mixer_scale.weight", "ls2": "mlp_scale.weight"}
    names |= {"alpha": "weight", "beta": "bias"}
    peer = mlp_mixer.ResBlock(dim, side * side, init_values=0.5)
    return *copy(block("resmlp", dim, side), peer, BLOCK | names), tokens(batch, side, dim)


def gmlp_block(batch, side, dim):
    names = {"^norm": "mixer_norm", "mlp_channels(.gate)?(.proj)?": "mixer", "fc1": "up", "fc2": "down"}
    peer = mlp_mixer.SpatialGatingBlock(dim, side * side, mlp_ratio=6)
    return *copy(block("gmlp", dim, side), peer, names), tokens(batch, side, dim)


def swin(batch, side, dim):
    names = {"^proj": "out", "qkv": "proj", "relative_position_bias_table": "relative.bias_table"}
    peer = swin_transformer.WindowAttention(dim, 4, window_size=side, qkv_bias=False)
    return *copy(create_mixer("attention:position=swin", dim, 4, (side, side)), peer, names), tokens(batch, side, dim)


def gpsa(batch, side, dim):
    def changes(state):
        del state["pos_proj.bias"]  # which the softmax cancels
        state["proj.weight"] = torch.cat([state.pop("qk.weight"), state.pop("v.weight")])
        # timm takes the key's position less the query's, with the column first.
        state["relative.direction"] = state.pop("pos_proj.weight")[:, [1, 0, 2]] * torch.tensor([-1, -1, 1])
        return state

    ours, names = create_mixer("attention:position=convit", dim, 4, (side, side)), {"^proj": "out"}
    return *copy(ours, convit.GPSA(dim, 4), names | {"gating_param": "relative.gate"}, changes), tokens(
        batch, side, dim
    )


class Called(torch.nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.forward = module, partial(call, module)


def rope(batch, side, dim):
    def changes(state):
        joined = torch.cat([state[f"{letter}_proj.weight"] for letter in "qkv"])
        return {"proj.weight": joined, "out.weight": state["o_proj.weight"], "out.bias": torch.zeros(dim)}

    config = transformers.LlamaConfig(hidden_size=dim, num_attention_heads=4, attn_implementation="sdpa")
    ours = create_mixer("attention:position=rope", dim, 4, side * side, causal=True)
    ours, peer = copy(ours, llama.LlamaAttention(config, 0), {}, changes)
    angles, places = llama.LlamaRotaryEmbedding(config), torch.arange(side * side)[None]
    return ours, Called(peer, lambda peer, x: peer(x, angles(x, places), None)[0]), tokens(batch, side, dim)


def fnet(batch, side, dim):
    sizes = {"hidden_size": dim, "intermediate_size": 4 * dim, "max_position_embeddings": side * side}
    peer = transformers.FNetModel(transformers.FNetConfig(vocab_size=50, num_hidden_layers=2, pad_token_id=0, **sizes))
    names = {
        "embeddings.word_embeddings": "embedding",
        "embeddings.position_embeddings.weight": "positions",
        "embeddings.token_type_embeddings.weight": "segments",
        "embeddings.LayerNorm": "embedding_norm",
        "embeddings.": "",
        "encoder.layer": "blocks",
        "fourier.output.LayerNorm": "mixer_norm",
        "intermediate.dense": "mlp.up",
        "output.dense": "mlp.down",
        "output.LayerNorm": "mlp_norm",
        "pooler.dense": "pooler",
    }
    ours, peer = copy(create_model("fnet-base", dim=dim, depth=2, context=side * side, vocab=50), peer, names)
    return ours, Called(peer, lambda peer, ids: peer(ids).pooler_output), torch.randint(1, 50, (batch, side * side))


PAIRS = {
    "timm MixerBlock": mixer_block,
    "timm ResBlock": resmlp_block,
    "timm SpatialGatingBlock": gmlp_block,
    "timm WindowAttention": swin,
    "timm GPSA": gpsa,
    "transformers LlamaAttention": rope,
    "transformers FNetModel": fnet,
}


def time_ratio(make):
    *modules, x = make(8, 14, 192)

    def step(module):
        torch.autograd.grad(module(x).sum(), [p for p in (x, *module.parameters()) if p.requires_grad])

    steps = {name: partial(step, module) for name, module in zip(("ours", "peer"), modules, strict=True)}
    seconds = measure.median_seconds(steps, x.device, 4.0)
    return [f"{1e3 * seconds['peer']:.1f} ms", f"{seconds['ours'] / seconds['peer']:.2f}"]


if __name__ == "__main__":
    rows = [[name, *time_ratio(make)] for name, make in PAIRS.items()]
    print(markdown_table([["peer", "its time", "ours, as a ratio"], *rows], left=1))
