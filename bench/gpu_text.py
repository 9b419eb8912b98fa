"""Real text on the GPU: building a store, speed from text to text, and agreement with the CPU."""

import argparse
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from bench.report import Report
from bench.workspace import Workspace, log, score
from knnmt import Datastore, Translator

SETTINGS = ("cuda", "bfloat16"), ("cuda", "float32"), ("cpu", "int8")
PARITY_LINES, TIMED_ALONE = 100, 61


def time_translating(workspace: Workspace, translator: Translator) -> dict[str, float]:
    """After a warm-up on dev. BLEU is on test."""
    sources, references = workspace.pairs("test")
    translator.translate(workspace.pairs("dev")[0])
    start = time.perf_counter()
    outputs = translator.translate(sources)
    seconds = time.perf_counter() - start
    alone = [
        timeit.timeit(partial(translator.translate, [line]), number=1)
        for line in workspace.pairs("test", TIMED_ALONE)[0]
    ]
    return {
        "tokens_per_second": workspace.count_tokens(outputs) / seconds,
        "median_ms": 1000 * statistics.median(alone),
        **score(outputs, references),
    }


def measure(workspace: Workspace, report: Report, folder: Path) -> None:
    pairs = list(zip(*workspace.pairs("train"), strict=True))
    start = time.perf_counter()
    store = Datastore.build(
        folder, pairs, model=workspace.model, source="en", target=workspace.target, device="cuda"
    )
    report.check(
        f"seconds to build {store.info()['entries']:,} entries", time.perf_counter() - start
    )
    for device, precision in SETTINGS:
        with Translator(store=store, device=device, precision=precision) as translator:
            row = {"system": f"{device}, {precision}"} | time_translating(workspace, translator)
        log(str(row))
        report.rows.append(row)

    lines = workspace.pairs("dev", PARITY_LINES)[0]
    with (
        Translator(store=store, device="cuda", precision="float32") as gpu,
        Translator(store=store, device="cpu", precision="float32") as cpu,
    ):
        # Each device has an approximate index of its own, so only the first has a target.
        for name, stores, relation in ("no store", [], "at least"), ("the store", [store], ""):
            outputs = (each.translate(lines, exact=True, stores=stores) for each in (gpu, cpu))
            same = sum(own == other for own, other in zip(*outputs, strict=True))
            report.check(f"of {len(lines)} lines, the CPU's in float32, {name}", same, relation, 99)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_text", description=__doc__)
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    arguments = parser.parse_args()
    workspace = Workspace.from_arguments(arguments)
    report = Report(workspace)
    with tempfile.TemporaryDirectory() as folder:
        measure(workspace, report, Path(folder, "store"))
    report.finish(arguments.json)


if __name__ == "__main__":
    main()
