"""`import translution.timm` makes the pyramids known to timm, as `translution_pyramid_a` and so on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from translution.extras import require
from translution.layers.conv import Filters
from translution.models.create import create_model
from translution.models.families.pyramid import Pyramid
from translution.models.names import MODELS

timm = require("timm", "timm")
_take_indices = require("timm.models._features", "timm").feature_take_indices

_NAMES = {f"translution_{name.replace('-', '_')}": name for name, own in MODELS.items() if own["family"] == "pyramid"}
_CONFIG = {
    "input_size": (3, 224, 224),
    "pool_size": (7, 7),
    "num_classes": 1000,
    "mean": timm.data.IMAGENET_DEFAULT_MEAN,
    "std": timm.data.IMAGENET_DEFAULT_STD,
    "first_conv": "blocks.0",
    "classifier": "head",
}

default_cfgs = timm.models.generate_default_cfgs({f"{name}.untrained": _CONFIG for name in _NAMES})
timm.layers.register_notrace_module(Filters)  # so that a traced model runs the same kernels


class Backbone(Pyramid):
    """A pyramid with timm's methods. Its `state_dict` is a pyramid's, and any other keyword is `create_model`'s."""

    def __init__(
        self,
        name: str,
        *,
        num_classes: int = 1000,
        in_chans: int = 3,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        img_size: int | Sequence[int] = 224,
        output_stride: int = 32,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        if output_stride != 32:
            raise ValueError(f"a pyramid has no dilated stages, so output_stride must be 32, got {output_stride}")
        options = {"image_size": img_size, "stride": 4, "stages": 4, "dropout": drop_rate} | options
        config = create_model(name, channels=in_chans, classes=max(1, num_classes), device="meta", **options).config
        super().__init__(config, backend=options.get("backend", "auto"))
        self.init_weights()
        self.num_features = self.head_hidden_size = config.widths[-1]
        self.in_chans, self.grad_checkpointing = in_chans, False
        self.feature_info = [
            {"num_chs": width, "reduction": config.stride * 2**stage, "module": f"blocks.{end}"}
            for stage, (width, end) in enumerate(zip(config.widths, self.ends, strict=True))
        ]
        self.reset_classifier(num_classes, global_pool)
        self.to(device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))

    def forward_features(self, x: Tensor) -> Tensor:
        return self.maps(x)[-1].movedim(-1, 1)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.dropout(self.global_pool(x))
        return x if pre_logits else self.head(x.movedim(1, -1)).movedim(-1, 1)

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | Sequence[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> Any:
        """The maps of the stages at `indices`. A pyramid has no final norm."""
        if output_fmt != "NCHW":
            raise ValueError(f"output_fmt must be NCHW, got {output_fmt!r}")
        maps = [own.movedim(-1, 1) for own in self.maps(x)]
        taken = [maps[index] for index in _take_indices(len(self.ends), indices)[0]]
        return taken if intermediates_only else (maps[-1], taken)

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        taken, last = _take_indices(len(self.ends), indices)
        del self.blocks[self.ends[last] + 1 :]
        self.ramps.requires_grad_(self.placed_at < len(self.blocks))
        if prune_head:
            self.reset_classifier(0, "")
        return [*taken]

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool is not None:
            self.global_pool = timm.layers.SelectAdaptivePool2d(pool_type=global_pool, flatten=bool(global_pool))
        self.num_classes = num_classes
        like: Any = {"device": self.ramps.device, "dtype": self.ramps.dtype}
        width = self.num_features * self.global_pool.feat_mult()
        self.head = nn.Linear(width, num_classes, **like) if num_classes else nn.Identity()
        for module in (self.global_pool, self.head):
            module.train(self.training)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        return {"stem": r"^blocks\.0\.", "blocks": r"^blocks\.(\d+)"}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyTorch's own operators."""
        return torch.fx.symbolic_trace(self)

    def _call(self, block: nn.Module, x: Tensor) -> Tensor:
        return torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) if self.grad_checkpointing else block(x)


def _entry(variant: str, name: str) -> Callable[..., nn.Module]:
    def build(pretrained: bool = False, **options: Any) -> nn.Module:
        features = {"feature_cls": "getter", "out_indices": tuple(range(options.get("stages", 4)))}
        return timm.models.build_model_with_cfg(
            Backbone, variant, pretrained, feature_cfg=features, name=name, **options
        )

    build.__name__ = variant
    return build


for _variant, _name in _NAMES.items():
    globals()[_variant] = timm.models.register_model(_entry(_variant, _name))
