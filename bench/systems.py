"""The systems under test, and how one of them is timed in a process of its own."""

import importlib
import mmap
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.workspace import Workspace

Translate = Callable[[list[str]], list[str]]
# Each module has load(workspace, system, setting) -> Translate and prepare(workspace).
MODULES = {"knnmt": "bench.ours", "ctranslate2": "bench.ct2", "transformers": "bench.vanilla"}
AVX2_ONLY = {
    "KNNMT_ISA": "avx2",
    "FAISS_OPT_LEVEL": "avx2",
    "FAISS_SIMD_LEVEL": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
WARM_UP = ["Click the button to open the dialog.", "Select a cell, and then choose a format."]


@dataclass(frozen=True)
class System:
    """What is asked of an engine. transformers with a store is vanilla kNN-MT."""

    engine: str  # a key of MODULES
    store: bool | Path = False  # True is the corpus's own
    beam: int = 5
    exact: bool = False
    shortcuts: bool = True  # pruning and screening; `exact` also turns off the text handling
    precision: str = "auto"
    avx2: bool = False
    one_at_a_time: bool = False

    @property
    def slow(self) -> bool:
        return self.engine == "transformers"

    def __str__(self) -> str:
        words = [
            "vanilla" if self.slow and self.store else self.engine,
            self.engine == "knnmt" and not self.store and "no store",
            isinstance(self.store, Path) and self.store.name,
            self.exact and "exact",
            not self.shortcuts and "no shortcuts",
            self.precision != "auto" and self.precision,
            f"beam {self.beam}",
            self.avx2 and "AVX2",
            self.one_at_a_time and "one at a time",
        ]
        return ", ".join(word for word in words if word)


@dataclass(frozen=True)
class Setting:
    """What changes an engine's speed alone. knnmt takes only `threads`."""

    threads: int
    workers: int = 1
    batch: int = 0
    env: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        batch = [f"batch {self.batch}"] if self.batch else []
        env = [f"{name}={value}" for name, value in self.env.items()]
        return ", ".join([f"{self.workers} x {self.threads} threads", *batch, *env])


@dataclass(frozen=True)
class Timing:
    outputs: list[str]
    calls: list[float]  # seconds for each call: one in all, or one a line
    peak_mb: float


def isolated(function: str, *args: Any, env: dict[str, str] | None = None) -> tuple[Any, float]:
    """Calls "module:function" in a fresh process; returns its result and peak memory in MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call, function, args, env or {}).result()


def _call(function: str, args: tuple[Any, ...], env: dict[str, str]) -> tuple[Any, float]:
    os.environ.update({"HF_HUB_DISABLE_PROGRESS_BARS": "1", **env})  # before a library reads them
    module, name = function.split(":")
    result = getattr(importlib.import_module(module), name)(*args)
    workers = [child.pid for child in multiprocessing.active_children() if child.pid]
    return result, max(map(peak_mb, [os.getpid(), *workers]))


def peak_mb(pid: int) -> float:
    """A live process's most resident memory, the touched pages of mapped files included."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def resident_mb(pid: int | str = "self") -> tuple[float, float]:
    """Private memory, and pages of mapped files, which the system takes back as it likes."""
    _, resident, mapped, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident - mapped) * mmap.PAGESIZE / 1e6, mapped * mmap.PAGESIZE / 1e6


def prepare(workspace: Workspace, system: System) -> None:
    """Makes whatever the system needs and the cache lacks: a store, a converted model."""
    if system.store is True or system.engine == "ctranslate2":
        isolated(f"{MODULES[system.engine]}:prepare", workspace)


def measure(workspace: Workspace, system: System, setting: Setting, lines: list[str]) -> Timing:
    """Text in to text out, after loading and a warm-up on other text."""
    env = setting.env | (AVX2_ONLY if system.avx2 else {})
    (outputs, calls), peak = isolated(
        "bench.systems:_measure", workspace, system, setting, lines, env=env
    )
    return Timing(outputs, calls, peak)


def _measure(
    workspace: Workspace, system: System, setting: Setting, lines: list[str]
) -> tuple[list[str], list[float]]:
    translate = importlib.import_module(MODULES[system.engine]).load(workspace, system, setting)
    for line in WARM_UP:
        translate([line])
    outputs, calls = [], []
    for part in [[line] for line in lines] if system.one_at_a_time else [lines]:
        start = time.perf_counter()
        outputs += translate(part)
        calls.append(time.perf_counter() - start)
    return outputs, calls
