"""The layers and inputs that `translution bench` measures."""

from typing import NamedTuple


class Case(NamedTuple):
    mixer: str  # a mixer string
    grid: tuple[int, ...]
    batch: int
    causal: bool = False
    class_token: bool = False
    dim: int = 192
    heads: int = 3

    @property
    def label(self) -> str:
        shape = (
            f"{'causal ' * self.causal}{' × '.join(f'{size:,}' for size in self.grid)}{' + class' * self.class_token}"
        )
        return f"{shape}, batch {self.batch}{f', dim {self.dim}' * (self.dim != 192)}"


def image(mixer: str, rows: int, columns: int, batch: int, dim: int = 192, heads: int = 3) -> Case:
    return Case(mixer, (rows, columns), batch, class_token=True, dim=dim, heads=heads)


def text(mixer: str, length: int, batch: int) -> Case:
    return Case(mixer, (length,), batch, causal=True)


SUITES = {
    "layers": [
        image("translution", 7, 7, 64),
        text("translution", 160, 8),
        image("translution", 7, 7, 8),
        image("translution", 14, 14, 8),
        image("alpha", 7, 7, 64),
        text("alpha", 160, 8),
        image("alpha", 14, 14, 32),
    ],
    "depthwise": [
        *(
            case
            for mixer in ("depthwise", "attention:position=rope,taps={}", "attention:position=rope")
            for case in (
                image(mixer.format(3), 14, 14, 32),
                text(mixer.format(4), 160, 8),
                text(mixer.format(4), 4096, 1),
            )
        ),
        image("depthwise", 7, 7, 8),
        image("depthwise", 7, 7, 64),
        text("depthwise", 50, 8),
        Case("depthwise", (50,), 8),
        Case("depthwise", (4, 4, 4), 8),
        Case("depthwise", (4, 4, 4), 64),
        Case("depthwise", (6, 6, 6), 8),
        Case("depthwise", (32, 32), 8),
    ],
    "shapes": [
        case
        for mixer in ("translution", "alpha")
        for case in (
            image(mixer, 5, 8, 20),
            image(mixer, 8, 8, 23),
            Case(mixer, (4, 4, 3), 37),
            text(mixer, 41, 21),
            image(mixer, 7, 7, 1),
            image(mixer, 7, 7, 32, dim=100, heads=4),
        )
    ],
    "long": [
        text("translution:sharing=clip,radius=16", 2048, 1),
        text("translution:sharing=clip,radius=16", 16_384, 1),
        text("alpha:sharing=clip,radius=16", 8192, 1),
        text("alpha:sharing=clip,radius=16", 6000, 1),
        text("alpha:sharing=clip,radius=1", 6000, 1),
        text("translution:sharing=clip,radius=16,max_distance=64", 2048, 1),
        text("translution:sharing=clip,radius=16,max_distance=64", 20_480, 1),
        text("alpha:max_distance=64", 2048, 1),
        text("alpha:max_distance=64", 20_480, 1),
        Case("alpha", (8, 14, 14), 1),
    ],
    "options": [
        image(mixer, 14, 14, 8)
        for mixer in (
            "translution",
            "translution:relative=kv",
            "translution:relative=v",
            "translution:sharing=log,radius=2",
            "translution:sharing=clip,radius=1",
            "translution:max_distance=3",
            "alpha",
            "alpha:relative=kv",
            "alpha:relative=v",
            "alpha:rank=4",
            "alpha:rank=16",
            "alpha:sharing=wrap",
            "alpha:sharing=clip,radius=2",
            "alpha:max_distance=3",
        )
    ],
}
