"""Plots BLEU against tokens/s at several beams, for knnmt, CTranslate2 and vanilla kNN-MT."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.outputs import cached_outputs
from bench.report import Report
from bench.speed import COMPARISONS, CT2, OURS
from bench.systems import measure
from bench.timing import Run, Timer
from bench.workspace import Workspace, score

SYSTEMS = {
    "knnmt": OURS,
    "CTranslate2 int8, no retrieval": CT2,
    "vanilla kNN-MT": COMPARISONS["vanilla"].baseline,
}


def plot(curves: dict[str, dict[int, dict[str, Any]]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (name, rows), marker in zip(curves.items(), "os^", strict=False):
        points = {beam: (row["tokens_per_second"], row["bleu"]) for beam, row in rows.items()}
        axes.plot(*zip(*points.values(), strict=True), marker=marker, label=name)
        for beam, point in points.items():
            axes.annotate(str(beam), point, (0, 6), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="target tokens/s (labels give the beam)", ylabel="BLEU")
    axes.set_title(title)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.curve", description=__doc__)
    parser.add_argument("plot", type=Path, help="the picture to write: .svg or .png")
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 2, 5])
    for part in (Workspace, Timer, Report):
        part.add_arguments(parser)
    args = parser.parse_args(argv)
    workspace = Workspace.from_arguments(args)
    timer, report = Timer(workspace, args), Report(workspace)
    timer.prepare(SYSTEMS.values())

    # Every point's BLEU is on the same lines, though each is timed on as many as suit its speed.
    lines = timer.lines(CT2)
    references = [timer.references[line] for line in lines]
    systems = {(n, beam): replace(s, beam=beam) for n, s in SYSTEMS.items() for beam in args.beams}
    outputs = {s: cached_outputs(workspace, s, lines) for s in systems.values() if s.slow}
    if args.prepare:
        return
    results = timer.time(Run(system, system) for system in systems.values())
    curves: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in SYSTEMS}
    for (name, beam), system in systems.items():
        row = results[Run(system, system)]
        if timer.lines(system) != lines:
            if not system.slow:
                outputs[system] = measure(workspace, system, timer.settings[system], lines).outputs
            row |= score(outputs[system], references)
        curves[name][beam] = row
        report.rows.append(row)
    plot(curves, f"{workspace.model}, {len(lines)} lines of {workspace.corpus}", args.plot)
    report.finish(args.json)


if __name__ == "__main__":
    main()
