"""What `save_pretrained`, `Trainer` and a push write comes back whole, or not at all."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

import translution
import translution.hf
from interop.hub import downloaded

STORED = Path(__file__).with_name("stored_folders")
IDS = torch.arange(2, 20).view(2, 9)


def same(loaded, model):
    assert_close(loaded.eval()(IDS).logits, model.eval()(IDS).logits)


def tuned(hosts, folder, mixer="depthwise:rank=2", *, name="default", order="before"):
    """A LoRA and branches, both random, on a host that lies in `folder`."""
    hosts.build("llama").save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    if order == "before":
        model = translution.convert(peft.get_peft_model(model, config, name), mixer)
    elif order == "after":
        model = peft.get_peft_model(translution.convert(model, mixer), config, name)
    else:
        translution.convert(model, mixer).add_adapter(config, name)
    for parameter in hosts.added(model).values():
        torch.nn.init.normal_(parameter.requires_grad_(), std=0.3)
    return model


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert-classifier", "vit", "dinov2", "clip", "whisper"])
def test_a_trainers_folder_loads_as_the_whole_model(hosts, tmp_path, name, mixer):
    model, x = hosts.trained(name, mixer), hosts.inputs(name)
    Trainer(model, TrainingArguments(tmp_path, use_cpu=True)).save_model()
    for loaded in (translution.load(tmp_path), type(model).from_pretrained(tmp_path)):
        assert type(loaded) is type(model)
        assert_close(hosts.logits(loaded, x), hosts.logits(model, x))


def test_every_loader_gives_the_branches_back(hosts, tmp_path, mixer):
    model = hosts.trained("gpt2", mixer, layers=[1])
    model.save_pretrained(tmp_path / "a", max_shard_size="20kB")
    assert (tmp_path / "a" / "model.safetensors.index.json").exists()
    same(loaded := AutoModelForCausalLM.from_pretrained(tmp_path / "a"), model)
    same(type(model).from_pretrained(tmp_path / "a", config=AutoConfig.from_pretrained(tmp_path / "a")), model)
    assert_close(AutoModel.from_pretrained(tmp_path / "a")(IDS)[0], model.transformer(IDS)[0])
    assert "translution" not in loaded.config.to_json_string() + loaded.generation_config.to_json_string()
    copy.deepcopy(loaded).save_pretrained(tmp_path / "b", variant="again")
    halved = AutoModelForCausalLM.from_pretrained(tmp_path / "b", variant="again", dtype=torch.bfloat16)
    assert_close(hosts.added(halved), hosts.added(model), rtol=0, atol=0)
    same(translution.load_adapter(hosts.build("gpt2"), tmp_path / "a" / "translution.safetensors"), model)


def test_a_part_and_the_whole_around_a_part_keep_the_branches(hosts, tmp_path):
    model = hosts.trained("gpt2")
    model.transformer.save_pretrained(tmp_path / "part")
    same(AutoModelForCausalLM.from_pretrained(tmp_path / "part"), model)
    whole = hosts.build("gpt2")
    translution.convert(whole.transformer, "alpha:rank=2,radius=2")
    whole.load_state_dict(model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    same(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), model)


def test_a_given_state_is_saved_and_cannot_leave_the_branches_out(hosts, tmp_path):
    model, other = hosts.trained("llama"), hosts.trained("llama", seed=1)
    model.save_pretrained(tmp_path / "a", state_dict=other.state_dict())
    same(translution.load(tmp_path / "a"), other)
    model.save_pretrained(tmp_path / "b", state_dict=hosts.build("llama").state_dict())
    same(translution.load(tmp_path / "b"), model)


def test_a_config_saved_over_the_marks_loses_nothing(hosts, tmp_path):
    model = hosts.trained("gpt2")
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    same(translution.load(tmp_path), model)
    same(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_a_bare_model_is_left_bare(hosts, tmp_path):
    model = hosts.trained("gpt2")
    model.save_pretrained(tmp_path)
    (bare := type(model)(model.config)).save_pretrained(tmp_path)
    same(loaded := AutoModelForCausalLM.from_pretrained(tmp_path), bare)
    assert not hosts.added(loaded)


def test_branches_that_cannot_be_placed_raise(hosts, tmp_path):
    model, path = hosts.trained("gpt2"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    (tmp_path / "translution.safetensors").unlink()
    with pytest.raises(ValueError, match="branches that its config does not describe"):
        type(model).from_pretrained(tmp_path, config=model.config)
    with pytest.raises(ValueError, match="branches for a gpt2, which a BertModel lacks"):
        transformers.BertModel.from_pretrained(tmp_path)
    save_file({key: x for key, x in load_file(path).items() if "1.attn.translution.up" not in key}, path)
    with pytest.raises(ValueError, match=r"incomplete: it lacks .*translution\.up"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["translution_branches"]["version"] = "2"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="upgrade translution"):
        translution.load(tmp_path)


@pytest.mark.slow
def test_without_the_import_no_loader_gives_the_bare_host(hosts, tmp_path):
    hosts.trained("gpt2").save_pretrained(tmp_path / "whole")
    tuned(hosts, tmp_path / "host").save_pretrained(tmp_path / "lora")
    towers = {"vision_config": hosts.build("clip").config.to_dict(), "text_config": {"num_hidden_layers": 1}}
    towers["text_config"] |= {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8}
    translution.convert(transformers.CLIPModel(transformers.CLIPConfig(**towers))).save_pretrained(tmp_path / "clip")
    program = """
