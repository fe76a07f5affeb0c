"""What `save_pretrained` and `Trainer` write comes back whole."""

import pytest
import torch
from torch.testing import assert_close

import translution

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert-classifier", "vit", "dinov2", "clip", "whisper"])
def test_a_trainers_folder_loads_as_the_whole_model(hosts, tmp_path, name, mixer):
    pytest.importorskip("accelerate")
    model, x = hosts.trained(name, mixer), hosts.inputs(name)
    transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True)).save_model()
    loaded = translution.load(tmp_path)
    assert type(loaded) is type(model)
    assert_close(hosts.logits(loaded, x), hosts.logits(model, x))


def test_a_folder_of_lora_and_branches_loads_as_the_whole_model(hosts, tmp_path, mixer):
    peft = pytest.importorskip("peft")
    hosts.build("bert-classifier").base_model.save_pretrained(tmp_path / "host")
    host = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "host", num_labels=3)
    model = translution.convert(peft.get_peft_model(host, peft.LoraConfig(r=2, task_type="SEQ_CLS")), mixer).eval()
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(tmp_path / "tuned")
    ids = hosts.inputs("bert")
    assert_close(translution.load(tmp_path / "tuned")(ids).logits, model(ids).logits)


def test_a_class_from_outside_transformers_is_named(hosts, tmp_path):
    model = hosts.trained("gpt2")
    model.__class__ = type("Mine", (type(model),), {})
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"holds a Mine from outside transformers.*load_adapter"):
        translution.load(tmp_path)
