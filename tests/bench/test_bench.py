"""The benchmark's own logic. No test here depends on how long anything takes."""

import json

import pytest
import torch

from cases import assert_agrees, results
from translution import AlphaTranslution, Translution, list_mixers
from translution.bench import decoding, layers, measure, rivals, savings, scaling, step
from translution.bench.cases import SUITES
from translution.cli import main
from translution.ops.pairs import native

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_matmul(monkeypatch):
    monkeypatch.setattr(
        measure, "matmul_step", lambda device, dtype: (lambda: torch.ones(8, 8) @ torch.ones(8, 8), 1e3)
    )


def test_own_case_prints_and_saves(tmp_path, capsys):
    flags = "--mixer alpha:rank=2 --grid 2x3 --class-token --dim 8 --heads 2 --seconds 0"
    assert main(["bench", *flags.split(), "--out", str(tmp_path / "figures.json")]) == 0
    figures = json.loads((tmp_path / "figures.json").read_text())
    (row,) = figures["suites"]["own"]
    assert (figures["format"], figures["version"]) == ("translution-bench", 1)
    assert figures["machine"]["torch"] == torch.__version__
    assert row["backend"] == "native" and row["error"] < 1e-5 and "gather_seconds" in row
    assert "2 × 3 + class, batch 8, dim 8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid 3", "need --mixer"),
        ("--mixers fnet", "need --suite scaling"),
        ("--suite scaling --grid 3", "need --mixer"),
        ("--suite scaling --causal --mixers attention fnet", "FNet cannot be causal"),
        ("--precision float16", "without step"),
        ("--mixer fnet", "at least one table"),
        ("--mixer alpha --batch-size 0", "got 0"),
    ],
)
def test_mistakes(flags, message, capsys):
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_kernel_is_never_timed(monkeypatch, factor):
    def wrong(form, kept, right=native.run):
        return [x * factor if x is not None and form.job == "values_backward" else x for x in right(form, kept)]

    monkeypatch.setattr(native, "run", wrong)
    with pytest.raises(RuntimeError, match="off from the reference"):
        layers.check(Translution(8, 2, 5), torch.randn(3, 5, 8, requires_grad=True), torch.float32)


def test_useful_flops():
    assert layers.useful_flops(Translution(12, 3, (2, 3), class_token=True), 5) == 18 * 5 * 49 * 12 * 12
    assert layers.useful_flops(Translution(12, 3, 6, causal=True, relative="kv"), 5) == 12 * 5 * 21 * 12 * 12


@pytest.mark.parametrize("kind", [Translution, AlphaTranslution])
def test_the_gather_computes_the_same_layer(kind):
    layer, x = kind(8, 2, 9, causal=True), torch.randn(2, 9, 8)
    gathered = {name.removeprefix("layer."): value for name, value in results(rivals.PerPairGather(layer), x).items()}
    assert_agrees(gathered, results(layer, x), 1e-5)


def test_causal_attention_is_causal():
    (module, forward), x = rivals.multihead_attention(8, 2, True, CPU), torch.randn(2, 5, 8, requires_grad=True)
    torch.testing.assert_close(forward(x), module(x, x, x, attn_mask=torch.ones(5, 5).triu(1).bool())[0])


def test_peak_memory_sees_a_freed_tensor():
    peak = measure.peak_bytes(lambda: torch.ones(25_000_000), CPU)
    if peak is None:
        pytest.skip("this system cannot reset a process's peak memory")
    assert 95e6 < peak < 130e6


def test_every_case_builds():
    for case in (case for cases in SUITES.values() for case in cases):
        assert layers.build(case, "auto", torch.device("meta")).geometry.grid == case.grid


def test_decoding_covers_each_mixer(monkeypatch):
    monkeypatch.setattr(decoding, "CONTEXT", 12)
    monkeypatch.setattr(decoding, "CACHED_TOKENS", 8)
    assert [row["mixer"] for row in decoding.run_decoding(backend="auto", device=CPU)] == list(decoding.MIXERS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_scaling_draws_every_mixer_until_it_is_too_large(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(measure, "median_seconds", lambda steps, device, budget: {"layer": 0.01})
    monkeypatch.setattr(measure, "peak_bytes", lambda step, device: step() and 10**6)
    monkeypatch.setattr(scaling, "HEAVIEST", 150_000)
    flags = f"--suite scaling --tokens 32 4 --dim 16 --heads 2 --batch-size 2 --precision {dtype}".split()
    assert main(["bench", *flags, "--plot", str(tmp_path / "a.png"), "--out", str(tmp_path / "a.json")]) == 0
    ran = [(row["mixer"], row["tokens"]) for row in json.loads((tmp_path / "a.json").read_text())["suites"]["scaling"]]
    assert {(mixer, 4) for mixer in list_mixers()} < set(ran)
    assert ("fnet", 32) in ran and ("translution", 32) not in ran
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_steps_count_the_useful_products(monkeypatch, tmp_path):
    shape = {"mixer": "depthwise", "dim": 8, "depth": 2, "heads": 2, "batch_size": 3}
    pyramid = {"model": "pyramid-a", "dim": 64, "depth": 1, "stride": 8, "views": 1, "batch_size": 3}
    cases = [{"model": "gpt-a", "context": 5, **shape}, {"model": "vit-a", **shape}, pyramid]
    monkeypatch.setattr(step, "CASES", cases)
    monkeypatch.setattr(step, "VOCAB", 300)
    monkeypatch.setattr(measure, "onednn_step", lambda: measure.matmul_step(CPU, torch.float32))
    assert main(["bench", "--suite", "step", "--seconds", "0", "--out", str(tmp_path / "figures.json")]) == 0
    text, images, staged = json.loads((tmp_path / "figures.json").read_text())["suites"]["step"]
    weights, pairs = 2 * 13 * 8**2 + 8 * 300, 5 * 6 // 2
    assert text["useful_flops"] == 3 * (6 * 5 * weights + 2 * 12 * 8 * pairs)
    assert staged["useful_flops"] == 3 * (4 * 4**2 * 32 * 15**2 * 3 + 6 * 2**2 * 64 * 9 * (32 + 64) + 6 * 64 * 10)
    assert text["tokens_per_second"] == pytest.approx(15 / text["seconds"])
    assert images["images_per_second"] == pytest.approx(3 / images["seconds"]) and images["precision"] == "float32"


def test_savings_check_each_layer_before_they_time_it(monkeypatch):
    for name, value in {"PACKED_TOKENS": 24, "LOCAL_TOKENS": 40, "MAX_DISTANCE": 20}.items():
        monkeypatch.setattr(savings, name, value)
    options = {"backend": "auto", "device": CPU, "dtype": torch.float32, "seconds": 0}
    assert [row["with"] for row in savings.run_savings(**options)] == ["8 documents"] * 3 + ["max_distance=20"] * 3
    monkeypatch.setitem(layers.TOLERANCE, torch.float32, 0)
    with pytest.raises(RuntimeError, match="off from the reference"):
        next(savings.run_savings(**options))
