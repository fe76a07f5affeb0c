"""A converted model under PEFT."""

import pytest
import torch
from torch.testing import assert_close

import translution.hf  # noqa: F401
from translution import convert, load_adapter, save_adapter

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def with_lora(hosts, mixer, *, lora_first=True):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = hosts.build("llama")
    model = convert(peft.get_peft_model(model, config), mixer) if lora_first else convert(model, mixer)
    model = model if lora_first else peft.get_peft_model(model, config)
    for parameter in hosts.added(model).values():
        torch.nn.init.normal_(parameter.requires_grad_(), std=0.3)
    return model


def test_lora_and_the_branches_train_and_save_apart(hosts, tmp_path, mixer):
    model, ids, path = with_lora(hosts, mixer), hosts.inputs("llama"), tmp_path / "adapter.safetensors"
    kinds = {"lora" if "lora_" in key else key.split(".")[-2] for key, p in model.named_parameters() if p.requires_grad}
    assert kinds == {"lora", "translution"}
    model.save_pretrained(tmp_path)
    save_adapter(model, path)
    loaded = load_adapter(peft.PeftModel.from_pretrained(hosts.build("llama"), tmp_path), path)
    assert_close(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("lora_first", [True, False])
def test_disable_adapter_gives_the_hosts_logits(hosts, mixer, lora_first):
    model, ids = with_lora(hosts, mixer, lora_first=lora_first), hosts.inputs("llama")
    tuned = model(ids).logits
    with model.disable_adapter():
        assert_close(model(ids).logits, hosts.build("llama")(ids).logits)
    assert torch.equal(model(ids).logits, tuned)


@pytest.mark.parametrize("lora_first", [True, False])
def test_trainer_resumes_lora_and_the_branches(hosts, tmp_path, mixer, lora_first):
    data = [{"input_ids": x, "labels": x} for x in hosts.inputs("llama")]
    options = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, use_cpu=True, remove_unused_columns=False
    )
    models = [with_lora(hosts, mixer, lora_first=lora_first) for _ in range(2)]
    for model, checkpoint in zip(models, (None, str(tmp_path / "checkpoint-2")), strict=True):
        transformers.Trainer(model, options, train_dataset=data).train(checkpoint)
    assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("lora_first", [True, False])
def test_each_row_of_a_batch_chooses_the_adapter_or_the_bare_host(hosts, mixer, lora_first):
    model, host, ids = (
        with_lora(hosts, mixer, lora_first=lora_first).eval(),
        hosts.build("llama"),
        hosts.inputs("llama"),
    )
    assert torch.equal(model(ids, adapter_names=["__base__"] * 2).logits, host(ids).logits)
    mixed = torch.cat([host(ids[:1]).logits, model(ids[1:]).logits])
    assert_close(model(ids, adapter_names=["__base__", "default"]).logits, mixed)
    options = {"max_new_tokens": 4, "num_beams": 2}
    mixed = torch.cat([model.generate(ids[:1], **options), host.generate(ids[1:], **options)])
    assert torch.equal(model.generate(ids, adapter_names=["default", "__base__"], **options), mixed)