import peft, pytest, transformers as t, translution
for load in (
    lambda: t.AutoModelForCausalLM.from_pretrained("whole"),
    lambda: t.AutoModel.from_pretrained("whole"),
    lambda: t.GPT2LMHeadModel.from_pretrained("whole"),
    lambda: t.GPT2Model.from_pretrained("whole", config=t.AutoConfig.from_pretrained("whole")),
    lambda: t.CLIPVisionModel.from_pretrained("clip"),
    lambda: t.AutoModelForCausalLM.from_pretrained("lora"),
    lambda: peft.AutoPeftModelForCausalLM.from_pretrained("lora"),
    lambda: peft.PeftModel.from_pretrained(t.AutoModelForCausalLM.from_pretrained("host"), "lora"),
):
    with pytest.raises((ValueError, KeyError), match="import translution.hf"):
        load()
assert any(".translution." in key for key in translution.load("whole").state_dict())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("order", ["before", "after", "through transformers"])
def test_every_loader_gives_a_lora_with_its_branches(hosts, tmp_path, mixer, order):
    model = tuned(hosts, tmp_path / "host", mixer, order=order)
    model.save_pretrained(tmp_path / "lora")
    same(translution.load(tmp_path / "lora"), model)
    same(AutoModelForCausalLM.from_pretrained(tmp_path / "lora"), model)
    same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora"), model)
    loaded = peft.PeftModel.from_pretrained(hosts.build("llama"), tmp_path / "lora")
    assert not any(parameter.requires_grad for parameter in loaded.parameters())
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(translution.load(tmp_path / "merged")(IDS).logits, model.eval()(IDS).logits, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="same shape, but other weights"):
        peft.PeftModel.from_pretrained(hosts.build("llama", seed=1), tmp_path / "lora")


def test_a_lora_on_a_converted_folder_loads(hosts, tmp_path):
    hosts.trained("llama").save_pretrained(tmp_path / "host")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "host"), config)
    model.save_pretrained(tmp_path / "lora", safe_serialization=False)
    same(translution.load(tmp_path / "lora"), model)
    same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "lora"), model)


@pytest.mark.filterwarnings("error::UserWarning")
def test_adapters_keep_their_names_and_the_active_one(hosts, tmp_path):
    model = tuned(hosts, tmp_path / "host", name="task")
    model.save_pretrained(tmp_path / "one")
    same(translution.load(tmp_path / "one"), model)
    same(translution.load(tmp_path / "one" / "task"), model)
    model.add_adapter("default", peft.LoraConfig(r=3, task_type="CAUSAL_LM", init_lora_weights=False))
    model.save_pretrained(tmp_path / "two")
    model.save_pretrained(tmp_path / "two" / "final", selected_adapters=["default"])  # no adapter of the folder above
    same(loaded := translution.load(tmp_path / "two"), model)
    assert set(loaded.peft_config) == {"task", "default"}
    bare = peft.get_peft_model(hosts.build("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="would change the model's other adapters"):
        bare.load_adapter(tmp_path / "one" / "task", "task")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_prompt_and_a_new_head_come_back(hosts, tmp_path, mixer):
    hosts.build("bert-classifier").base_model.save_pretrained(tmp_path / "host")
    for config in (peft.LoraConfig(r=2), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="SEQ_CLS")):
        host = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "host", num_labels=3)
        model = translution.convert(peft.get_peft_model(host, config), mixer)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            torch.nn.init.normal_(parameter, std=0.3)
        model.save_pretrained(tmp_path / "tuned")
        same(translution.load(tmp_path / "tuned"), model)


@pytest.mark.parametrize("lora", [False, True])
def test_every_push_sends_the_branches(hosts, tmp_path, hub, lora):
    model = tuned(hosts, tmp_path / "host") if lora else hosts.trained("llama")
    model.push_to_hub("me/pushed")
    same(translution.load(hub / "me/pushed"), model)
    cache = {"cache_dir": downloaded(hub, "me/pushed")}
    same(AutoModelForCausalLM.from_pretrained("me/pushed", **cache, adapter_kwargs=cache), model)
    if lora:
        same(peft.PeftModel.from_pretrained(hosts.build("llama"), "me/pushed", **cache), model)
    if not lora:  # PEFT's `save_pretrained` cannot push
        model.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="me/saved")
        same(translution.load(hub / "me/saved"), model)
    options = {"max_steps": 1, "save_steps": 1, "learning_rate": 0.1, "hub_model_id": "me/trained", "use_cpu": True}
    data = [{"input_ids": x, "labels": x} for x in IDS]
    trainer = Trainer(model, TrainingArguments(tmp_path / "out", push_to_hub=True, **options), train_dataset=data)
    trainer.train()  # pushes a choice of the checkpoint's files
    same(translution.load(hub / "me/trained"), model)
    trainer.push_to_hub()
    same(translution.load(tmp_path / "out"), model)
    same(AutoModelForCausalLM.from_pretrained(hub / "me/trained"), model)


@pytest.mark.parametrize("name", ["whole", "lora", "named"])
def test_a_folder_of_the_last_release_gives_the_logits_that_it_gave(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    expected = load_file("logits.safetensors")[name]
    assert_close(translution.load(name)(IDS).logits, expected)
    assert_close(AutoModelForCausalLM.from_pretrained(name + "/task" * (name == "named"))(IDS).logits, expected)


def test_weights_of_the_former_default_name_their_branch(hosts):
    with pytest.raises(ValueError, match='convert it with "alpha"'):
        translution.convert(hosts.build("gpt2")).load_state_dict(hosts.trained("gpt2").state_dict(), strict=False)


def test_a_class_from_outside_transformers_loads_itself(hosts, tmp_path):
    model = hosts.trained("gpt2")
    model.__class__ = type("Mine", (type(model),), {"__module__": __name__})
    model.save_pretrained(tmp_path)
    same(type(model).from_pretrained(tmp_path), model)
    with pytest.raises(ValueError, match=r"holds a Mine from outside transformers.*load_adapter"):
        translution.load(tmp_path)
