import re

import pytest

from models.tiny import gpt
from translution import create_model, load, memory, save
from translution.models import memory as model_memory


def have(monkeypatch, size):
    monkeypatch.setattr(model_memory, "free_memory", lambda device: size)


def test_a_model_of_terabytes_is_refused_on_any_machine():
    with pytest.raises(MemoryError, match=r"parameters and needs [0-9.]+ TB, but cpu has .* free; mixer 'alpha"):
        create_model("vit-large", mixer="translution", image_size=1024)


@pytest.mark.parametrize("free", [10**8, 2 * 10**7, 4 * 10**6])
def test_the_smaller_choice_is_real_and_fits(monkeypatch, free):
    have(monkeypatch, free)
    with pytest.raises(MemoryError, match=r"488,065,384 parameters and needs 2\.0 GB") as refusal:
        create_model("vit-a", mixer="translution")
    mixer, count = re.search(r"mixer '(.*)'.* have ([0-9,]+) parameters", str(refusal.value)).groups()
    sizes = {key: int(value) for key, value in re.findall(r"(dim|heads|depth) ([0-9]+)", str(refusal.value))}
    smaller = create_model("vit-a", mixer=mixer, device="meta", **sizes)
    assert sum(p.numel() for p in smaller.parameters()) == int(count.replace(",", "")) <= free / 4


def test_training_counts_gradients_and_moments(monkeypatch):
    have(monkeypatch, 4 * 10**9)
    model = create_model("vit-a", mixer="translution", device="meta")
    model_memory.check_memory(model)
    with pytest.raises(MemoryError, match=r"needs 7\.8 GB to train with AdamW"):
        model_memory.check_memory(model, copies=4, purpose="to train with AdamW")


def test_load_is_refused_too(monkeypatch, tmp_path):
    save(gpt(), tmp_path)
    have(monkeypatch, 1000)
    with pytest.raises(MemoryError, match="no smaller mixer or width fits"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("line", "mount", "limit", "stat"),
    [
        ("0::/job/step", "", "memory.max", "anon 300\nfile 600\n"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss 300\ntotal_cache 600\n"),
    ],
)
def test_a_parent_control_groups_limit_counts_and_its_page_cache_does_not(tmp_path, line, mount, limit, stat):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{line}\n")
    job = tmp_path / mount / "job"
    (job / "step").mkdir(parents=True)
    (job / "step" / limit).write_text("max\n")
    (job / limit).write_text("1000\n")
    (job / "memory.stat").write_text(stat)
    assert list(memory._cgroup_room(tmp_path / "cgroup", tmp_path)) == [700]
