"""Encoder-decoders, their beam search, and parallel texts from files to scores."""

import gzip
import itertools
import json

import numpy as np
import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import translution
from mixers.listed import shaken
from training import tiny
from translution import create_model
from translution.data.batches import TrainBatches
from translution.data.options import DataOptions
from translution.data.pipeline import open_data
from translution.layers.cross import Source
from translution.tasks.translation import Translation

LANGUAGES = {"source": "en", "target": "fr"}
MODELS = [("seq2seq-a", None), ("convs2s-a", None), ("seq2seq-a", "attention"), ("seq2seq-a", "conv*2+alpha+lightconv")]
WORDS = {"cat": "chat", "dog": "chien", "red": "rouge", "eats": "mange", "sea": "mer", "summer": "été", "one": "un"}


def model_of(name, mixer=None, **options):
    sizes = {"dim": 16, "depth": 4, "heads": 2, "vocab": 9, "context": 12} | options
    return shaken(create_model(name, mixer=mixer, dtype=torch.float64, **sizes), 0.3)


@pytest.mark.parametrize(("name", "mixer"), MODELS)
@pytest.mark.parametrize("beams", [1, 4])
def test_a_translation_depends_on_neither_the_cache_nor_its_batch(name, mixer, beams):
    model, source, lengths = model_of(name, mixer), torch.randint(8, (5, 7)), [7, 1, 4, 6, 2]
    mask = torch.arange(7) < torch.tensor(lengths)[:, None]
    found = model.translate(source, mask=mask, beams=beams)
    assert found == model.translate(source, mask=mask, beams=beams, cache=False)
    assert found == [
        model.translate(row[None, :length], beams=beams)[0] for row, length in zip(source, lengths, strict=True)
    ]


@pytest.mark.parametrize("penalty", [0, 1, 2])
def test_enough_beams_find_the_best_of_all_translations(penalty):
    model, source = model_of("seq2seq-a", vocab=3, context=4), torch.tensor([[0, 1, 2]])
    every = [[*start, 2] for length in range(3) for start in itertools.product((0, 1), repeat=length)]
    every += [[*start, last] for start in itertools.product((0, 1), repeat=3) for last in range(3)]

    def score(ids):
        return -model(source, torch.tensor([[2, *ids[:-1]]]), targets=torch.tensor([ids])) / len(ids) ** penalty

    assert model.translate(source, beams=64, length_penalty=penalty) == [max(every, key=score)]


@pytest.mark.parametrize(("name", "mixer"), MODELS)
def test_the_loss_is_the_smoothed_cross_entropy_and_no_logit_reads_the_future(name, mixer):
    model, (source, ids, targets) = model_of(name, mixer), torch.randint(9, (3, 2, 6))
    targets[0, 4:], logits = -100, model(source, ids)
    expected = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1, reduction="sum")
    assert_close(loss := model(source, ids, targets=targets, smoothing=0.1), expected)
    assert_close(model(source, ids[:, :3]), logits[:, :3])
    assert all(own.any() for own in torch.autograd.grad(loss, [*model.parameters()]))


def test_cross_attention_weighs_neighbours_and_offsets_as_defined():
    cross, x, states = model_of("seq2seq-a").blocks[-1].cross, *torch.randn(2, 40, 16, dtype=torch.float64)
    both = F.pad(cross.proj(states), (0, 0, 1, 1))
    both = both[1:-1] + 4 * sum(both[2 - row :][:40] * weight for row, weight in enumerate(cross.near_weight))
    q, k, v = (own.view(40, 2, 8).transpose(0, 1) for own in (cross.query(cross.norm(x)), *both.chunk(2, 1)))
    offsets = torch.tensor([[min(32, max(-32, key - query)) for key in range(40)] for query in range(40)])
    scores = F.layer_norm(q, [8]) @ F.layer_norm(k, [8]).mT / 8**0.5 + 4 * cross.offset_scores[:, offsets + 32]
    expected = x + cross.out((scores.softmax(2) @ v).transpose(0, 1).flatten(1))
    assert_close(cross(x[None], Source(states[None], None), None)[0], expected)
    assert_close(cross(x[None, 35:], Source(states[None], None, start=35), None)[0], expected[35:])


