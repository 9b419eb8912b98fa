"""Finds each baseline's fastest setting on a small dev sample, and remembers it."""

import re
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from bench.systems import WARM_UP, Setting, System, measure
from bench.workspace import Workspace, cores, log

SEARCH_LINES = 32  # a core, at beam 5; half as many for the slow systems


@cache
def cpu() -> dict[str, str]:
    """The fields of /proc/cpuinfo."""
    return dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def line_factor(system: System) -> int:
    """A narrow beam is faster and likes larger batches, so it is given more lines."""
    return {1: 4, 2: 2}.get(system.beam, 1)


def best_setting(workspace: Workspace, system: System, again: bool = False) -> Setting:
    if system.engine == "knnmt":
        return Setting(threads=cores())  # it has nothing else to set
    if "avx512f" not in cpu().get("flags", ""):
        system = replace(system, avx2=False)  # the same search
    name = re.sub(r"\W+", "-", f"setting {system} on {cores()} x {cpu().get('model name')}")
    if again:
        workspace.path(f"{name}.json").unlink(missing_ok=True)
    return Setting(**workspace.remember(name, lambda: asdict(_search(workspace, system))))


def _search(workspace: Workspace, system: System) -> Setting:
    count = SEARCH_LINES * cores() * line_factor(system) // (2 if system.slow else 1)
    if system.one_at_a_time:
        count = 8
    # Lines of middling length, as alike as those that meet in a batch of a large sorted input.
    dev = workspace.by_length(workspace.pairs("dev")[0])
    lines = dev[max(0, (len(dev) - count) // 2) :][:count]
    speeds: dict[str, float] = {}

    def speed(setting: Setting) -> float:
        if str(setting) not in speeds:
            timing = measure(workspace, system, setting, lines)
            speeds[str(setting)] = workspace.count_tokens(timing.outputs) / sum(timing.calls)
            log(f"{system} with {setting}: {speeds[str(setting)]:.0f} tokens/s")
        return speeds[str(setting)]

    environments = [{}] if system.slow else _ct2_environments(workspace, system.avx2)
    return climb(speed, system, len(lines), cores(), environments)


@cache
def _ct2_environments(workspace: Workspace, avx2: bool) -> list[dict[str, str]]:
    """Those worth a trial: on the wrong vendor's CPU, a GEMM library is many times slower."""
    flags = cpu().get("flags", "")
    if "avx2" not in flags:
        return [{}]
    isas = ["AVX2", "AVX512"] if "avx512f" in flags and not avx2 else ["AVX2"]
    system = System("ctranslate2", avx2=avx2)
    seconds = {
        mkl: measure(workspace, system, Setting(1, 1, 4, {"CT2_USE_MKL": mkl}), WARM_UP).calls[0]
        for mkl in "01"
    }
    close = [mkl for mkl in seconds if seconds[mkl] < 3 * min(seconds.values())]
    return [{"CT2_USE_MKL": mkl, "CT2_FORCE_CPU_ISA": isa} for mkl in close for isa in isas]


def climb(
    speed: Callable[[Setting], float],
    system: System,
    lines: int,
    cores: int,
    environments: list[dict[str, str]],
) -> Setting:
    """One axis at a time: the environment, how the cores are shared out, then the batch size."""
    if system.one_at_a_time:
        threads = sorted({1, cores})
        return max((Setting(t, 1, 1, env) for t in threads for env in environments), key=speed)
    best = Setting(1, cores, max(1, min(8 * line_factor(system), lines // cores)))
    best = max((replace(best, env=env) for env in environments), key=speed)
    # PyTorch's workers are forked, which is safe only where each has one thread.
    workers = {1, cores} if system.slow else {n for n in (1, cores // 2, cores) if n}
    layouts = [replace(best, workers=n, threads=cores // n) for n in sorted(workers)]
    if system.slow:  # few lines: one process is tried at the batch that all the workers held
        layouts[0] = replace(layouts[0], batch=best.batch * cores)
    best = max(layouts, key=speed)
    for factor in (2, 0.5):
        while 1 <= (batch := int(best.batch * factor)) <= lines // best.workers:
            if speed(replace(best, batch=batch)) <= speed(best):
                break
            best = replace(best, batch=batch)
    return best
