"""One training loop for every task. `options` and `presets` do not import torch."""