def test_convs2s_follows_the_papers_equations():
    model, (source, ids), half = model_of("convs2s-a", depth=2), torch.randint(9, (2, 1, 5)), 0.5**0.5
    encoder, decoder = model.blocks

    def layer(x, mixer, padding):
        return (x + F.glu(F.conv1d(F.pad(x.T, padding), mixer.weight, mixer.bias).T)) * half

    e, g = (model.embedding(own[0]) + model.positions[:5] for own in (source, ids))
    z = model.source_norm(layer(model.into_encoder(e), encoder.mixer, (1, 1)))
    h = layer(model.into_decoder(g), decoder.mixer, (2, 0))
    c = ((decoder.cross.query(h) + g) * half @ z.T).softmax(1) @ ((z + e) * half) * 5 * (1 / 5) ** 0.5
    expected, found = model.head(model.norm((h + decoder.cross.out(c)) * half)), model(source, ids)[0]
    assert_close(found, expected)
    whole, scaled = (torch.autograd.grad(own.sum(), encoder.mixer.weight)[0] for own in (expected, found))
    assert_close(scaled, whole / 2)


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    chosen = (random.choice([*WORDS], random.integers(2, 7), replace=False) for _ in range(count))
    return [(" ".join(words), " ".join(map(WORDS.get, words))) for words in chosen]


def write(root, pairs, split="train", encode=lambda lines: "".join(f"{line}\n" for line in lines).encode(), end=""):
    root.mkdir(exist_ok=True)
    for language, lines in zip(("en", "fr"), zip(*pairs, strict=True), strict=True):
        (root / f"{split}.{language}{end}").write_bytes(encode(lines))
    return root


def held(path, **options):
    splits = open_data(path, DataOptions(**LANGUAGES | options)).splits
    return {name: sorted(zip(*split.texts(slice(None)), strict=True)) for name, split in splits.items()}


PAIRS = [*sentences(30), ("one\u2028cat\x85\x0cdog\rsea", "un, «chat» ; 1.0")]
SAVED_AS = {
    "gzip": {"encode": lambda lines: gzip.compress("\n".join(lines).encode()), "end": ".gz"},
    "CRLF and a mark": {"encode": lambda lines: "\r\n".join(lines).encode("utf-8-sig"), "end": ".txt"},
    "UTF-16": {"encode": lambda lines: "\n".join(lines).encode("utf-16"), "split": "Train.en-fr"},
    "empty lines after one": {"encode": lambda lines: ("\n".join(lines) + "\n" * lines[-1].count(" ")).encode()},
}


@pytest.mark.parametrize("options", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_users_save_them_are_split_at_newlines_alone(tmp_path, options):
    found = held(write(tmp_path / "saved", PAIRS, **options))
    assert found == held(write(tmp_path / "clean", PAIRS)) and sorted(found["train"] + found["val"]) == sorted(PAIRS)


def test_two_columns_of_a_table_read_as_two_files_do(tmp_path):
    expected = held(write(tmp_path / "files", pairs := sentences(30)))
    (tmp_path / "a.tsv").write_text("FR\tid\tEN\n" + "".join(f"{fr}\t{n}\t{en}\n" for n, (en, fr) in enumerate(pairs)))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"en": en, "fr": fr}) + "\n" for en, fr in pairs))
    (tmp_path / "a.csv").write_text("".join(f"{en};{fr}\n" for en, fr in pairs))
    assert (
        held(tmp_path / "a.tsv")
        == held(tmp_path / "a.jsonl")
        == held(tmp_path / "a.csv", source=1, target=2)
        == expected
    )
    with pytest.raises(ValueError, match="no column 'de'; expected one of 'fr'"):
        held(tmp_path / "a.tsv", target="de")


def test_files_of_different_lengths_or_with_no_languages_named_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"--source and --target.*en or fr"):
        open_data(write(tmp_path, sentences(30)))
    (tmp_path / "train.fr").write_text("un\n" * 29)
    with pytest.raises(ValueError, match=r"train\.en has 30 lines, but .*train\.fr has 29"):
        held(tmp_path)


def test_an_empty_line_keeps_its_place_and_a_sources_copies_fall_on_one_side(tmp_path):
    pairs = [(en, f"{fr} {copy}") for copy in range(3) for en, fr in sentences(60)]
    found = held(write(tmp_path, [("", "rien"), *pairs[:9], ("none", ""), *pairs[9:]]))
    assert sorted(found["train"] + found["val"]) == sorted(pairs)
    assert found["val"] and not dict(found["train"]).keys() & dict(found["val"]).keys()


