"""knnmt on a Ray cluster of one-core nodes, started on this machine's loopback."""

import argparse
import os
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import psutil

from bench.report import Report
from bench.workspace import Workspace, log, score
from knnmt import Datastore, Translator
from knnmt.distributed import ClusterTranslator
from knnmt.distributed.cluster import ray

CASES = ["equal", "workers", "search"]
SHARDS = 2
STEP_ROWS = {"one sentence": 2, "a full batch": 64}
STEPS = 200


class LocalCluster(NamedTuple):
    address: str
    process: psutil.Process

    def running(self, title: str) -> list[psutil.Process]:
        """Its processes whose title starts so. Ray names a worker after what it is doing."""
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [child] if " ".join(child.cmdline()).startswith(title) else []
        return found

    @contextmanager
    def killing(self, title: str, when: Callable[[], bool] = lambda: True) -> Iterator[list[int]]:
        """Kills the first worker that is seen at this task, and lists its process id."""
        killed: list[int] = []
        finished = threading.Event()

        def watch() -> None:
            while not killed and not finished.wait(0.05):
                for worker in self.running(f"ray::{title}")[:1] if when() else ():
                    worker.kill()
                    killed.append(worker.pid)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield killed
        finally:
            finished.set()
            watcher.join()


@contextmanager
def local_cluster(nodes: int) -> Iterator[LocalCluster]:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(16))  # not a file in the user's home
    command = [sys.executable, "-m", "knnmt.distributed", f"--nodes={nodes}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (address := process.stdout.readline().strip()):
                raise RuntimeError("The cluster did not start.")
            yield LocalCluster(address, psutil.Process(process.pid))
        finally:
            ray.shutdown()
            process.terminate()


class Bench:
    def __init__(self, report: Report, args: argparse.Namespace) -> None:
        self.report, self.workspace, self.args = report, report.workspace, args
        self.pairs = list(zip(*self.workspace.pairs("train", args.pairs), strict=True))
        self.stages: dict[str, tuple[float, int]] = {}  # when each began, and the pairs done

    def path(self, name: str) -> Path:
        return self.workspace.path(f"{name}-{len(self.pairs)}.store")

    def build(self, name: str, **settings: Any) -> Datastore:
        def progress(stage: str, done: int, total: int | None) -> None:
            self.stages[stage] = self.stages.get(stage, (time.perf_counter(),))[0], done

        self.stages.clear()
        shutil.rmtree(self.path(name), ignore_errors=True)
        settings |= {"model": self.workspace.model, "source": "en", "target": self.workspace.target}
        settings |= {"device": "cpu", "threads": 1, "progress": progress}
        return Datastore.build(self.path(name), self.pairs, **settings)

    def equal(self) -> None:
        """A worker is killed halfway through the encoding."""
        sources, references = self.workspace.pairs("test", self.args.lines)
        local = self.build("local")

        def is_halfway() -> bool:
            return self.stages.get("Encoding", (0, 0))[1] >= len(self.pairs) // 2

        with local_cluster(2) as cluster:
            with cluster.killing("encode_piece", is_halfway) as killed:
                built = self.build("sharded", ray=cluster.address, shards=SHARDS)
            with ClusterTranslator(ray=cluster.address, store=built.path, device="cpu") as spread:
                outputs = {"Built and translated on the cluster": spread.translate(sources)}
        for name, store in ("The cluster's store, in one process", built), ("Built here", local):
            with Translator(store=store, device="cpu") as translator:
                outputs[name] = translator.translate(sources)
        bleu = []
        for name, texts in outputs.items():
            scores = score(texts, references)
            self.report.rows.append({"system": name, "lines": len(texts), **scores})
            bleu.append(scores["bleu"])
        check, (there, here, _) = self.report.check, outputs.values()
        check("workers killed during the build", len(killed), "at least", 1)
        check("entries", built.info()["entries"])
        check("same pairs (1 is yes)", [*built.pairs()] == [*local.pairs()], "at least", 1)
        check("same entries, byte for byte", _entries(built) == _entries(local), "at least", 1)
        check("BLEU apart from a local build", abs(bleu[0] - bleu[2]), "at most", 0.2)
        differing = sum(one != other for one, other in zip(there, here, strict=True))
        check("lines that differ between the cluster and one process", differing, "at most", 0)

    def workers(self) -> None:
        """The build includes starting its workers. Translating comes after a warm-up."""
        lines = self.workspace.pairs("test", self.args.timed_lines)[0]
        warm_up = [line[:20] for line in self.workspace.pairs("dev", 256)[0]]
        store = self.path("local") if self.path("local").exists() else self.build("local").path
        with Translator(store=store, device="cpu", threads=1) as translator:
            translator.translate(warm_up[:32])
            self._time("Translating, one thread, no cluster", translator, lines)
        encoding, speeds = [], []
        for nodes in (1, 2):
            with local_cluster(nodes) as cluster:
                start = time.perf_counter()
                self.build("timed", ray=cluster.address, shards=SHARDS)
                whole = time.perf_counter() - start
                encoding.append(self.stages["Indexing"][0] - self.stages["Encoding"][0])
                self.report.rows += [
                    {"system": f"Building, workers: {nodes}", "wall_seconds": whole},
                    {"system": "  of which encoding", "wall_seconds": encoding[-1]},
                ]
                with ClusterTranslator(ray=cluster.address, store=store, device="cpu") as spread:
                    spread.translate(warm_up)
                    speeds.append(self._time(f"Translating, workers: {nodes}", spread, lines))
        self.report.check("encoding: two workers over one", encoding[0] / encoding[1])
        self.report.check("translating: two workers over one", speeds[1] / speeds[0])

    def search(self) -> None:
        sources, targets = self.workspace.pairs("dev", 256)
        with local_cluster(2) as cluster:
            if not self.path("sharded").exists():
                self.build("sharded", ray=cluster.address, shards=SHARDS)
            stores = {
                "in this process": Datastore(self.path("sharded")),
                "held by actors": Datastore(self.path("sharded"), ray=cluster.address),
            }
            for place, store in stores.items():
                with Translator(store=store, device="cpu", threads=1) as translator:
                    traces = translator.trace(zip(sources[::4], targets[::4], strict=True))
                    keys = np.concatenate([trace.keys for trace in traces])
                    for name, rows in STEP_ROWS.items():
                        step = _step_ms(store, keys, rows)
                        self.report.check(f"ms a step, {SHARDS} shards {place}, {name}", step)
                    translator.translate(sources[:8])
                    self._time(f"Translating, {SHARDS} shards {place}", translator, sources)

    def _time(self, name: str, translator: Any, lines: list[str]) -> float:
        start = time.perf_counter()
        outputs = translator.translate(lines)
        speed = self.workspace.count_tokens(outputs) / (time.perf_counter() - start)
        self.report.rows.append({"system": name, "lines": len(lines), "tokens_per_second": speed})
        return speed


def _entries(store: Datastore) -> dict[str, bytes]:
    segments = store.generation().columns
    return {name: b"".join(each[name].tobytes() for each in segments) for name in segments[0]}


def _step_ms(store: Datastore, keys: Any, rows: int) -> float:
    memory, random, times = store.memory(), np.random.default_rng(0), []
    for _ in range(STEPS):
        queries, start = random.choice(keys, rows), time.perf_counter()
        memory.search(queries, memory.rule.k)
        times.append(time.perf_counter() - start)
    return 1000 * median(times)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cluster", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)} (default: all)")
    parser.add_argument("--pairs", type=int, default=2000, help="of the training split")
    parser.add_argument("--lines", type=int, default=300, help="of the test split, for BLEU")
    parser.add_argument("--timed-lines", type=int, default=512, help="likewise, for speed")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    bench = Bench(Report(Workspace.from_arguments(args)), args)
    for name in (name for name in CASES if name in (args.cases or CASES)):
        log(name)
        getattr(bench, name)()
    bench.report.finish(args.json)


if __name__ == "__main__":
    main()
