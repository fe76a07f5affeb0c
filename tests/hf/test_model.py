"""An exported model computes and generates as ours does."""

import copy
import pickle

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, pipeline

import translution
from mixers.listed import able
from translution.hf import TranslutionConfig, TranslutionForCausalLM
from translution.inference.generation import generate

IDS = torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])
LEFT_PADDED = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
MODELS = [*(("gpt-a", {"mixer": mixer}) for mixer in able("causal") if ":" not in mixer), ("lm-a", {"ngrams": 32})]
MODELS += [("gpt-a", {"mixer": "alpha:sharing=clip,radius=2"}), ("lm-a", {"mixer": "depthwise:max_distance=3"})]


def random_model(name, **options):
    own = translution.create_model(name, **{"dim": 12, "depth": 2, "heads": 2, "vocab": 20, "context": 8, **options})
    model = AutoModelForCausalLM.from_config(TranslutionConfig().describe(own.config)).eval()
    with torch.no_grad():
        for parameter in own.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter) * parameter.requires_grad)
    model.model.load_state_dict(own.state_dict())
    return model, own.eval()


def test_the_logits_are_ours(exported):
    model, ids = AutoModelForCausalLM.from_pretrained(exported.folder), torch.randint(256, (2, 16))
    expected = exported.own(ids)
    assert torch.equal(model(ids).logits, expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids, return_dict=False)[0], expected)
    assert torch.equal(translution.load(exported.folder)(ids), expected)
    loss = torch.nn.functional.cross_entropy(expected[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert_close(model(ids, labels=ids).loss, loss)
    assert_close(model(ids, logits_to_keep=torch.tensor([1, 4])).logits, expected[:, [1, 4]])
    halved = AutoModelForCausalLM.from_pretrained(exported.folder, dtype=torch.bfloat16, device_map="cpu")
    assert_close(halved(ids).logits.float(), expected, atol=0.2, rtol=0)


def test_a_pipeline_writes_what_our_command_writes(exported):
    writer, prompts = pipeline("text-generation", str(exported.folder)), ["the rain in", "a café"]
    found = writer(prompts, max_new_tokens=20, do_sample=False, batch_size=2)
    expected = [prompt + "".join(generate(exported.run, prompt, max_new_tokens=20)) for prompt in prompts]
    assert [texts[0]["generated_text"] for texts in found] == expected


@pytest.mark.parametrize(("name", "options"), MODELS, ids=str)
def test_generation_goes_through_the_cache_and_past_the_context(name, options):
    (model, own), widths = random_model(name, **options), []
    with model.model.embedding.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1])):
        assert torch.equal(model.generate(IDS, max_new_tokens=6), own.generate(IDS, 6))
    assert widths == [5, 1, 1, 1, *[1 if own.any_length else 8] * 2]

    pads = all("left_padding" in mixer.supports for mixer in own.mixers)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    options |= {"attention_mask": LEFT_PADDED} if pads else {}
    for search in ({"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}):
        torch.manual_seed(1)
        cached = model.generate(IDS, **options, **search)
        torch.manual_seed(1)
        assert_close(cached.logits, model.generate(IDS, **options, **search, use_cache=False).logits, atol=1e-4, rtol=0)
    if pads:
        assert torch.equal(model.generate(IDS, **options).sequences[1, 2:], own.generate(IDS[1:, 2:], 5)[0])
    else:
        with pytest.raises(ValueError, match="pass them singly"):
            model.generate(IDS, **options, attention_mask=LEFT_PADDED)


@pytest.mark.parametrize(("name", "options"), MODELS, ids=str)
def test_a_lora_on_each_linear_changes_the_logits_and_merges(name, options):
    model, own = random_model(name, **options, depth=2 if name == "lm-a" else 1)
    linears = [key for key, part in model.named_modules() if isinstance(part, torch.nn.Linear)]
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=linears, init_lora_weights=False)).eval()
    logits = tuned(IDS).logits
    logits.square().sum().backward()
    idle = [key for key, p in tuned.named_parameters() if p.requires_grad and (p.grad is None or not p.grad.any())]
    assert not idle and not torch.allclose(logits, own(IDS), atol=1e-2)
    text, merged = tuned.generate(IDS, max_new_tokens=3), tuned.merge_and_unload()
    assert_close(merged(IDS).logits, logits, atol=1e-3, rtol=1e-3)
    assert torch.equal(merged.generate(IDS, max_new_tokens=3), text)


def test_a_cache_goes_on_from_an_earlier_call_and_can_be_copied():
    model, own = random_model("lm-a", context=16)
    cache = model(IDS[:, :3], use_cache=True).cache
    assert_close(model(IDS[:, 3:], cache=cache).logits, own(IDS)[:, 3:])
    first = model.generate(IDS, max_new_tokens=2, return_dict_in_generate=True)
    more = model.generate(first.sequences, cache=copy.deepcopy(first.cache), max_new_tokens=3)
    assert torch.equal(more, own.generate(IDS, 5))


def test_packed_documents_are_told_by_their_positions():
    model, own = random_model("lm-a")
    logits = model(IDS, position_ids=torch.tensor([[0, 1, 2, 0, 1]])).logits
    assert_close(logits, torch.cat([own(IDS[:, :3]), own(IDS[:, 3:])], 1))


def test_a_new_model_starts_as_ours_does():
    own = translution.create_model("lm-a", dim=12, depth=2, heads=2, vocab=20, ngrams=32)
    model = TranslutionForCausalLM(TranslutionConfig().describe(own.config)).model
    for key, value in model.state_dict().items():
        assert value.std().item() == pytest.approx(own.state_dict()[key].std().item(), rel=0.5), key


def test_added_tokens_are_saved(exported, tmp_path):
    model, tokenizer = (kind.from_pretrained(exported.folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    tokenizer.add_tokens(["<user>"])
    model.resize_token_embeddings(len(tokenizer))
    assert_close(model(IDS).logits[..., :-1], exported.own(IDS))
    model.save_pretrained(tmp_path)
    ids = tokenizer("<user>the rain", return_tensors="pt").input_ids
    assert_close(translution.load(tmp_path)(ids), model(ids).logits)


def test_what_the_model_cannot_do_is_refused():
    model, _ = random_model("gpt-a")
    for call, error, message in (
        (lambda: model.generate(IDS, attention_mask=LEFT_PADDED.flip(1), max_new_tokens=1), ValueError, "on the left"),
        (lambda: model(inputs_embeds=torch.ones(1, 2, 12)), ValueError, "no inputs_embeds"),
        (lambda: model(IDS, cache=DynamicCache()), TypeError, "its own cache"),
        (lambda: model(IDS.repeat(1, 2)), ValueError, "context is 8"),
        (lambda: model.generate(IDS[:1], prompt_lookup_num_tokens=2, max_new_tokens=2), RuntimeError, "Assisted"),
    ):
        with pytest.raises(error, match=message):
            call()
