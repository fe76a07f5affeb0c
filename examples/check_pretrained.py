"""Converts real pretrained models, and measures what changes.

    python examples/check_pretrained.py outputs    # logits, greedy text and added parameters, for each family
    python examples/check_pretrained.py speed      # distilgpt2 before and after, taking turns in one process

It downloads about 1.4 GB from the Hugging Face Hub, and fails if a conversion changes a model's output.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import timm
import torch
import transformers as hf
from torch import nn

from translution import convert

PROMPT = "The history of the city begins in the third century, when a small group of"
HOSTS = {
    "distilbert/distilgpt2": hf.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-135M": hf.AutoModelForCausalLM,
    "google-bert/bert-base-uncased": hf.AutoModelForMaskedLM,
    "google/vit-base-patch16-224": hf.AutoModelForImageClassification,
    "vit_small_patch16_224": None,  # timm's, with random weights
}


def observe(name: str, model: nn.Module) -> tuple[torch.Tensor, list[int], int]:
    """The logits on a fixed input, a language model's greedy continuation, and the number of parameters."""
    torch.manual_seed(0)
    x = torch.randn(1, 3, 224, 224) if "vit" in name else hf.AutoTokenizer.from_pretrained(name)([PROMPT]).input_ids
    x, writes = torch.as_tensor(x), HOSTS[name] is hf.AutoModelForCausalLM
    text = model.generate(x, max_new_tokens=32, do_sample=False)[0].tolist() if writes else []
    out = model(x)
    return getattr(out, "logits", out), text, sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def outputs() -> None:
    print("| host | parameters | added | largest change / largest logit | 32 greedy tokens |\n" + "|---" * 5 + "|")
    for name, loader in HOSTS.items():
        model = loader.from_pretrained(name, dtype=torch.float32) if loader else timm.create_model(name).eval()
        logits, text, size = observe(name, model)
        new_logits, new_text, new_size = observe(name, convert(model))
        error = (new_logits - logits).abs().max() / logits.abs().max()
        if not error <= 1e-4 or new_text != text:
            raise SystemExit(f"{name} changed: relative error {error:.1e}, tokens {text} became {new_text}")
        added = f"{new_size - size:,} ({new_size / size - 1:.1%})"
        print(f"| {name} | {size:,} | {added} | {error:.0e} | {'same' if text else ''} |", flush=True)


def training_step(model: nn.Module, ids: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)

    def step() -> None:
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def medians(calls: list[Callable[[], object]], repeats: int) -> list[float]:
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(1 + repeats):
        for call, times in zip(calls, seconds, strict=True):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in seconds]


def speed(batch_size: int, repeats: int) -> None:
    plain = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    models = [plain, convert(copy.deepcopy(plain)), convert(copy.deepcopy(plain), freeze=True)]
    ids = torch.randint(plain.config.vocab_size, (batch_size, 256))
    steps = medians([training_step(model, ids) for model in models], repeats)
    more = {"max_new_tokens": 32, "min_new_tokens": 32, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    texts = medians([lambda model=model: model.eval().generate(ids, **more) for model in models[:2]], repeats)
    print(f"{batch_size} × 256 tokens, {torch.get_num_threads()} threads, median of {repeats}\n")
    print("| work | unconverted | converted | ratio |\n" + "|---" * 4 + "|")
    for work, (before, after) in {
        "training step, all weights": steps[:2],
        "training step, all weights against the adapter alone": steps[::2],
        "the prompt, then 32 new tokens": texts,
    }.items():
        print(f"| {work} | {before:.2f} s | {after:.2f} s | {after / before:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["outputs", "speed"])
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.what == "outputs":
        outputs()
    else:
        speed(options.batch_size, options.repeats)
