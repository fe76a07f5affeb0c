"""Mixers that users write and register."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from models.tiny import encoder, gpt, ids, vit
from training import tiny
from translution import TokenMixer, list_mixers, load, register_mixer, save
from translution.layers import registry

PLUGIN = """
import torch
from translution import TokenMixer, register_mixer

@register_mixer("shift")
class Shift(TokenMixer):
    supports = ("causal", "smaller")

    def __init__(self, dim, heads, grid, *, by=1, **host):
        super().__init__(dim, heads, grid, **host)
        self.by, self.out = by, torch.nn.Linear(dim, dim)

    def mix(self, x, mask, grid):
        return self.out(torch.nn.functional.pad(x, (0, 0, self.by, 0))[:, : x.shape[1]])
"""


@pytest.fixture(autouse=True)
def restored_registry():
    before = dict(registry.MIXERS)
    yield
    registry.MIXERS.clear()
    registry.MIXERS.update(before)


def test_a_registered_mixer_generates_and_is_saved_with_its_options(tmp_path):
    exec(PLUGIN, {})
    model, x = gpt("shift:by=2+attention"), ids(3)
    assert "shift" in list_mixers()
    assert torch.equal(model.generate(x, 9), model.generate(x, 9, cache=False))
    save(model, tmp_path)
    assert load(tmp_path).mixers[0].by == 2 and torch.equal(load(tmp_path)(x), model(x))
    del registry.MIXERS["shift"]
    with pytest.raises(ValueError, match="unknown mixer 'shift'"):
        load(tmp_path)


def test_what_it_does_not_declare_is_refused():
    exec(PLUGIN, {})
    with pytest.raises(ValueError, match=r"Shift cannot take a mask: .*'padding'"):
        encoder("shift")(ids(), mask=torch.ones(2, 8, dtype=torch.bool))
    with pytest.raises(ValueError, match="Shift cannot take a class token"):
        vit("shift", pool="class")


def test_the_command_line_loads_a_plugin(tmp_path):
    (tmp_path / "my_mixers.py").write_text(PLUGIN)
    flags = tiny.flags(tiny.TEXT | {"mixer": "shift", "out": tmp_path / "run"})
    command = [sys.executable, "-m", "translution", "train", tiny.write_text(tmp_path / "a.txt"), *flags]
    environment = os.environ | {"TRANSLUTION_PLUGINS": str(tmp_path / "my_mixers.py")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"shift"' in (tmp_path / "run" / "config.json").read_text()


class Undrawn(TokenMixer):
    def __init__(self, dim, heads, grid, *, buffer=False, **host):
        super().__init__(dim, heads, grid, **host)
        (self.register_buffer if buffer else self.register_parameter)("w", nn.Parameter(torch.ones(dim)))


@pytest.mark.parametrize(("mixer", "message"), [("own", "reset_parameters"), ("own:buffer=true", "buffer 'w'")])
def test_weights_that_a_model_could_not_draw_are_refused(mixer, message):
    register_mixer("own")(Undrawn)
    with pytest.raises(ValueError, match=message):
        encoder(mixer)


class ListOption(TokenMixer):
    def __init__(self, dim, heads, grid, *, sizes=(1, 2), **host): ...


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("alpha", Undrawn, "is taken"),
        ("My Mixer", Undrawn, "lower-case"),
        ("own", nn.Linear, "subclass of translution.TokenMixer"),
        ("own", type("Typo", (TokenMixer,), {"supports": ("casual",)}), "'casual'"),
        ("own", ListOption, "the option 'sizes'"),
    ],
)
def test_mistakes_in_registering(name, kind, message):
    with pytest.raises((ValueError, TypeError), match=message):
        register_mixer(name)(kind)
