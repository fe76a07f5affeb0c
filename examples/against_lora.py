"""Fine-tunes a pretrained model with LoRA, with each branch, and with both, at about equal trained parameters.

    pip install ".[transformers]" peft
    python examples/against_lora.py photos cifar10.npz    # train_images, train_labels, test_images and test_labels
    python examples/against_lora.py words wikitext-2/     # train.txt, valid.txt and test.txt
    python examples/against_lora.py letters wikitext-2/

"photos" classifies 56-pixel images with DINOv2-small. With MiniLM, "words" restores capitals and punctuation to bare
words, as after speech recognition, and "letters" finds the words in text without spaces. Every arm trains the same new
head on the same batches, and tries the same learning rates with the first seed.
Validation data chooses the rate, and test data scores the last weights at that rate.
"""

import argparse
import copy
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from translution import convert

Splits = dict[str, tuple[Tensor, Tensor]]  # inputs and labels of train, valid and test

MARKS = {",": 1, ".": 2}
IGNORED = -100
EAGER = {"attn_implementation": "eager"}  # the faster on a CPU, for so few tokens


class Run(NamedTuple):
    model: nn.Module
    curve: list[float]  # validation accuracies, with the first seed
    seconds: float


def photos(options: argparse.Namespace) -> tuple[nn.Module, Splits]:
    name = options.model or "facebook/dinov2-small"
    arrays, order = np.load(options.data), torch.Generator().manual_seed(0)
    classes = np.unique(arrays["train_labels"])

    def sample(split: str, count: int) -> tuple[Tensor, Tensor]:
        labels = torch.from_numpy(classes.searchsorted(arrays[f"{split}_labels"]))
        rows = torch.randperm(len(labels), generator=order)[:count]
        pixels = torch.from_numpy(arrays[f"{split}_images"])[rows].permute(0, 3, 1, 2) / 255
        return (F.interpolate(pixels, 56, mode="bicubic") - 0.45) / 0.225, labels[rows]

    pixels, labels = sample("train", options.scored // 2 + options.examples)
    parts = (tensor.tensor_split([options.scored // 2]) for tensor in (pixels, labels))
    splits = dict(zip(("valid", "train"), zip(*parts, strict=True), strict=True))
    host = hf.AutoModelForImageClassification.from_pretrained(name, num_labels=len(classes), **EAGER)
    return host, splits | {"test": sample("test", options.scored)}


def text(options: argparse.Namespace) -> tuple[nn.Module, Splits]:
    """A word's label says whether it has a capital, and which mark follows it; a letter's, whether it starts a word."""
    name = options.model or "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def windows(split: str, count: int) -> tuple[Tensor, Tensor]:
        found = re.findall(r"(?<!<)\b(\w+) ?([,.]?)", (options.data / f"{split}.txt").read_text(encoding="utf-8-sig"))
        if options.task == "letters":
            units = [(letter, int(not place)) for word, _ in found for place, letter in enumerate(word)]
        else:
            units = [(word, 2 * MARKS.get(mark, 0) + word[0].isupper()) for word, mark in found]
        rows = [units[start : start + 32] for start in np.arange(count) * (len(units) - 32) // count]
        words = [[unit.lower() for unit, _ in row] for row in rows]
        encoded = tokenizer(words, is_split_into_words=True, truncation=True, max_length=32, return_tensors="pt")
        labels = torch.full_like(encoded.input_ids, IGNORED)
        for index, row in enumerate(rows):
            places = encoded.word_ids(index)
            for word in set(places) - {None}:
                labels[index, places.index(word)] = row[word][1]
        return encoded.input_ids, labels

    counts = {"train": options.examples, "valid": options.scored // 2, "test": options.scored}
    host = hf.AutoModelForTokenClassification.from_pretrained(
        name, num_labels=2 if options.task == "letters" else 6, **EAGER
    )
    return host, {split: windows(split, count) for split, count in counts.items()}


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in trained(model))


def add_lora(model: nn.Module, rank: int) -> nn.Module:
    """On every linear layer of the blocks. PEFT freezes all else, so it goes on before `convert`."""
    layers = [name for name, part in model.named_modules() if isinstance(part, nn.Linear) and name != "classifier"]
    return get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=layers))


def arms(host: nn.Module, rank: int) -> dict[str, Callable[[nn.Module], nn.Module]]:
    """LoRA at `rank`, each branch at that size, and each at half of it beside LoRA at half the rank."""
    budget = size(add_lora(copy.deepcopy(host), rank))

    def branch(mixer: str, share: float) -> str:
        best, gap = "", float("inf")
        for own in range(1, 1000):
            spec = f"{mixer}:rank={own}"
            if (now := abs(size(convert(copy.deepcopy(empty), spec, freeze=True)) - share * budget)) >= gap:
                break
            best, gap = spec, now
        return best

    empty, found = copy.deepcopy(host).to("meta"), {f"LoRA {rank}": lambda model: add_lora(model, rank)}
    for mixer in ("depthwise", "alpha"):
        whole, half = branch(mixer, 1), branch(mixer, 0.5)
        found[whole] = lambda model, spec=whole: convert(model, spec, freeze=True)
        found[f"LoRA {rank // 2} + {half}"] = lambda model, spec=half: convert(add_lora(model, rank // 2), spec)
    return found


def train(model: nn.Module, splits: Splits, lr: float, options: argparse.Namespace, seed: int) -> Iterator[None]:
    """Yields after three quarters of the steps, and at the end."""
    (inputs, labels), order = splits["train"], torch.Generator().manual_seed(seed)
    rows = torch.cat([torch.randperm(len(inputs), generator=order) for _ in range(options.epochs)])
    batches, optimizer = rows.split(options.batch_size), torch.optim.AdamW(trained(model), lr, fused=True)
    schedule = hf.get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    for step, batch in enumerate(batches, 1):
        with torch.autocast(options.device, torch.bfloat16, enabled=options.bfloat16):
            logits = model(inputs[batch].to(options.device)).logits
        F.cross_entropy(logits.float().flatten(0, -2), labels[batch].flatten().to(options.device)).backward()
        nn.utils.clip_grad_norm_(trained(model), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step in (3 * len(batches) // 4, len(batches)):
            yield


@torch.no_grad()
def accuracy(model: nn.Module, split: tuple[Tensor, Tensor], options: argparse.Namespace) -> float:
    inputs, labels = split
    with torch.autocast(options.device, torch.bfloat16, enabled=options.bfloat16):
        guesses = torch.cat([model(part.to(options.device)).logits.argmax(-1).cpu() for part in inputs.split(50)])
    return 100 * (guesses == labels)[labels != IGNORED].float().mean().item()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["photos", "words", "letters"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="another host, by name or folder")
    parser.add_argument("--rank", type=int, default=8, help="LoRA's, which sets every arm's size")
    parser.add_argument("--examples", type=int, default=2000, help="photos, or windows of 32 tokens")
    parser.add_argument("--scored", type=int, default=2000, help="test examples; validation has half as many")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--arms", type=int, nargs="+", default=range(5), help="which of the five to run")
    parser.add_argument("--bfloat16", action="store_true", help="use autocast")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    host, splits = (photos if options.task == "photos" else text)(options)
    host.eval()  # no dropout, in any arm
    every = [*arms(host, options.rank).items()]
    print("| arm | trained parameters | validation by learning rate | gain in the last quarter | test | CPU seconds |")
    print("|---" * 6 + "|")
    for name, prepare in (every[index] for index in options.arms):

        def tuned(lr: float, seed: int, prepare: Callable[[nn.Module], nn.Module] = prepare) -> Run:
            torch.manual_seed(seed)
            model = copy.deepcopy(host)
            nn.init.normal_(model.classifier.weight, std=0.002)
            model = prepare(model).to(options.device).eval()
            model.classifier.requires_grad_()
            start, steps = time.process_time(), train(model, splits, lr, options, seed)
            curve = [accuracy(model, splits["valid"], options) for _ in steps if seed == 0]
            return Run(model, curve, time.process_time() - start)

        tried = {lr: tuned(lr, 0) for lr in options.rates}
        best = max((run.curve[-1], lr) for lr, run in tried.items())[1]
        runs = [tried[best], *(tuned(best, seed) for seed in range(1, options.seeds))]
        scores = [accuracy(run.model, splits["test"], options) for run in runs]
        search = ", ".join(f"{lr:g}: {run.curve[-1]:.1f}" for lr, run in tried.items())
        test = f"{statistics.fmean(scores):.2f}" + (f" ± {statistics.stdev(scores):.2f}" if len(scores) > 1 else "")
        gain, last = runs[0].curve[-1] - runs[0].curve[0], runs[-1]
        print(f"| {name} | {size(last.model):,} | {search} | {gain:.1f} | {test} | {last.seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
