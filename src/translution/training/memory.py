"""The memory that training takes, worked out before anything is allocated."""

import math
import os

import torch

from translution.memory import free_memory, in_bytes
from translution.models.base import Model
from translution.models.config import EncoderConfig, PyramidConfig, Seq2SeqConfig, ViTConfig
from translution.models.memory import check_memory
from translution.training.options import TrainOptions
from translution.training.parallel import is_sharded
from translution.training.world import World


def state_bytes(model: Model, shards: int = 1, *, averaged: bool = False) -> int:
    """Bytes on one device for float32 weights, gradients, AdamW's two moments and any average, without activations.

    Under FSDP2 a device also holds four whole copies of a block at the peak of the backward pass: its weights, their
    gradient, the buffer that the gradient is reduced from, and the next block's weights. What lies outside the
    blocks is whole twice, as weights and gradient.
    """
    count, each = _count(model), 20 if averaged else 16
    if shards == 1:
        return each * count
    blocks = [_count(block) for block in model.blocks]
    return math.ceil(each * count / shards) + 16 * max(blocks) + 8 * (count - sum(blocks))


def activation_bytes(model: Model, examples: int, options: TrainOptions) -> int:
    """A lower bound on what the backward pass needs kept for one piece of a batch, whatever the mixer."""
    config = model.config
    if isinstance(config, Seq2SeqConfig) or (getattr(config, "classes", None) and config.family == "encoder"):
        return 0  # its texts may be far shorter than the context
    if isinstance(config, PyramidConfig):  # each stage has at least two maps, and a loss three of its logits
        maps = sum(2 * width * math.prod(grid) for width, grid in zip(config.widths, config.grids, strict=True))
        return examples * (2 * maps + 12 * config.classes * math.prod(config.image_size) * (config.pool == "none"))
    block = 4 * config.dim + 2 * config.mlp_dim
    kept = config.dim if options.execution.activation_checkpointing else block
    width = 2 if options.recipe.precision == "bfloat16" else 4
    logits = config.vocab if isinstance(config, EncoderConfig) else 0  # of its masked tokens. A GPT keeps none.
    return examples * math.prod(config.grid) * (width * kept * (config.depth - 1) + logits)


def check_fits(model: Model, options: TrainOptions, world: World, examples: int) -> None:
    """Raises MemoryError if the model, still on the meta device, cannot train on pieces of `examples` examples."""
    sharded = is_sharded(options.execution, world)
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if world.device.type == "cpu" else 1
    state = neighbours * state_bytes(model, world.size if sharded else 1, averaged=bool(options.recipe.average))
    purpose = "to train with AdamW" if options.recipe.optimizer == "adamw" else "to train"
    if world.size > 1:
        purpose += f" on {world.size} processes" + ("" if sharded else " without --parallel fsdp")
    check_memory(model, copies=state / (4 * _count(model)), device=world.device, purpose=purpose)
    free = free_memory(world.device)
    needed = neighbours * activation_bytes(model, examples, options)
    # The gradients, a quarter of the state, grow only as the activations are freed.
    if free is not None and needed > free - 0.75 * state:
        raise MemoryError(
            f"{examples:,} examples at once need at least {in_bytes(needed)} for activations, but {world.device} "
            f"has {in_bytes(free - 0.75 * state)} free beside the model; "
            "use --accumulate, --activation-checkpointing or a smaller --batch-size"
        )
    if isinstance(model.config, ViTConfig | PyramidConfig):
        # A process loads its whole share of a batch, and the stem copies each piece into patches.
        loaded = examples * options.execution.accumulate
        inputs = 4 * neighbours * (loaded + examples) * model.config.channels * math.prod(model.config.image_size)
        host = free_memory(torch.device("cpu"))
        if host is not None and inputs > host:
            raise MemoryError(
                f"a batch of {loaded:,} inputs needs at least {in_bytes(inputs)}, but {in_bytes(host)} of memory is "
                "free; use a smaller --batch-size or --image-size"
            )


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
