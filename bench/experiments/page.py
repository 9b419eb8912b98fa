"""Markdown and plots."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Curve(NamedTuple):
    axis: str
    series: Mapping[str, Mapping[float, float]]  # label -> BLEU by position on the axis


def escape(text: str) -> str:
    """A corpus's text, as text."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def page(blocks: Sequence[str]) -> str:
    """The blocks one after another, with the paragraphs among them wrapped."""
    wrapper = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
    return "\n\n".join(each if each[0] in "#|-!`" else wrapper.fill(each) for each in blocks) + "\n"


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        spec = ".1f" if isinstance(value, float) else "," if isinstance(value, int) else ""
        return format(value, spec)

    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def plot(curves: Sequence[Curve], path: Path) -> str:
    """Draws them side by side, and returns the picture's Markdown with its figures in tables."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(curves), 3.2), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    blocks = [f"![BLEU against {', '.join(curve.axis for curve in curves)}]({path.name})"]
    for panel, (axis, series) in zip(panels, curves, strict=True):
        positions = sorted({position for points in series.values() for position in points})
        for label, points in series.items():
            panel.plot(*zip(*sorted(points.items()), strict=True), marker="o", label=label)
        panel.set(xscale="log", xlabel=axis)
        panel.set_xticks(positions, [f"{position:g}" for position in positions])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small")
        rows = [
            [label, *(points.get(x, "") for x in positions)] for label, points in series.items()
        ]
        blocks.append(table([axis, *(f"{position:g}" for position in positions)], rows))
    panels[0].set_ylabel("BLEU")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "knnmt"}):  # small, and repeatable
        figure.savefig(path, metadata={"Date": None})
    return "\n\n".join(blocks)
