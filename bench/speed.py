"""Times knnmt against vanilla kNN-MT, transformers and CTranslate2, text in to text out."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench import processes
from bench.report import Report
from bench.systems import System, isolated
from bench.timing import Run, Timer
from bench.workspace import Workspace

OURS, CT2 = System("knnmt", store=True), System("ctranslate2")


@dataclass(frozen=True)
class Comparison:
    ours: System
    baseline: System
    target: float | None  # times the baseline's speed

    @property
    def runs(self) -> tuple[Run, Run]:
        return Run(self.baseline, self.baseline), Run(self.ours, self.baseline)


def _both(target: float, **change: Any) -> Comparison:
    return Comparison(replace(OURS, **change), replace(CT2, **change), target)


COMPARISONS = {
    "vanilla": Comparison(OURS, System("transformers", store=True), 20),
    "transformers": Comparison(OURS, System("transformers"), None),
    "ctranslate2": _both(2),
    "exact": Comparison(replace(OURS, exact=True), CT2, 1),
    "exact-no-store": Comparison(System("knnmt", exact=True), CT2, 1.4),
    "greedy": _both(1, beam=1),
    "latency": _both(2, one_at_a_time=True),
    "beam2": Comparison(OURS, replace(CT2, beam=2), 1),
    "avx2": _both(1.5, avx2=True),
}
CASES = [*COMPARISONS, "large-store", "startup", "pipe", "build"]
DEFAULT_CASES = ["vanilla", "transformers", "ctranslate2"]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"all, or any of: {', '.join(CASES)} (default: the first three)")
    add("--large-store", type=Path, help="for that case (default: one of all the corpora)")
    add("--pipe-lines", type=int, help="the pipe's long input (default: the whole split)")
    for part in (Workspace, Timer, Report):
        part.add_arguments(parser)
    args = parser.parse_args(argv)
    if args.cases == ["all"]:
        args.cases = CASES
    args.cases = args.cases or DEFAULT_CASES
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no case {', '.join(sorted(unknown))}; choose among {', '.join(CASES)}")
    return args


def compare(report: Report, name: str, case: Comparison, results: dict[Run, Any]) -> None:
    baseline, ours = (results[run] for run in case.runs)
    report.rows += [row for row in (baseline, ours) if row not in report.rows]
    if case.ours.one_at_a_time:
        ratio = baseline["median_ms"] / ours["median_ms"]
    else:
        ratio = ours["tokens_per_second"] / baseline["tokens_per_second"]
    relation = "at least" if case.target else ""
    report.check(f"{name}: speed / {case.baseline}", ratio, relation, case.target or 0)
    if isinstance(case.ours.store, Path):
        store, _ = isolated("bench.ours:describe", case.ours.store)
        report.check(f"{name}: entries", store["entries"])
        report.check(f"{name}: bytes an entry on disk", store["disk_bytes_per_entry"])
        report.check(f"{name}: peak bytes an entry", ours["peak_mb"] * 1e6 / store["entries"])


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    workspace = Workspace.from_arguments(args)
    timer, report = Timer(workspace, args), Report(workspace)
    cases = {name: case for name, case in COMPARISONS.items() if name in args.cases}
    if "large-store" in args.cases:
        large = args.large_store or isolated("bench.ours:large_store", workspace)[0]
        cases["large-store"] = Comparison(replace(OURS, store=large), OURS, 0.75)
    runs = [run for case in cases.values() for run in case.runs]

    if "build" in args.cases:
        timer.prepare([COMPARISONS["vanilla"].baseline])  # its index trains on the cached keys
        if not args.prepare:
            processes.build(workspace, report)
    timer.prepare([OURS, *(run.system for run in runs)])
    if args.prepare:
        return
    results = timer.time(runs)
    for name, case in cases.items():
        compare(report, name, case, results)
    if "startup" in args.cases:
        processes.startup(workspace, report)
    if "pipe" in args.cases:
        processes.pipe(workspace, report, args.split, args.pipe_lines)
    report.finish(args.json)


if __name__ == "__main__":
    main()
