import pytest
import torch

from training import tiny
from translution import evaluate
from translution.ops.fused import products
from translution.runs.folder import read_log, read_run
from translution.training import loop


@pytest.fixture
def hardware(monkeypatch):
    return lambda present: monkeypatch.setattr(products, "has_bfloat16", lambda device: present)


@pytest.mark.parametrize(
    ("features", "allowed", "expected"),
    [
        ({"avx512_bf16"}, True, True),
        ({"amx_bf16"}, True, True),
        ({"avx512_f"}, True, False),
        ({"amx_bf16"}, False, False),
    ],
)
def test_a_processor_needs_the_instructions(features, allowed, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: allowed)
    assert products.has_bfloat16(torch.device("cpu")) is expected


@pytest.mark.parametrize(("present", "chosen"), [(True, "bfloat16"), (False, "float32")])
def test_the_run_stores_the_choice_and_keeps_it_on_another_machine(
    present, chosen, hardware, text, tmp_path, monkeypatch
):
    hardware(present)
    loop.train(text, tmp_path / "whole", **tiny.TEXT)
    assert read_run(tmp_path / "whole")["options"]["precision"] == chosen
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "seed_dropout", tiny.signal_at(3))
        loop.train(text, tmp_path / "moved", **tiny.TEXT)
    hardware(not present)
    loop.train(text, tmp_path / "moved", **tiny.TEXT, resume=True)
    assert read_run(tmp_path / "moved")["options"]["precision"] == chosen
    assert [r["loss"] for r in read_log(tmp_path / "moved")] == pytest.approx(
        [r["loss"] for r in read_log(tmp_path / "whole")], rel=1e-2
    )


def test_validation_is_in_float32(text, tmp_path):
    result = loop.train(text, tmp_path / "run", **tiny.TEXT, precision="bfloat16")
    assert result["loss"] == pytest.approx(evaluate(tmp_path / "run", text, split="val")["loss"], rel=1e-6)


@pytest.mark.parametrize("model", ["gpt-a", "lm-a"])
def test_a_run_in_bfloat16_resumes_bit_for_bit(model, text, tmp_path, monkeypatch):
    options = tiny.TEXT | {"model": model, "mixer": "depthwise", "optimizer": "muon", "precision": "bfloat16"}
    loop.train(text, tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "seed_dropout", tiny.signal_at(3))
        loop.train(text, tmp_path / "stopped", **options)
    loop.train(text, tmp_path / "stopped", **options, resume=True)
    tiny.assert_same_weights(tmp_path / "stopped", tmp_path / "whole")
