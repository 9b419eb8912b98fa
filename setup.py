"""Builds the native core with CMake. Everything else about the package is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The engine calls into Faiss by symbol, so only releases that the tests have passed on are allowed.
FAISS = "faiss-cpu>=1.15.1,<=1.16.1"
DEPENDENCIES = [
    "babel",
    "huggingface_hub",
    "lxml>=5",
    "numpy>=2",
    "polib",
    "python-dateutil",
    "rich",
    "sacrebleu",
    "sacremoses",
    "sentencepiece",
    "tokenizers>=0.23.1,<0.24",  # 1.0 has another API, and transformers does not take it yet
    "typer",
    "xxhash",
]


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        folder = Path(self.build_temp).resolve()
        settings = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "KNNMT_SANITIZE": os.environ.get("KNNMT_SANITIZE", "0"),
        }
        source = Path(__file__).resolve().parent
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh: the cache would remember tools from an earlier, deleted build environment.
        subprocess.run(
            ["cmake", "--fresh", "-S", source, "-B", folder, "-G", "Ninja", *defines], check=True
        )
        subprocess.run(["cmake", "--build", folder], check=True)


setup(
    ext_modules=[Extension("knnmt._core", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
    install_requires=[FAISS, *DEPENDENCIES],
)
