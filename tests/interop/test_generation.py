"""A converted host in the hands of transformers' own machinery."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from translution import convert

transformers = pytest.importorskip("transformers")

CAUSAL = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3", "bert-decoder"]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
LEFT_PADDED = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]])


def generate(model, ids, **options):
    out = model.generate(ids, max_new_tokens=6, output_logits=True, return_dict_in_generate=True, **options)
    return out.sequences, torch.stack(out.logits, 1)


@pytest.mark.parametrize("name", CAUSAL)
def test_greedy_text_is_unchanged(hosts, name):
    model, ids = hosts.build(name), hosts.inputs(name, 5)
    before = generate(model, ids, attention_mask=LEFT_PADDED)
    assert_close(generate(convert(model, "alpha"), ids, attention_mask=LEFT_PADDED), before, **CLOSE)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", CAUSAL)
def test_cached_generation_equals_recomputing(hosts, name, beams, mixer):
    model, ids = hosts.trained(name, mixer), hosts.inputs(name, 5)
    options = {"attention_mask": LEFT_PADDED, "num_beams": beams}
    assert_close(generate(model, ids, **options), generate(model, ids, use_cache=False, **options), **CLOSE)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_a_left_padded_prompt_continues_as_it_would_alone(hosts, name, beams, mixer):
    model, ids = hosts.trained(name, mixer), hosts.inputs(name, 5)
    tokens, logits = generate(model, ids, attention_mask=LEFT_PADDED, num_beams=beams)
    assert_close((tokens[:1, 2:], logits[:beams]), generate(model, ids[:1, 2:], num_beams=beams), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"attention_mask": LEFT_PADDED}, {"prefill_chunk_size": 2}])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_a_static_cache_equals_a_dynamic_one(hosts, name, options, mixer):
    model, ids = hosts.trained(name, mixer, layers=[1]), hosts.inputs(name, 5)
    static = generate(model, ids, cache_implementation="static", disable_compile=True, **options)
    assert_close(static, generate(model, ids, **options), **CLOSE)


@pytest.mark.parametrize("mixer", [*(f"alpha:rank=3,relative={letters}" for letters in ("qkv", "k", "v")), "depthwise"])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_cache_can_be_fed_in_pieces_cropped_copied_and_selected(hosts, name, mixer):
    model, ids = hosts.trained(name, mixer), hosts.inputs(name)
    whole, cache = model(ids).logits, transformers.DynamicCache(config=model.config)
    pieces = [model(piece, cache=cache).logits for piece in ids.split([3, 2, 1, 3], 1)]
    assert_close(torch.cat(pieces, 1), whole, **CLOSE)
    with torch.no_grad():
        cache = copy.deepcopy(model(ids).cache)
    cache.crop(-5)
    cache.batch_select_indices(torch.tensor([1]))
    assert_close(model(ids[1:, 4:], cache=cache).logits, whole[1:, 4:], **CLOSE)


def test_assisted_decoding_equals_greedy(hosts):
    model, ids = hosts.trained("llama"), hosts.inputs("llama", 5)[:1]
    assisted, _ = generate(model, ids, assistant_model=hosts.trained("llama", seed=1))
    assert torch.equal(assisted, generate(model, ids)[0])


def test_a_cache_from_before_conversion_is_refused(hosts):
    model, ids = hosts.build("gpt2"), hosts.inputs("gpt2")
    cache = model(ids).cache
    with pytest.raises(ValueError, match="filled before conversion"):
        convert(model, "alpha")(ids, cache=cache)


def word_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(40)}, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="w0")


def test_pipeline(hosts):
    model, tokenizer = hosts.trained("gpt2"), word_tokenizer()
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    [result] = pipeline("w3 w4 w5", max_new_tokens=6, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"] == generate(model, torch.tensor([[3, 4, 5]]))[0][0].tolist()


@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_trainer_trains_only_the_branches_and_resumes(hosts, tmp_path, name):
    pytest.importorskip("accelerate")
    rows = hosts.inputs(name)
    data = [{"input_ids": x, "labels": x} if name == "gpt2" else {"pixel_values": x, "labels": 1} for x in rows]
    options = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, activation_checkpointing=True, use_cpu=True
    )
    plain, models = hosts.build(name), [convert(hosts.build(name), "alpha", freeze=True) for _ in range(2)]
    for model, checkpoint in zip(models, (None, str(tmp_path / "checkpoint-2")), strict=True):
        transformers.Trainer(model, options, train_dataset=data).train(checkpoint)
    straight, resumed = (model.state_dict() for model in models)
    assert_close(resumed, straight)
    assert all(torch.equal(straight[key], value) for key, value in plain.state_dict().items())
    assert not torch.allclose(models[0].eval()(rows).logits, plain(rows).logits, atol=1e-3)


@pytest.mark.slow
def test_the_example_runs(hosts, tmp_path):
    pytest.importorskip("peft")
    hosts.build("bert").base_model.save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    for split in ("train", "valid", "test"):
        (tmp_path / f"{split}.txt").write_text("W2 w3 , w4 w5 .\n" * 50)
    script = Path(__file__).parents[2] / "examples" / "against_lora.py"
    flags = [
        "words",
        tmp_path,
        "--model",
        tmp_path,
        "--examples",
        "160",
        "--scored",
        "8",
        "--rates",
        "0.03",
        "--seeds",
        "2",
    ]
    out = subprocess.run([sys.executable, script, *flags], check=True, capture_output=True, text=True).stdout
    assert [float(row.split("|")[5].split()[0]) > 80 for row in out.splitlines()[2:]] == [True] * 5


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        ("llama", "sdpa"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("gpt2", "eager"), ("mistral", "sdpa")]),
    ],
)
def test_a_static_cache_compiles_as_many_graphs_as_in_the_host(hosts, name, implementation, mixer):
    def compiled(model):
        torch.compiler.reset()
        graphs = []
        config = transformers.CompileConfig(True, backend=lambda graph, _: graphs.append(0) or graph, mode=None)
        config._compile_all_devices = True
        static = {"cache_implementation": "static", "compile_config": config}
        return generate(model, ids, attention_mask=LEFT_PADDED, **static), len(graphs)

    options, ids = {"attn_implementation": implementation}, hosts.inputs(name, 5)
    model = hosts.trained(name, mixer, **options)
    found, graphs = compiled(model)
    assert 0 < graphs == compiled(hosts.build(name, **options))[1]
    assert_close(found, generate(model, ids, attention_mask=LEFT_PADDED), **CLOSE)
