"""Choosing and opening the device that a model runs on."""

from __future__ import annotations

import logging
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from knnmt import _core
from knnmt.errors import DeviceError, InputError

if TYPE_CHECKING:
    from knnmt.memory import Memory

_MOST_THREADS = 1024
_PRECISIONS = {"cpu": ("int8", "float32"), "cuda": ("bfloat16", "float32")}  # the default first
# Decoder rows in a step on the GPU. Their logits and caches take about a tenth of its memory.
_ROWS_PER_GIB, _FEWEST_ROWS, _MOST_ROWS = 16, 64, 1024


class Device(NamedTuple):
    name: str
    precision: str
    threads: int
    window: int  # requests that keep it busy
    native: Any

    def view(self, memory: Memory, nprobe: int | None, emphasis: bool = True) -> Any:
        """The form of a memory that this device searches."""
        if self.name == "cpu":
            return memory.native(nprobe, emphasis)
        from knnmt.store.gpu_index import on_gpu

        return on_gpu(memory, nprobe, self.threads, emphasis)


def cuda_module() -> Any:
    try:
        return import_module("knnmt._cuda")
    except ImportError as error:
        raise DeviceError(
            "This knnmt was built without CUDA. Use the device cpu, or reinstall with KNNMT_CUDA=1."
        ) from error


def available_devices() -> list[str]:
    try:
        cuda_module().inspect_gpu()
    except DeviceError:
        return ["cpu"]
    return ["cpu", "cuda"]


def count_threads(threads: int | None) -> int:
    """None is every core that this process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0))
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"threads: expected 1 to {_MOST_THREADS}, got {threads!r}.")
    return threads


def require_known(name: str, precision: str) -> None:
    if name not in ("auto", *_PRECISIONS):
        raise InputError(f"device: expected auto, cpu or cuda, got {name!r}.")
    if precision not in ("auto", *_PRECISIONS["cpu"], *_PRECISIONS["cuda"]):
        raise InputError(f"precision: expected auto, int8, bfloat16 or float32, got {precision!r}.")


def open_device(name: str, precision: str, threads: int | None) -> Device:
    require_known(name, precision)
    threads = count_threads(threads)
    if name == "auto":
        name = "cuda" if precision != "int8" and _gpu_is_trusted() else "cpu"
    precision = _PRECISIONS[name][0] if precision == "auto" else precision
    if precision not in _PRECISIONS[name]:
        choices = " or ".join(_PRECISIONS[name])
        raise InputError(f"precision: the device {name} runs {choices}, not {precision}.")
    if name == "cpu":
        return Device(name, precision, threads, 256 * threads, _core.cpu_device(precision, threads))
    cuda = cuda_module()
    rows = _gpu_rows(cuda.inspect_gpu()[2])
    load_cublas()
    return Device(name, precision, threads, 4 * rows, cuda.device(precision == "bfloat16", rows))


@cache
def _gpu_is_trusted() -> bool:
    if "cuda" not in available_devices():
        return False
    from knnmt.self_check import check_gpu

    try:
        check_gpu()
    except DeviceError as error:
        logging.getLogger("knnmt").warning("Using the CPU: the GPU failed its check. %s", error)
        return False
    return True


def _gpu_rows(total_bytes: int) -> int:
    usual = min(max(_ROWS_PER_GIB * total_bytes >> 30, _FEWEST_ROWS), _MOST_ROWS)
    rows = os.environ.get("KNNMT_CUDA_ROWS") or str(usual)
    if not rows.isdecimal() or not 1 <= int(rows) <= 65536:
        raise InputError(f"KNNMT_CUDA_ROWS: expected 1 to 65536, got {rows!r}.")
    return int(rows)


@cache
def _cublas_paths() -> list[str]:
    """NVIDIA's wheels come first: Faiss will load theirs, and a second copy could clash with it."""
    wheels = find_spec("nvidia")
    folders = wheels.submodule_search_locations if wheels else None
    found = [path for each in folders or () for path in Path(each).glob("*/lib/libcublasLt.so.*")]
    return [*sorted(map(str, found), reverse=True), "libcublasLt.so.13", "libcublasLt.so.12"]


def load_cublas() -> None:
    cuda_module().load_cublas(_cublas_paths())
