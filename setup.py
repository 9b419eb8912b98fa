"""Builds the native core with CMake. Everything else about the package is in pyproject.toml."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The engine calls into Faiss by symbol, so only releases that the tests have passed on are allowed.
# The two packages overwrite each other, so a build depends on just one.
FAISS_CPU, FAISS_GPU = "faiss-cpu>=1.15.1,<=1.16.1,!=1.16.0", "faiss-gpu==1.15.1"
DEPENDENCIES = [
    "babel",
    "huggingface_hub",
    "lxml>=5",
    "numpy>=2",
    "polib",
    "python-dateutil",
    "rich",
    "sacrebleu>=2.6,<3",  # evaluation resamples its per-sentence statistics
    "sacremoses",
    "sentencepiece",
    "tokenizers>=0.23.1,<0.24",  # 1.0 has another API, and transformers does not take it yet
    "typer",
    "xxhash",
]


def find_nvcc() -> str | None:
    named = os.environ.get("CUDACXX", "nvcc")
    return shutil.which(named) or shutil.which("/usr/local/cuda/bin/nvcc")


def wants_cuda() -> bool:
    """As KNNMT_CUDA says, or else where there is a toolkit that the NVIDIA driver can serve."""
    setting, nvcc = os.environ.get("KNNMT_CUDA", ""), find_nvcc()
    if setting not in ("", "0", "1"):
        sys.exit(f"KNNMT_CUDA: expected 0 or 1, got {setting!r}.")
    if setting == "1" and not nvcc:
        sys.exit("KNNMT_CUDA=1 needs nvcc. Put it on the PATH, or name it in CUDACXX.")
    if setting or not nvcc:
        return setting == "1"
    driver = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    except OSError:
        return False
    about = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+)", about)
    return release is not None and 12 <= int(release[1]) <= driver.value // 1000


CUDA = wants_cuda()


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        output = Path(self.get_ext_fullpath("knnmt._core")).resolve().parent
        folder = Path(self.build_temp).resolve()
        settings = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "KNNMT_SANITIZE": os.environ.get("KNNMT_SANITIZE", "0"),
            "KNNMT_CUDA": int(CUDA),
        }
        if CUDA:
            settings["CMAKE_CUDA_COMPILER"] = find_nvcc()
        source = Path(__file__).resolve().parent
        if not CUDA:  # an earlier build's module would not match this core
            for stale in [*output.glob("_cuda.*.so"), *source.glob("knnmt/_cuda.*.so")]:
                stale.unlink()
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh: the cache would remember tools from an earlier, deleted build environment.
        subprocess.run(
            ["cmake", "--fresh", "-S", source, "-B", folder, "-G", "Ninja", *defines], check=True
        )
        subprocess.run(["cmake", "--build", folder], check=True)


setup(
    ext_modules=[Extension(f"knnmt.{name}", sources=[]) for name in ["_core", *["_cuda"] * CUDA]],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[FAISS_GPU if CUDA else FAISS_CPU, *DEPENDENCIES],
)
