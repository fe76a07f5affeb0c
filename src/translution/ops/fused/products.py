"""Matrix products by the fastest route on this processor."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Whether PyTorch multiplies bfloat16 here with instructions made for it. ONEDNN_MAX_CPU_ISA=AVX2 forbids that."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities()
    return any(map(features.get, ("avx512_bf16", "amx_bf16"))) and torch.ops.mkldnn._is_mkldnn_bf16_supported()
