"""Converts real pretrained models, and measures what changes.

    python examples/check_pretrained.py outputs    # outputs, greedy text and added parameters, for each family
    python examples/check_pretrained.py speed      # SmolLM2-135M before and after, taking turns in one process

It downloads about 4 GB from the Hugging Face Hub, and fails if a conversion changes a model's output.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hf
from torch import nn

from translution import convert, load_adapter, save_adapter
from translution.bench.measure import median_ratio, peak_bytes

PROMPT = "The history of the city begins in the third century, when a small group of"
WRITERS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
READERS = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "openai/whisper-tiny",
]
SHAPES = {"pixel_values": (1, 3, 224, 224), "input_features": (1, 80, 3000)}


def observe(name: str, model: nn.Module) -> tuple[torch.Tensor, list[int]]:
    """The output on a fixed input, and a language model's greedy continuation."""
    torch.manual_seed(0)
    if model.main_input_name in SHAPES:
        return getattr(model, "encoder" * ("whisper" in name), model)(torch.randn(SHAPES[model.main_input_name]))[0], []
    ids = hf.AutoTokenizer.from_pretrained(name)([PROMPT], return_tensors="pt").input_ids
    return model(ids)[0], model.generate(ids, max_new_tokens=32, do_sample=False)[0].tolist() if name in WRITERS else []


def size(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def outputs() -> None:
    print("| host | α adds | largest relative change | depthwise adds | largest relative change |\n" + "|---" * 5 + "|")
    for name in WRITERS + READERS:
        host = (hf.AutoModelForCausalLM if name in WRITERS else hf.AutoModel).from_pretrained(name, dtype=torch.float32)
        (before, text), cells = observe(name, host), []
        for mixer in ("alpha", "depthwise"):
            model = convert(copy.deepcopy(host), mixer, freeze=True)
            after, new_text = observe(name, model)
            if not (error := (after - before).abs().max() / before.abs().max()) <= 1e-5 or new_text != text:
                raise SystemExit(f"{name} changed: relative error {error:.1e}, tokens {text} became {new_text}")
            for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                parameter += 0.01 * torch.randn_like(parameter)
            with tempfile.TemporaryDirectory() as folder:
                save_adapter(model, path := Path(folder, "adapter.safetensors"))
                loaded = load_adapter(copy.deepcopy(host), path)
            torch.testing.assert_close(observe(name, loaded), observe(name, model))
            cells += [f"{size(model) / size(host) - 1:.1%}", f"{error:.0e}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def training_step(model: nn.Module, ids: torch.Tensor) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def generation(model: nn.Module, prompt: torch.Tensor) -> Callable[[], object]:
    options = {"max_new_tokens": 64, "min_new_tokens": 64, "attention_mask": torch.ones_like(prompt), "pad_token_id": 0}
    return lambda: model.eval().generate(prompt, **options)


def speed(tokens: int, mixers: list[str]) -> None:
    """Each figure is a ratio to the host's. All the weights are trained."""
    host, cpu = hf.AutoModelForCausalLM.from_pretrained(WRITERS[0], dtype=torch.float32), torch.device("cpu")
    ids = torch.randint(host.config.vocab_size, (1, tokens))
    plain = training_step(host, ids)
    memory = peak_bytes(plain, cpu)
    print("| mixer | time of a training step | its memory | speed of generation |\n" + "|---" * 4 + "|")
    for mixer in mixers:
        model = convert(copy.deepcopy(host), mixer)
        step, writers = training_step(model, ids), (generation(one, ids[:, :64]) for one in (host, model))
        ratios = median_ratio(step, plain, cpu, 0), memory and peak_bytes(step, cpu) / memory
        cells = (f"{ratio:.2f}" if ratio else "" for ratio in (*ratios, median_ratio(*writers, cpu, 0)))
        print(f"| {mixer} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["outputs", "speed"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--mixers", nargs="+", default=["depthwise", "alpha:sharing=clip"])
    options = parser.parse_args()
    if options.what == "outputs":
        outputs()
    else:
        speed(options.tokens, options.mixers)
