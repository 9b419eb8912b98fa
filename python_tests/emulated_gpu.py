"""Runs the CUDA back end on the host, by building it against cuda_emulator/."""

import ctypes
import fcntl
import importlib.util
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pybind11
import pytest

from knnmt import devices
from knnmt.store import faiss_gpu

SOURCE = Path(__file__).resolve().parent / "cuda_emulator"
BUILD = Path(os.environ.get("KNNMT_EMULATOR_BUILD") or SOURCE.parents[1] / "build" / "emulator")


def build():
    # A sanitizer's preloaded runtime is for Python, not for the compiler.
    tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment = os.environ | tools | {"LD_PRELOAD": ""}
    settings = f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:  # test runs may go side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in ["-S", SOURCE, "-B", BUILD, "-G", "Ninja", *settings], ["--build", BUILD]:
            subprocess.run(["cmake", *arguments], env=environment, check=True)
    return next(BUILD.glob("_cuda*.so"))


def is_installed():
    return getattr(sys.modules.get("knnmt._cuda"), "emulated", False)


def _play_gpu_index(host):
    """Device memory is host memory here, so a CPU index can play the GPU's."""
    import faiss

    if devices.cuda_module().inspect_gpu()[1] < faiss_gpu.SCRATCH_BYTES:
        pytest.fail("Faiss was started on a full card, where it may end the process")
    return faiss.clone_index(host)


@contextmanager
def installed_if_needed():
    """Makes the device "cuda" work in this process. "auto" goes on meaning the CPU."""
    if "cuda" in devices.available_devices():
        yield
        return
    path = build()
    # Under a name of its own, since a real knnmt._cuda may have been loaded, and found no GPU.
    spec = importlib.util.spec_from_file_location("emulated._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.emulated = True
    module.load_cublas([str(path)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "knnmt._cuda", module)
        patch.setattr(devices, "_gpu_is_trusted", lambda: False)
        patch.setattr(faiss_gpu, "_to_gpu", _play_gpu_index)
        yield


@contextmanager
def setting(name, value):
    """Changes one of the emulator's `emulated_*` variables for a while."""
    if not is_installed():
        pytest.skip("needs the emulator, which stands in only where there is no GPU")
    library = ctypes.CDLL(sys.modules["knnmt._cuda"].__file__)
    variable = ctypes.c_int64.in_dll(library, f"emulated_{name}")
    before, variable.value = variable.value, value
    try:
        yield variable
    finally:
        variable.value = before
