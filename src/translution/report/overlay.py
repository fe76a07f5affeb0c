"""What a pyramid finds, drawn over its input."""

from pathlib import Path

import numpy as np
import torch

from translution.data.kind import Subject
from translution.models.families.pyramid import Pyramid
from translution.report.attention import viewable
from translution.report.figures import colour_map, drawing

_LISTED = 20  # classes in the legend


@torch.no_grad()
def draw_overlay(model: Pyramid, subject: Subject, names: tuple[str, ...], title: str, path: Path) -> str:
    """A segmenter's mask; or else how much each place speaks for the answer (Zhou et al., 2016). Returns which."""
    picture, logits = viewable(np.asarray(subject.picture)), model(subject.inputs)[0]
    height, width = picture.shape[:2]
    with drawing(path, 12, min(9, max(3, 5 * height / width + 0.8))) as figure:
        figure.suptitle(title)
        source, axes = figure.subplots(1, 2)
        for own in (source, axes):
            own.imshow(picture, interpolation="nearest")
            own.set(xticks=[], yticks=[])
        if model.config.pool == "none":
            classes = logits.argmax(0).numpy()
            colours = colour_map("tab20")((2 * np.arange(len(names)) + np.arange(len(names)) // 10) % 20)
            axes.imshow(colours[classes], alpha=0.6, interpolation="nearest")
            for place in sorted(np.unique(classes), key=lambda place: -(classes == place).sum())[:_LISTED]:
                axes.plot([], [], "s", color=colours[place], label=names[place])
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title="class")
            return "the mask"
        evidence = model.features(subject.inputs)[0] @ model.head.weight[chosen := int(logits.argmax())]
        evidence = evidence.amax(0) if evidence.ndim == 3 else evidence  # a volume is seen along its depth
        box = -0.5, width - 0.5, height - 0.5, -0.5
        axes.imshow(evidence, cmap="inferno", alpha=0.6, extent=box, interpolation="bilinear")
        axes.set_title(f"the evidence for {names[chosen]!r}")
        return "the evidence for the answer"