def test_batches_are_grouped_by_length_and_an_epoch_has_each_pair_once(tmp_path):
    write(tmp_path, [("val", "val")], "val")
    split = open_data(write(tmp_path, pairs := sentences(640)), DataOptions(**LANGUAGES)).split("train")
    batches = [TrainBatches(split, batch_size=16, seed=0).get(step) for step in range(40)]
    assert sum(int((targets < 0).sum()) for _, targets in batches) < 0.03 * sum(
        targets.numel() for _, targets in batches
    )
    read = [bytes(row[row >= 0][:-1].tolist()).decode() for inputs, _ in batches for row in inputs.sources]
    assert sorted(read) == sorted(en for en, _ in pairs)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = write(write(tmp_path_factory.mktemp("pairs"), sentences(1500)), sentences(20, 1), "test")
    options = {"dim": 32, "depth": 2, "steps": 200, "tokenizer": "bpe:330", "context": 24, "quiet": True}
    translution.train(root, out := tmp_path_factory.mktemp("run"), **options, **LANGUAGES)
    return out, root


def test_the_scores_are_sacrebleus_of_what_predict_prints(run, cli):
    outputs = cli("predict", run[0], run[1] / "test.en", "--beams", 3).out.splitlines()
    metrics = json.loads(cli("evaluate", *run, "--split", "test", "--beams", 3, "--json").out)
    references = [[fr for _, fr in sentences(20, 1)]]
    assert metrics["bleu"] == pytest.approx(sacrebleu.corpus_bleu(outputs, references).score) and metrics["bleu"] > 70
    assert metrics["chrf"] == pytest.approx(sacrebleu.corpus_chrf(outputs, references).score)
    assert "tok:13a" in metrics["bleu_signature"] and metrics["bleu_signature"] in cli("evaluate", *run).out


def test_every_line_gets_its_answer_and_none_is_cut_silently(run, tmp_path, cli):
    (tmp_path / "new.txt").write_text("red dog\n\n" + "cat " * 40 + "\n")
    answers = translution.predict(run[0], tmp_path / "new.txt")
    assert [answer["output"] for answer in answers[:2]] == ["rouge chien", ""]
    assert ["truncated" in answer for answer in answers] == [False, False, True]
    printed = cli("predict", run[0], tmp_path / "new.txt")
    assert len(printed.out.splitlines()) == 3 and "new.txt:3 was cut" in printed.err
    assert cli("generate", run[0], "--prompt", "red dog").out == "rouge chien\n"
    assert "past the run's context" in cli("generate", run[0], "--prompt", "cat " * 40, status=1).err


def test_a_run_resumes_exactly_and_compare_ranks_by_bleu(tmp_path):
    data, options = (
        write(tmp_path / "data", sentences(60)),
        {"dim": 16, "depth": 2, "steps": 4, "quiet": True} | LANGUAGES,
    )
    translution.train(data, tmp_path / "whole", dropout=0.1, batch_size=8, **options)
    tiny.interrupt(data, tmp_path / "cut", 3, dropout=0.1, batch_size=8, **options)
    translution.train(data, tmp_path / "cut", resume=True, **options)
    tiny.assert_same_weights(tmp_path / "cut", tmp_path / "whole")
    results = translution.compare(
        data, tmp_path / "compared", mixers=["near"], metric="bleu", heads=2, seeds=1, **options
    )
    assert [(entry["error"], entry["runs"][0]["val"]["bleu"] >= 0) for entry in results["entries"]] == [(None, True)]


@pytest.mark.parametrize(
    ("output", "reference", "tokenizer"),
    [
        ("a b c d e f g h i x", "a b c d e f g h i 北", "13a"),
        ("一只黑色的狗在草地跳", "一只黑色的狗在草地跑", "zh"),
        ("黒い犬が草の上を走れ", "黒い犬が草の上を走る", "char"),
        ("แมวนอนกลาย", "แมวนอนกลาง", "char"),
    ],
)
def test_bleu_finds_the_units_of_a_script_with_no_spaces(output, reference, tokenizer):
    scores = Translation("token").compared([output], [reference])
    assert f"|tok:{tokenizer}|" in scores["bleu_signature"]
    assert scores["bleu"] == pytest.approx(100 * (9 / 10 * 8 / 9 * 7 / 8 * 6 / 7) ** 0.25)
