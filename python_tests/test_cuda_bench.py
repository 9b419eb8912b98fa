"""The GPU benchmark runs, at a toy size and with torch on the CPU."""

import math
import subprocess
import sys
import timeit
from pathlib import Path

import emulated_gpu
import pytest

from bench import gpu, gpu_decoding, gpu_workload


def test_the_dense_kernel_is_checked_and_timed():
    rows = list(gpu.dense_kernel(500, 4, "cpu", lambda work: timeit.timeit(work, number=1)))
    assert [row["target"] for row in rows if "met" in row] == ["at least 4", "at least 0.6"] * 2


def toy_decoding():
    shape = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 1, "num_layers": 1}
    gpu_workload.SIZES["toy"] = gpu_workload.SIZES["t5-small"] | {"vocab_size": 50, **shape}
    gpu_decoding.QUERIES, gpu_decoding.BATCHES_IN_BULK = 16, 1
    workload = gpu_workload.Workload("toy", 400, 2, "IVF4,PQ4x4np", batches=(1,), place="cpu")
    with emulated_gpu.installed_if_needed():
        figures = {name: value for name, value, _ in gpu_decoding.compare(workload)}
    assert all(map(math.isfinite, figures.values()))
    assert figures["faiss searches in a step"] == 1 and figures["host searches in a step"] == 0
    assert 0.2 < figures["vanilla's recall"] < 1


def test_both_systems_decode(cuda):
    if not emulated_gpu.is_installed():
        pytest.skip("the benchmark itself runs where there is a GPU")
    # In a process of its own, because faiss.contrib.torch_utils patches every Faiss class.
    paths = [str(Path(__file__).parent), str(Path(__file__).parents[1])]
    script = f"import sys; sys.path += {paths}; import test_cuda_bench as t; t.toy_decoding()"
    subprocess.run([sys.executable, "-c", script], check=True)
