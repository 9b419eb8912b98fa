"""Search time, recall and memory as a store grows, and the size of a store of short codes."""

import argparse
import ctypes
import json
import mmap
import os
import resource
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bench import ours, synthetic
from bench.report import Report
from bench.systems import isolated, resident_mb
from bench.workspace import Workspace, log, publishing, score
from knnmt import Datastore, Translator
from knnmt.memory import Memory
from knnmt.rule import Rule
from knnmt.store.commit import writing
from knnmt.store.files import size_on_disk

CASES = ["sizes", "cold", "codes"]
QUERIES, RECALL_QUERIES, STEP_ROWS, COLD_STEPS = 4096, 256, 64, 16
PRIVATE_CAP = 1 << 30


def real_queries(workspace: Workspace) -> Any:
    """Decoder states on development text, shuffled as in a batch of many sentences."""
    if not (path := workspace.path("queries.npy")).exists():
        with Translator(workspace.model, source="en", target=workspace.target) as translator:
            traces = translator.trace(zip(*workspace.pairs("dev", 300), strict=True))
            keys = np.concatenate([trace.keys for trace in traces])
        with publishing(path) as draft:
            np.save(draft, np.random.default_rng(0).permutation(keys)[:QUERIES])
    return np.load(path)


def prepared(workspace: Workspace, sizes: list[int]) -> Path:
    folder = workspace.path(f"synthetic-{'-'.join(map(str, sizes))}")
    if not folder.exists():
        with publishing(folder) as draft:
            shutil.rmtree(draft, ignore_errors=True)
            (real,) = Datastore(workspace.our_store).generation().shards
            queries = real_queries(workspace)[:RECALL_QUERIES]
            synthetic.prepare(real, sizes, queries, draft)
            np.savez(draft / "exact-0.npz", **synthetic.exact_neighbors(real.segments[0], queries))
    return folder


def _open(workspace: Workspace, folder: Path, size: int) -> Memory:
    """Size 0 is the real store."""
    if size:
        return Memory([synthetic.open_shard(folder, size)], Rule(1))
    return Datastore(workspace.our_store).memory()


def _step(memory: Memory, queries: Any, step: int) -> float:
    rows, start = queries[step * STEP_ROWS :][:STEP_ROWS], time.perf_counter()
    memory.search(rows, synthetic.NEIGHBORS)
    return 1e6 * (time.perf_counter() - start) / len(rows)


