import os
import subprocess
import sys
from pathlib import Path

import pytest

from knnmt import _core

OTHERS = [name for name in _core.instruction_sets() if name != _core.instruction_set()]


def run(name, *arguments):
    environment = os.environ | {"KNNMT_ISA": name}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", OTHERS)
def test_kernels_on_another_instruction_set(name):
    chosen = run(name, "-c", "from knnmt import _core; print(_core.instruction_set())")
    assert chosen.stdout.strip() == name
    kernels = Path(__file__).with_name("test_kernels.py")
    result = run(name, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", kernels)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_widest_set_that_the_cpu_reports_is_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = ["avx512vnni"] * ("avx512_vnni" in flags) + ["avx2"] * ("avx2" in flags)
    assert _core.instruction_sets() == [*expected, "portable"]


def test_an_unknown_set_is_one_line_that_lists_the_known(tiny_t5):
    command = "-m", "knnmt", "translate", "--model", tiny_t5, "--from", "en", "--to", "de"
    result = run("mmx", *command, "--device", "cpu", os.devnull)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "mmx" in line
    assert "portable" in line
