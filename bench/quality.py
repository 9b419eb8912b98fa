"""BLEU in and out of the store's domain, parity with transformers, and peak memory."""

import argparse
import operator

from bench.outputs import cached_outputs
from bench.report import Report
from bench.systems import Setting, System, isolated, measure, prepare
from bench.workspace import Workspace, cores, log, score

SYSTEMS = {
    "alone": System("knnmt"),
    "default": System("knnmt", store=True),
    "exact": System("knnmt", store=True, exact=True),
    "no-shortcuts": System("knnmt", store=True, shortcuts=False),
    "float32": System("knnmt", store=True, precision="float32"),
    "vanilla": System("transformers", store=True),
}
CASES = [*SYSTEMS, "parity", "build"]


def check_bleu(report: Report, split: str, bleu: dict[str, float]) -> None:
    margins = {"exact": -0.3, "no-shortcuts": -0.3, "float32": -0.5}
    margins |= {"alone": -1} if split.startswith("newstest") else {"vanilla": 2}
    for name, margin in margins.items():
        if name in bleu and "default" in bleu:
            gain = bleu["default"] - bleu[name]
            report.check(f"{split}: BLEU, default minus {name}", gain, "at least", margin)


def translate_split(
    workspace: Workspace, report: Report, names: list[str], split: str, count: int | None
) -> None:
    sources, references = workspace.pairs(split, count)
    bleu, length = {}, {}
    for name in names:
        system, peak = SYSTEMS[name], None
        if system.slow and split.startswith("newstest"):
            continue  # hours of work, and no check needs it
        if system.slow:
            outputs = cached_outputs(workspace, system, sources)
        else:
            prepare(workspace, system)
            timing = measure(workspace, system, Setting(cores()), sources)
            outputs, peak = timing.outputs, timing.peak_mb
        scores = score(outputs, references)
        row = {"system": str(system), "split": split, "lines": len(sources), "peak_mb": peak}
        report.rows.append(row | scores)
        bleu[name], length[name] = scores["bleu"], scores["length_ratio"]
        log(f"{system} on {split}: BLEU {bleu[name]:.2f}")
        if name == "default" and peak:
            report.check(f"{split}: peak MB, translating", peak, "at most", 1000)
    check_bleu(report, split, bleu)
    if {"default", "no-shortcuts"} <= length.keys():
        share = 100 * length["default"] / length["no-shortcuts"]
        report.check(f"{split}: length, default as % of no-shortcuts", share, "at least", 99)


def parity(workspace: Workspace, report: Report, count: int) -> None:
    sources, _ = workspace.pairs("test", count)
    expected = cached_outputs(workspace, System("transformers", beam=1), sources)
    ours = System("knnmt", beam=1, exact=True, precision="float32")
    outputs = measure(workspace, ours, Setting(cores()), sources).outputs
    for output, theirs in zip(outputs, expected, strict=True):
        if output != theirs:
            log(f"greedy outputs differ:\n  knnmt:        {output}\n  transformers: {theirs}")
    share = 100 * sum(map(operator.eq, outputs, expected, strict=True)) / len(sources)
    name = f"parity: % of {len(sources)} float32 greedy outputs that equal transformers'"
    report.check(name, share, "at least", 99)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"any of: {', '.join(CASES)} (default: all but build)")
    add(
        "--splits", nargs="+", default=["test", "newstest2019"], help="for tuning: dev newstest2014"
    )
    add("--lines", type=int, help="lines spread over each split (default: all)")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    args = parser.parse_args(argv)
    cases = args.cases or CASES[:-1]
    if unknown := set(cases) - set(CASES):
        parser.error(f"no case {', '.join(sorted(unknown))}; choose among {', '.join(CASES)}")
    workspace = Workspace.from_arguments(args)
    report = Report(workspace)

    if "build" in cases:
        _, peak = isolated("bench.ours:build", workspace, workspace.path("knnmt.store"))
        report.check("peak MB, building", peak, "at most", 2000)
    for split in args.splits:
        translate_split(workspace, report, [n for n in SYSTEMS if n in cases], split, args.lines)
    if "parity" in cases:
        parity(workspace, report, min(100, args.lines or 100))
    report.finish(args.json)


if __name__ == "__main__":
    main()
