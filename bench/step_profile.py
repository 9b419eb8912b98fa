"""Where translating spends its time, by Linux perf, beside the int8 kernel's best rate."""

import argparse
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter

import numpy as np

from bench.report import Report
from bench.systems import WARM_UP
from bench.workspace import Workspace
from knnmt import Translator, _core
from knnmt.models.spec import Linear

PARTS = {  # the first whose pattern is in a sample's library or function
    "matrix products": r"Tile|multiply|cpu::linear|::quantize |list_terms",
    "attention and its caches": r"attend|store_halves",
    "the index": r"faiss|Finder",
    "re-ranking neighbours": r"distance_|Memory::|Hit",
    "choosing tokens": r"Screen|dot_rows|block_maxima|_above|rank_tokens|Distribution|sum_exp",
    "the rest of the core": r"/_core\.",
    "Python, tokenising and the C library": "",
}


def int8_peak() -> float:
    """Billions of operations a second on one core, for weights that stay in its cache."""
    random = np.random.default_rng(0)
    matrix = _core.PackedMatrix(Linear(random.random((512, 512), np.float32)), "int8", False)
    rows, times = random.random((96, 512), np.float32), []
    for _ in range(500):
        started = time.perf_counter()
        matrix.multiply(rows)
        times.append(time.perf_counter() - started)
    return 2 * rows.size * 512 / min(times) / 1e9


def samples(translator: Translator, lines: list[str]) -> Counter[str]:
    with tempfile.NamedTemporaryFile() as file:
        record = ["perf", "record", "-q", "-e", "cpu-clock:u", "-o", file.name]
        with subprocess.Popen([*record, "-p", str(os.getpid())]) as perf:
            time.sleep(1)
            translator.translate(lines)
            perf.send_signal(signal.SIGINT)
        listed = subprocess.check_output(["perf", "script", "-i", file.name, "-F", "ip,sym,dso"])
    return Counter(line.split(maxsplit=1)[1] for line in listed.decode().splitlines())


def python_ceiling(workspace: Workspace) -> float:
    """Tokens for each second that the calling thread works: no engine can give more."""
    lines = workspace.pairs("dev")[0] + workspace.pairs("test")[0]
    with Translator(store=workspace.our_store, device="cpu") as translator:
        translator.translate(WARM_UP)
        started = time.thread_time()
        pending = translator.submit(lines, translator.options())
        while not all(each.done() for each in reversed(pending)):
            time.sleep(1)
        outputs = [translator.collect(each).text for each in pending]
        seconds = time.thread_time() - started
    return workspace.count_tokens(outputs) / seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.step_profile", description=__doc__)
    parser.add_argument("--lines", type=int, default=256, help="of the dev set")
    parser.add_argument("--functions", type=int, default=0, help="also list this many")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    args = parser.parse_args(argv)
    workspace = Workspace.from_arguments(args)
    report = Report(workspace)
    with Translator(store=workspace.our_store, device="cpu", threads=1) as translator:
        translator.translate(WARM_UP)
        found = samples(translator, workspace.pairs("dev", args.lines)[0])
    shares: Counter[str] = Counter()
    for place, count in found.items():
        shares[next(part for part, pattern in PARTS.items() if re.search(pattern, place))] += count
    for name, count in shares.most_common() + found.most_common(args.functions):
        report.check(f"{name[:150]}, % of the time", 100 * count / found.total())
    report.check("tokens/s that one Python thread can feed", python_ceiling(workspace))
    report.check("int8 peak of a core, GOP/s", int8_peak())
    report.finish(args.json)


if __name__ == "__main__":
    main()
