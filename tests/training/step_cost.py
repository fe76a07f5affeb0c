"""Times `train`'s steps against bare ones: python tests/training/step_cost.py DATA

Both use vit-a with α and take turns in one process. A step of `train` runs from one progress report to the next, so it
includes decoding the images, clipping, the log and the bar. A bare step is forward, backward and fused AdamW on a batch
that is already in memory.
"""

import statistics
import sys
import tempfile
import time
from unittest.mock import patch

import torch
import torch.nn.functional as F

from translution import create_model
from translution.data.pipeline import open_data
from translution.training.loop import train
from translution.training.progress import Progress
from translution.training.setup import choose_patch

STEPS, WARM = 18, 3


def main(path):
    data = open_data(path, kind="images")
    sizes = data.kind.model_options()
    model = create_model("vit-a", mixer="alpha", patch_size=choose_patch(sizes["image_size"])[0], **sizes)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs, targets = data.splits["train"].examples(torch.randint(len(data.splits["train"]), (64,)).tolist())
    starts, ends, report = [], [], Progress.trained

    def report_and_step(*args, **keywords):
        report(*args, **keywords)
        starts.append(time.perf_counter())
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as out, patch.object(Progress, "trained", report_and_step):
        train(data, out, model="vit-a", steps=STEPS, batch_size=64, eval_examples=64, device="cpu")
    bare = statistics.median(end - start for start, end in zip(starts[WARM:], ends[WARM:], strict=True))
    full = statistics.median(start - end for start, end in zip(starts[WARM:], ends[WARM - 1 : -1], strict=True))
    threads = torch.get_num_threads()
    print(f"train {full * 1e3:.0f} ms, bare {bare * 1e3:.0f} ms, ratio {full / bare:.3f} ({threads} threads)")


if __name__ == "__main__":
    main(sys.argv[1])
