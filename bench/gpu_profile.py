"""Where a decoding step's time goes on the GPU, and what the host does meanwhile."""

import ctypes
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from knnmt.engine import Engine, Search

_ON_GPU, _ON_HOST = ("kernel", "gpu_memcpy", "gpu_memset"), ("cuda_runtime", "cuda_driver")


def trace(work: Callable[[], object]) -> list[dict[str, Any]]:
    """torch's profiler listens to the driver, so it hears our threads and Faiss too."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        work()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") in (*_ON_GPU, *_ON_HOST)]


def summary(events: list[dict[str, Any]], steps: int) -> list[dict[str, Any]]:
    """Calls and microseconds a step for each kernel, then for each call of the host's."""
    groups = defaultdict(list)
    for event in events:
        name = re.sub(r"^void |\(anonymous namespace\)::", "", event["name"])
        name = "cuBLAS" if re.search("nvjet|gemm|gemv|splitK", name) else name
        groups[event["cat"] in _ON_HOST, re.split("[<(]", name)[0]].append(event["dur"])
    ordered = sorted(groups.items(), key=lambda group: (group[0][0], -sum(group[1])))
    return [
        {
            "system": f"{'host' if on_host else 'GPU'}: {name}",
            "calls": len(times) / steps,
            "microseconds": sum(times) / steps,
        }
        for (on_host, name), times in ordered
    ]


def finishes_without_python(engine: Engine, requests: Sequence[Search], seconds: float) -> bool:
    """Holds the interpreter's lock for `seconds`, so that no thread can run any Python."""
    sleep = ctypes.PyDLL(None).usleep
    jobs = engine.submit(requests)
    began_with_work = not jobs[-1].done()
    sleep(int(seconds * 1e6))
    finished = all(job.done() for job in jobs)
    return began_with_work and finished
