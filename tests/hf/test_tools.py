"""An exported model under `Trainer`, PEFT, lm-evaluation-harness and the Hub, and its way back to `train`."""

import json

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import translution
from hf.conftest import prose
from interop.hub import downloaded, mock_hub
from translution.runs.data import load_kind

IDS = torch.randint(256, (8, 12), generator=torch.Generator().manual_seed(0))
# Rows with unlike numbers of labels, so that accumulating their means would not give the whole batch's.
DATA = [{"input_ids": x, "labels": x.masked_fill(torch.arange(12) < row, -100)} for row, x in enumerate(IDS)]


def tune(model, out, *, resume=None, batch=4, **options):
    options |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch, "optim": "sgd"}
    arguments = TrainingArguments(out, max_steps=4, save_steps=2, learning_rate=0.3, use_cpu=True, **options)
    Trainer(model, arguments, train_dataset=DATA).train(resume and str(resume))
    return model.eval()


def assert_starts_a_run(init, exported, expected, tmp_path):
    """On other text, whose own BPE would be another."""
    (tmp_path / "new.txt").write_text(prose(1, 2000).upper(), encoding="utf-8")
    translution.train(tmp_path / "new.txt", tmp_path / "next", init=str(init), steps=1, lr=1e-9, quiet=True)
    assert load_kind(tmp_path / "next").tokenizer == load_kind(exported.run).tokenizer
    assert_close(translution.load(tmp_path / "next" / "last")(IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_trainer_accumulates_checkpoints_and_resumes(exported, tmp_path, reentrant):
    plain, saving, resumed = (AutoModelForCausalLM.from_pretrained(exported.folder) for _ in range(3))
    calls, options = [], {"batch": 2, "activation_checkpointing": True}
    options["activation_checkpointing_kwargs"] = {"use_reentrant": reentrant}
    saving.model.blocks[0].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    expected = tune(plain, tmp_path / "plain")(IDS).logits
    assert not torch.allclose(expected, exported.own(IDS), atol=1e-2)
    assert_close(tune(saving, tmp_path / "a", **options).state_dict(), plain.state_dict())
    assert len(calls) == 4 * 2 * 2  # steps, their parts, and each again for the gradients
    tune(resumed, tmp_path / "b", resume=tmp_path / "a" / "checkpoint-2", **options)
    assert_close(resumed.state_dict(), saving.state_dict(), rtol=0, atol=0)


def test_what_trainer_saved_loads_and_starts_a_run(exported, tmp_path):
    expected = tune(AutoModelForCausalLM.from_pretrained(exported.folder), tmp_path / "out")(IDS).logits
    loaded = translution.load(checkpoint := tmp_path / "out" / "checkpoint-4")
    assert type(loaded) is type(exported.own) and torch.equal(loaded(IDS), expected)
    assert_starts_a_run(checkpoint, exported, expected, tmp_path)


def test_a_lora_trains_merges_and_starts_a_run(exported, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(exported.folder)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    expected = tune(model, tmp_path / "out", activation_checkpointing=True)(IDS).logits
    assert model(IDS, labels=IDS).loss < torch.nn.functional.cross_entropy(exported.own(IDS)[:, :-1].mT, IDS[:, 1:])
    moved = {key.split(".")[5] for key, p in model.named_parameters() if "lora_B" in key and p.any()}
    assert moved == {"mixer", "mlp"}
    checkpoint = tmp_path / "out" / "checkpoint-4"
    assert_close(AutoModelForCausalLM.from_pretrained(checkpoint)(IDS).logits, expected)
    assert_close(translution.load(checkpoint)(IDS), expected)
    model.merge_and_unload().save_pretrained(tmp_path / "merged", max_shard_size="10kB")
    assert_close(translution.load(tmp_path / "merged")(IDS), expected)
    assert_starts_a_run(checkpoint, exported, expected, tmp_path)


def test_a_push_sends_all_that_a_run_starts_from(exported, tmp_path, monkeypatch):
    hub, model = mock_hub(monkeypatch, tmp_path / "hub"), AutoModelForCausalLM.from_pretrained(exported.folder)
    model.push_to_hub("me/a")
    model.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="me/b")
    for name in ("me/a", "me/b"):
        pulled = AutoModelForCausalLM.from_pretrained(name, cache_dir=downloaded(hub, name))
        assert torch.equal(pulled(IDS).logits, exported.own(IDS))
        pulled.save_pretrained(tmp_path / name)
        assert load_kind(tmp_path / name / "translution") == load_kind(exported.run)


@pytest.mark.slow
def test_the_harness_gives_the_bits_per_byte_of_evaluate(exported, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    import lm_eval
    from lm_eval.tasks import TaskManager

    # `evaluate` predicts all but a text's first token, and the harness all of it, after a token that it is given.
    tokenizer = AutoTokenizer.from_pretrained(exported.folder)
    first, *ids = tokenizer(prose(2, 200)).input_ids[: 1 + 5 * 16]
    (tmp_path / "test.txt").write_text(tokenizer.decode([first, *ids]), encoding="utf-8")
    (tmp_path / "test.jsonl").write_text(json.dumps({"text": tokenizer.decode(ids)}))
    files = {"data_files": {"test": str(tmp_path / "test.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"task": "prose", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"}
    (tmp_path / "prose.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "bits_per_byte"}]}))
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
    model = f"pretrained={exported.folder},prefix_token_id={first}"
    found = lm_eval.simple_evaluate("hf", model, ["prose"], batch_size=2, device="cpu", task_manager=tasks)
    expected = translution.evaluate(exported.run, tmp_path / "test.txt")["bits_per_byte"]
    assert found["results"]["prose"]["bits_per_byte,none"] == pytest.approx(expected, rel=1e-5)
