"""Fine-tunes distilgpt2 on WikiText-2 three ways: a Translution adapter, LoRA of about the same size, and both.

    pip install ".[transformers]" peft
    python examples/finetune_wikitext.py DATA

DATA holds train.txt, valid.txt and test.txt. Every arm sees the same batches and tries the same rates. The rate is
chosen on the validation text, and only that run is scored on the test text. Perplexities are per GPT-2 token.
"""

import argparse
import copy
import math
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from translution import convert


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="folder with train.txt, valid.txt and test.txt")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2, by name or folder")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--valid-windows", type=int, help="score only this many, spread evenly over the text")
    parser.add_argument("--test-windows", type=int, help="likewise")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def read_windows(name: str, options: argparse.Namespace, most: int | None = None) -> Tensor:
    """One split as (windows, context) token ids."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    lines = (options.data / f"{name}.txt").read_text(encoding="utf-8-sig").splitlines(keepends=True)
    ids = torch.tensor([token for line in tokenizer(lines, verbose=False).input_ids for token in line])
    windows = ids.unfold(0, options.context, options.context)
    if most is not None and most < len(windows):
        windows = windows[torch.arange(most) * len(windows) // most]
    return windows.to(options.device)


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in trained(model))


def add_lora(model: nn.Module, rank: int) -> nn.Module:
    """LoRA on every linear layer of the blocks. PEFT freezes all else, so it goes on before `convert`."""
    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", fan_in_fan_out=True)
    return get_peft_model(model, config)


def train(model: nn.Module, batches: Tensor, rate: float) -> None:
    optimizer = torch.optim.AdamW(trained(model), lr=rate, weight_decay=0.0)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    model.train()
    for ids in batches:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        nn.utils.clip_grad_norm_(trained(model), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    if batches.is_cuda:
        torch.cuda.synchronize()


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor, batch_size: int) -> float:
    model.eval()
    losses = [model(input_ids=ids, labels=ids, use_cache=False).loss * len(ids) for ids in windows.split(batch_size)]
    return (torch.stack(losses).sum() / len(windows)).exp().nan_to_num(math.inf, math.inf).item()


def main() -> None:
    options = parse_options()
    valid = read_windows("valid", options, options.valid_windows)
    test = read_windows("test", options, options.test_windows)
    windows = read_windows("train", options)
    torch.manual_seed(options.seed)
    count = options.steps * options.batch_size
    order = torch.cat([torch.randperm(len(windows)) for _ in range(math.ceil(count / len(windows)))])
    batches = windows[order[:count]].view(options.steps, options.batch_size, -1)

    host = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)
    rank = max(1, round(size(convert(copy.deepcopy(host), freeze=True)) / size(add_lora(copy.deepcopy(host), 1))))
    arms = {
        "adapter": lambda model: convert(model, freeze=True),
        f"LoRA, rank {rank}": lambda model: add_lora(model, rank),
        "both": lambda model: convert(add_lora(model, rank)),
    }
    before = [perplexity(host, split, options.batch_size) for split in (valid, test)]
    rows = [f"| untuned | 0 | | {before[0]:.2f} | {before[1]:.2f} | | |"]
    for name, prepare in arms.items():
        best = None
        for rate in options.rates:
            torch.manual_seed(options.seed)
            model = prepare(copy.deepcopy(host))
            wall, cpu = time.perf_counter(), time.process_time()
            train(model, batches, rate)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            score = perplexity(model, valid, options.batch_size)
            print(f"{name}, rate {rate:g}: validation {score:.2f}, {wall:.0f} s, {cpu:.0f} CPU s", flush=True)
            if best is None or score < best[0]:
                best = score, rate, wall, cpu, model
        score, rate, wall, cpu, model = best
        final = perplexity(model, test, options.batch_size)
        print(f"{name}: chose rate {rate:g}, test {final:.2f}", flush=True)
        rows.append(f"| {name} | {size(model):,} | {rate:g} | {score:.2f} | {final:.2f} | {wall:.0f} | {cpu:.0f} |")
    print(f"\n{batches.numel():,} training, {valid.numel():,} validation and {test.numel():,} test tokens\n")
    print("| arm | trained parameters | rate | validation | test | seconds | CPU seconds |")
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
