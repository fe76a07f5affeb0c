"""What a layer's step gains from packed documents, a local window and bfloat16, over the same layer without."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from translution.bench import layers, measure
from translution.bench.cases import Case, image, text
from translution.ops.fused.products import has_bfloat16

MIXERS = ("depthwise", "attention:position=rope", "alpha:sharing=clip,radius=16")
PACKED_TOKENS, DOCUMENTS = 2048, 8
LOCAL_TOKENS, MAX_DISTANCE = 8192, 256


def run_savings(*, backend: str, device: torch.device, dtype: torch.dtype, seconds: float) -> Iterator[dict[str, Any]]:
    def step(case: Case, dtype: torch.dtype = dtype, **keywords: Any) -> measure.Step:
        torch.manual_seed(0)
        layer = layers.build(case, backend, device)
        x = torch.randn(case.batch, layer.geometry.tokens(case.grid), case.dim, device=device, requires_grad=True)
        layers.check(layer, x, dtype, **keywords)
        return layers.training_step(layer, x, torch.randn_like(x, dtype=dtype), partial(layer, **keywords))

    def row(case: Case, change: str, changed: measure.Step, plain: measure.Step) -> dict[str, Any]:
        times = measure.median_seconds({"changed": changed, "plain": plain}, device, seconds)
        gain = times["plain"] / times["changed"]
        return {"mixer": case.mixer, "input": case.label, "with": change, "seconds": times["changed"], "gain": gain}

    documents = torch.arange(PACKED_TOKENS, device=device)[None] * DOCUMENTS // PACKED_TOKENS
    for case in (text(mixer, PACKED_TOKENS, 1) for mixer in MIXERS):
        yield row(case, f"{DOCUMENTS} documents", step(case, documents=documents), step(case))
    for case in (text(mixer, LOCAL_TOKENS, 1) for mixer in MIXERS):
        option = f"max_distance={MAX_DISTANCE}"
        local = case._replace(mixer=f"{case.mixer}{',' if ':' in case.mixer else ':'}{option}")
        yield row(case, option, step(local), step(case))
    if has_bfloat16(device):
        for case in (image(mixer, 7, 7, 64) for mixer in ("translution", "alpha", "depthwise")):
            yield row(case, "bfloat16", step(case, torch.bfloat16), step(case, torch.float32))
