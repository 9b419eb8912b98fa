"""Times several systems in one run: each at its best setting, in turns, on known lines."""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any

from bench.settings import best_setting, line_factor
from bench.systems import Setting, System, Timing, measure, prepare
from bench.workspace import Workspace, cores, log, score, spread


@dataclass(frozen=True)
class Run:
    system: System
    pace: System  # the baseline whose speed decides on the lines, so that both get the same


class Timer:
    def __init__(self, workspace: Workspace, args: argparse.Namespace) -> None:
        self.workspace, self.args = workspace, args
        self.references = dict(zip(*workspace.pairs(args.split), strict=True))
        self.settings: dict[System, Setting] = {}

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--split", default="test", help="test, dev or a newstest such as newstest2019")
        add("--lines", type=int, help="at beam 5 (default: 128 a core); narrow beams get more")
        add("--slow-lines", type=int, help="for vanilla and transformers (default: 32 a core)")
        add("--latency-lines", type=int, default=31, help="for one sentence at a time")
        add("--repeats", type=int, default=2, help="timings of each fast system; the best counts")
        add("--search", action="store_true", help="search again for the baselines' settings")
        add("--prepare", action="store_true", help="only make the stores and converted models")

    def prepare(self, systems: Iterable[System]) -> None:
        for system in {(system.engine, system.store): system for system in systems}.values():
            prepare(self.workspace, system)

    def lines(self, pace: System) -> list[str]:
        sources = list(self.references)
        if pace.one_at_a_time:
            return spread(self.workspace.by_length(sources), self.args.latency_lines)
        if not pace.slow:
            count = (self.args.lines or 128 * cores()) * line_factor(pace)
            return spread(self.workspace.by_length(sources), count)
        # Whole batches out of the sorted split. A thin sample would put unlike lengths in one
        # batch, and transformers would pay for padding that it does not meet in bulk.
        count = (self.args.slow_lines or 32 * cores()) * line_factor(pace)
        size = min(self.settings[pace].batch, count)
        ordered = self.workspace.by_length(sources)
        batches = [ordered[start : start + size] for start in range(0, len(ordered), size)]
        return [line for batch in spread(batches, count // size) for line in batch]

    def time(self, runs: Iterable[Run]) -> dict[Run, dict[str, Any]]:
        runs = list(runs)
        for system in dict.fromkeys(run.system for run in runs):
            self.settings[system] = best_setting(self.workspace, system, self.args.search)
        # Cases that ask for the same system on the same lines share its timings.
        jobs = {run: (run.system, tuple(self.lines(run.pace))) for run in runs}
        timings: dict[tuple[System, tuple[str, ...]], list[Timing]] = {j: [] for j in jobs.values()}
        for repeat in range(self.args.repeats):  # in turns, so that a slow minute hits all alike
            for (system, lines), taken in timings.items():
                if not (repeat and system.slow):
                    taken.append(measure(self.workspace, system, self.settings[system], [*lines]))
                    log(f"{system}: {len(lines)} lines in {sum(taken[-1].calls):.1f} s")
        return {run: self._summary(*job, timings[job]) for run, job in jobs.items()}

    def _summary(
        self, system: System, lines: tuple[str, ...], timings: list[Timing]
    ) -> dict[str, Any]:
        best = min(timings, key=lambda timing: sum(timing.calls))
        seconds = sum(best.calls)
        return {
            "system": str(system),
            "lines": len(lines),
            "tokens_per_second": self.workspace.count_tokens(best.outputs) / seconds,
            "sentences_per_second": len(lines) / seconds,
            "median_ms": 1000 * median(best.calls) if system.one_at_a_time else None,
            **score(best.outputs, [self.references[line] for line in lines]),
            "peak_mb": max(timing.peak_mb for timing in timings),
            "setting": str(self.settings[system]),
            "seconds": [sum(timing.calls) for timing in timings],
        }
