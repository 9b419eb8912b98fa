"""The cases that time a whole job instead of a call: start-up, a pipe, and building a store."""

import os
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

from bench.report import Report
from bench.systems import WARM_UP, isolated, resident_mb
from bench.workspace import Workspace, score

PATIENCE = 60  # seconds to wait for the first line before deciding that the command does not stream
STARTS = 4  # the first one warms the caches
BUILD_BATCHES = 16  # of the transformers pass, about 1,000 entries each


def _translate_command(workspace: Workspace) -> list[str]:
    store = str(workspace.our_store)
    return [sys.executable, "-m", "knnmt", "translate", "--store", store, "--device", "cpu"]


def _start(command: list[str]) -> Any:
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8")


def seconds_to_first_line(command: list[str], text: str) -> float:
    start = time.perf_counter()
    with _start(command) as process:
        process.stdin.write(text)
        process.stdin.close()
        process.stdout.readline()
        seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def startup(workspace: Workspace, report: Report) -> None:
    commands = {
        "knnmt translate, start to first line": (_translate_command(workspace), WARM_UP[0] + "\n"),
        "import torch, transformers": (
            [sys.executable, "-c", "import torch, transformers; print(flush=True)"],
            "",
        ),
    }
    turns = [[seconds_to_first_line(*job) for job in commands.values()] for _ in range(STARTS)]
    best = [min(seconds) for seconds in zip(*turns[1:], strict=True)]
    report.rows += [{"system": n, "wall_seconds": s} for n, s in zip(commands, best, strict=True)]
    report.check(
        "startup: time / importing torch and transformers", best[0] / best[1], "at most", 0.5
    )


class Piped(NamedTuple):
    outputs: list[str]
    seconds: float  # after start-up
    peak_mb: float
    private_mb: float  # the most seen as a line arrived
    streamed: bool  # output began before input ended


def through_pipe(command: list[str], lines: list[str]) -> Piped:
    process = _start(command)
    answered = threading.Event()
    streamed = []

    def feed() -> None:
        with process.stdin:
            print(WARM_UP[0], file=process.stdin, flush=True)
            streamed.append(answered.wait(PATIENCE))
            process.stdin.writelines(f"{line}\n" for line in lines)

    feeder = threading.Thread(target=feed)
    feeder.start()
    with process.stdout:
        process.stdout.readline()
        start = time.perf_counter()
        answered.set()
        outputs, private = [], 0.0
        for _ in lines:
            private = max(private, resident_mb(process.pid)[0])
            outputs.append(process.stdout.readline().removesuffix("\n"))
        seconds = time.perf_counter() - start
        feeder.join()
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Piped(outputs, seconds, usage.ru_maxrss * 1024 / 1e6, private, streamed[0])


def pipe(workspace: Workspace, report: Report, split: str, count: int | None) -> None:
    """All lines differ, so the long input gains nothing from repeats."""
    total = len(workspace.pairs(split, count)[0])
    rows: list[dict[str, Any]] = []
    for size in (max(1, total // 10), total):
        sources, references = workspace.pairs(split, size)
        # From a small process, because a child's peak memory starts at its parent's.
        result, _ = isolated("bench.processes:through_pipe", _translate_command(workspace), sources)
        outputs, seconds, peak, private, streamed = result
        rows.append(
            {
                "system": "knnmt translate, from a pipe",
                "lines": size,
                "tokens_per_second": workspace.count_tokens(outputs) / seconds,
                "sentences_per_second": size / seconds,
                **score(outputs, references),
                "peak_mb": peak,
                "private_mb": private,
            }
        )
    short, long = rows
    report.rows += rows
    names = "tokens_per_second", "peak_mb", "private_mb"
    speed, memory, private = (long[name] / short[name] for name in names)
    report.check("pipe: tokens/s on ten times the input / on the input", speed, "at least", 0.95)
    report.check("pipe: peak memory, likewise", memory, "at most", 1.05)
    report.check("pipe: private memory, likewise", private, "at most", 1.05)
    report.check("pipe: output starts before input ends (1 is yes)", streamed, "at least", 1)


def build(workspace: Workspace, report: Report) -> None:
    """The store that this builds replaces the cached one."""
    ours, peak = isolated("bench.ours:build", workspace, workspace.path("knnmt.store"))
    theirs, _ = isolated("bench.vanilla:time_build", workspace, BUILD_BATCHES)
    parts = [theirs[f"{part}_seconds"] for part in ("pass", "training", "adding")]
    report.rows += [
        {
            "system": "knnmt, building",
            "wall_seconds": ours["seconds"],
            "peak_mb": peak,
            "setting": f"{ours['entries']:,} entries",
        },
        {
            "system": "transformers and IVF4096,PQ64, building",
            "wall_seconds": sum(parts),
            "setting": f"{theirs['entries']:,} entries; {theirs['dtype']} pass {parts[0]:.0f} s "
            f"(scaled from {theirs['sampled_entries']:,} entries), training {parts[1]:.0f} s, "
            f"adding {parts[2]:.0f} s (scaled)",
        },
    ]
    report.check("build: their time / ours", sum(parts) / ours["seconds"], "at least", 2.5)
    report.check("build: peak MB", peak, "at most", 2000)
