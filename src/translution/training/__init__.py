"""One training loop for every task, its run folder, and evaluation. `options` and `presets` do not import torch."""
