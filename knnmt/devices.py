"""Choosing and opening the device that a model runs on."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any, NamedTuple

from knnmt import _core
from knnmt.errors import DeviceError, InputError

_MOST_THREADS = 1024


class Device(NamedTuple):
    name: str
    precision: str
    threads: int
    window: int  # requests that keep it busy
    native: Any


def cuda_module() -> Any:
    try:
        return import_module("knnmt._cuda")
    except ModuleNotFoundError as error:
        raise DeviceError(
            "This knnmt was built without CUDA. Use the CPU, or reinstall it with KNNMT_CUDA=1."
        ) from error


def available_devices() -> list[str]:
    return ["cpu"]


def count_threads(threads: int | None) -> int:
    """None is every core that this process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0))
    if not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"threads: expected 1 to {_MOST_THREADS}, got {threads!r}.")
    return threads


def open_device(name: str, precision: str, threads: int | None) -> Device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"device: expected auto, cpu or cuda, got {name!r}.")
    if name == "cuda":
        raise DeviceError("This knnmt was built without CUDA. Use the device cpu.")
    if precision not in ("auto", "int8", "float32"):
        raise InputError(f"precision: expected auto, int8 or float32, got {precision!r}.")
    precision = "int8" if precision == "auto" else precision
    threads = count_threads(threads)
    return Device("cpu", precision, threads, 256 * threads, _core.cpu_device(precision, threads))
