"""Times `PointTranslution`, forward and backward with its neighbour search, on clouds of one density."""

import time

import torch

from translution import PointTranslution
from translution.bench.measure import peak_bytes

DENSITY, CUTOFF = 0.05, 5.0  # about 26 neighbours a point

layer = PointTranslution(64, 4, CUTOFF)
print("| points | CPU seconds | peak MB |\n|---:|---:|---:|")
for count in (1_000, 10_000, 100_000):
    x, positions = torch.randn(count, 64), torch.rand(count, 3) * (count / DENSITY) ** (1 / 3)

    def seconds(x: torch.Tensor = x, positions: torch.Tensor = positions) -> float:
        start = time.process_time()
        layer(x, positions).sum().backward()
        return time.process_time() - start

    fastest, peak = min(seconds() for _ in range(5)), peak_bytes(seconds, torch.device("cpu"))
    print(f"| {count:,} | {fastest:.3g} | {'' if peak is None else f'{peak / 1e6:,.0f}'} |")