def warm(workspace: Workspace, folder: Path, size: int) -> dict[str, float]:
    """The second of two passes is timed, so all that it reads is in the system's cache."""
    queries, before = real_queries(workspace), resident_mb()
    memory = _open(workspace, folder, size)
    for _ in range(2):
        times = [_step(memory, queries, step) for step in range(-(-len(queries) // STEP_ROWS))]
    private, mapped = np.subtract(resident_mb(), before)
    exact = np.load(folder / f"exact-{size}.npz")
    distances, tokens, _ = memory.search(queries[:RECALL_QUERIES], synthetic.NEIGHBORS)
    return {
        "entries": memory.size,
        "µs a query": median(times),
        # By distance, because real text has many equal keys.
        "recall of the 16 nearest": np.mean(distances <= 1.0001 * exact["distances"][:, -1:]),
        "nearest's distance over the exact": np.median(distances[:, 0] / exact["distances"][:, 0]),
        "nearest has the exact's token": np.mean(tokens[:, 0] == exact["tokens"][:, 0]),
        "private MB": private,
        f"mapped MB after {len(queries):,} queries": mapped,
    }


def evict(folder: Path) -> None:
    """Takes the folder's files out of this process and out of the system's cache."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f" {folder}/" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(start, end - start, mmap.MADV_DONTNEED)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold(workspace: Workspace, folder: Path, size: int, with_index: bool) -> dict[str, float]:
    """The files are evicted before every step, so the cache never holds more than one step's."""
    resource.setrlimit(resource.RLIMIT_DATA, (PRIVATE_CAP, PRIVATE_CAP))
    queries, memory, times, read = real_queries(workspace), _open(workspace, folder, size), [], []
    for step in range(min(COLD_STEPS, -(-len(queries) // STEP_ROWS))):
        if not with_index:
            _step(memory, queries, step)  # brings in the lists
        evict(folder if with_index else folder / "keys")
        before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        times.append(_step(memory, queries, step))
        read.append(512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) / 1e6)
    return {"µs a query": median(times), f"most MB read in a step of {STEP_ROWS} rows": max(read)}


def footprint(path: Path, queries: Any) -> float:
    """Bytes that opening and searching add to the process, with every mapped page read."""
    before = resident_mb()
    generation = Datastore(path).generation()
    for step in range(-(-len(queries) // STEP_ROWS)):
        _step(generation.memory, queries, step)
    for columns in generation.columns:
        for column in columns.values():
            column.max()
    return 1e6 * (sum(resident_mb()) - sum(before))


def codes(report: Report, lines: int) -> None:
    """Re-indexing drops a copy's keys, which leaves the files that a build would, sooner."""
    workspace = report.workspace
    sources, references = workspace.pairs("test", lines)

    def bleu(name: str) -> float:
        with Translator(store=path, device="cpu") as translator:
            scores = score(translator.translate(sources), references)
        report.rows.append({"system": name, "lines": len(sources), **scores})
        return scores["bleu"]

    with tempfile.TemporaryDirectory(dir=workspace.path("")) as scratch:
        Datastore(workspace.our_store).backup(path := Path(scratch, "codes"))
        with Datastore(path, device="cpu") as store:
            store.save_rule(None)  # so that both rules are fitted alike, however old the store is
            with_keys = bleu("int8 keys")
            with writing(path, store.generation().manifest.identity) as (_, manifest):
                manifest.key_dtype = "none"
            store.thin(lambda entries: np.ones(len(entries), bool))  # for a new index
            entries = store.info()["entries"]
        in_memory, _ = isolated("bench.large_stores:footprint", path, real_queries(workspace))
        for place, size in ("on disk", size_on_disk(path)), ("in memory", in_memory):
            name = f"short codes, {entries:,} entries: bytes an entry {place}"
            report.check(name, size / entries, "at most", 100)
        report.check("short codes: BLEU lost", with_keys - bleu("Short codes"), "at most", 1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.large_stores", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"any of: {', '.join(CASES)} (default: all)")
    add("--sizes", type=int, nargs="+", default=[10**6, 10**7, 5 * 10**7], help="entries")
    add("--lines", type=int, default=1000, help="of the test split, for BLEU")
    add("--prepare", action="store_true", help="only make the synthetic stores: 29 GB by default")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    workspace, cases, sizes = Workspace.from_arguments(args), args.cases or CASES, args.sizes
    report = Report(workspace)
    ours.prepare(workspace)
    if args.prepare:
        prepared(workspace, sizes)
        return

    def measure(name: str, function: str, *arguments: Any) -> float:
        log(name)
        given = workspace, prepared(workspace, sizes), *arguments
        alone = {"OMP_NUM_THREADS": "1"}
        figures, peak = isolated(f"bench.large_stores:{function}", *given, env=alone)
        for figure, value in figures.items():
            report.check(f"{name}: {figure}", float(value))
        return peak

    if "sizes" in cases:
        folder = prepared(workspace, sizes)
        measure("real", "warm", 0)
        for size, share in json.loads((folder / "nearest_list_share.json").read_text()).items():
            measure(name := f"{int(size):,} synthetic", "warm", int(size))
            report.check(f"{name}: index MB", size_on_disk(folder / f"index-{size}") / 1e6)
            report.check(f"{name}: entries in their nearest list", share)
    if "cold" in cases:
        for name, with_index in ("keys on disk", False), ("keys and index on disk", True):
            peak = measure(
                name := f"{max(sizes):,} synthetic, {name}", "cold", max(sizes), with_index
            )
            report.check(f"{name}: peak resident MB", peak)
    if "codes" in cases:
        codes(report, args.lines)
    report.finish(args.json)


if __name__ == "__main__":
    main()
