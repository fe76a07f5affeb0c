"""Times greedy generation by an lm and by LFM2 of the same width, depth, vocabulary and number of weights, in turns.

The n-grams' table, of which a token reads two rows, is not counted.

    pip install . transformers
    python examples/lm_generation_speed.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from lm_against_lfm2 import LFM2, Trial

from translution import create_model

PROMPT, NEW, ROUNDS = 32, 96, 5


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


for name in ("lm-a", "lm-b"):
    model = create_model(name).eval()
    config = model.config
    trial = Trial("lfm2", config.dim, config.depth, 1, config.context, config.vocab, 0, "float32", "cpu")
    left = model.count_parameters() - model.ngrams.weight.numel() - LFM2(trial, 1).inner.num_parameters()
    rival = LFM2(trial, 16 * round(left / (48 * config.dim * config.depth))).inner.eval()
    ids = torch.randint(config.vocab, (1, PROMPT))
    calls = partial(model.generate, ids, NEW), partial(rival.generate, ids, max_new_tokens=NEW, eos_token_id=None)
    assert [call().shape[1] for call in calls] == [PROMPT + NEW] * 2
    times = [[*map(seconds, calls)] for _ in range(ROUNDS)]
    own, other = (NEW / statistics.median(column) for column in zip(*times, strict=True))
    print(f"{name}: {own:,.0f} tokens a second against LFM2's {other:,.0f}, a ratio of {own / other:.2f}")
