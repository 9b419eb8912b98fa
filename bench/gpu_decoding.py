"""Decoding on the GPU against vanilla kNN-MT and CTranslate2, ids to ids.

Every sentence takes the same number of steps with a full beam, and retrieves at each of them.
"""

import gc
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from bench import gpu_profile
from bench.gpu_workload import (
    BEAM,
    BLOCK,
    TEMPERATURE,
    WEIGHT,
    K,
    Speed,
    Workload,
    recall,
    seconds,
    sweep,
)
from bench.report import table
from bench.systems import isolated
from bench.workspace import log
from knnmt import reference
from knnmt.devices import count_threads, cuda_module
from knnmt.engine import Engine, Search
from knnmt.memory import Memory, Segment, Shard
from knnmt.models import load_model
from knnmt.models.model import Model
from knnmt.options import Options
from knnmt.rule import Rule
from knnmt.store.gpu_index import on_gpu
from knnmt.store.index import train_own

TARGETS = {"vanilla": 10, "CTranslate2": 2}
QUERIES = 512  # that measure recall
PROFILED_BATCH = 1024
BATCHES_IN_BULK = 8  # for our side, whose batches overlap


class TensorRetrieval(reference.Retrieval):
    """Hands Faiss the tensors themselves, so that vanilla pays for no copy to the host."""

    def search(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        distances, entries = self.index.search(queries.float().contiguous(), self.k)
        return distances, self.values[entries].masked_fill(entries < 0, -1)


def vanilla(workload: Workload, model: Any, queries: Tensor, truth: Any) -> Speed:
    import faiss
    import faiss.contrib.torch_utils

    index = faiss.index_factory(workload.width, workload.index)
    index.nprobe = 32
    if workload.place == "cuda":
        resources, options = faiss.StandardGpuResources(), faiss.GpuClonerOptions()
        options.useFloat16 = True
        index = faiss.index_cpu_to_gpu(resources, 0, index, options)
    for start, keys in workload.blocks():
        if start == 0:
            index.train(keys.cpu().numpy())
        index.add(keys)
    log("vanilla: timing")
    with torch.device(workload.place):
        values = torch.from_numpy(workload.values()).to(workload.place).long()
        retrieval = TensorRetrieval(index, values, K, TEMPERATURE, WEIGHT)

        def generate(sources: list[list[int]], length: int) -> None:
            lengths: Any = {"min_new_tokens": length, "max_new_tokens": length}
            reference.generate(model, sources, retrieval, num_beams=BEAM, **lengths)

        def timed(count: int, warm_ups: int, repeats: int) -> float:
            sources = workload.sources(count)
            return seconds(lambda: generate(sources, workload.length), warm_ups, repeats)

        single = timed(1, 2, 9)
        bulk = sweep(workload.batches, lambda count: count * workload.length / timed(count, 1, 3))
    return Speed(bulk, single, recall(index.search(queries, K)[1].cpu().numpy(), truth))


def our_memory(workload: Workload) -> Memory:
    """The default index. Its CPU form plays no part in decoding here, so it is left empty."""
    keys = np.empty((workload.entries, workload.width), np.int8)
    scales, values = np.empty(workload.entries, np.float32), workload.values()

    def fill(start: int) -> None:
        block = workload.block(start)
        scale = block.abs().amax(1) / 127
        scales[start : start + BLOCK] = scale.cpu()
        keys[start : start + BLOCK] = (block / scale[:, None]).round().char().cpu()

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(fill, range(0, workload.entries, BLOCK)))
    gc.collect()
    torch.cuda.empty_cache()
    segments = [Segment(keys, scales, values, values)]
    return Memory(
        [Shard(segments, train_own(segments, "cuda"))], Rule.paper(K, TEMPERATURE, WEIGHT)
    )


class Ours:
    """knnmt, probing as few lists as reach a given recall."""

    def __init__(
        self, workload: Workload, model: Model, queries: Tensor, truth: Any, least_recall: float
    ) -> None:
        self.workload, self.model, self.memory = workload, model, our_memory(workload)
        log("knnmt: copying the store to the GPU")
        for self.nprobe in (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128):
            view = on_gpu(self.memory, self.nprobe, count_threads(None))
            self.recall = recall(view.search(queries.cpu().numpy(), K)[2], truth)
            if self.recall >= least_recall:
                break

    def requests(self, count: int, nprobe: int | None) -> list[Search]:
        last = self.workload.length - 1
        options = Options(beam=BEAM, exact=True, min_length=last, max_length=last, nprobe=nprobe)
        return [Search(source, options, self.memory) for source in self.workload.sources(count)]

    @contextmanager
    def engine(self, batch: int) -> Iterator[Engine]:
        rows = {"KNNMT_CUDA_ROWS": str(BEAM * batch)}
        with patch.dict(os.environ, rows), closing(Engine(self.model, device="cuda")) as engine:
            yield engine

    def bulk(self, engine: Engine, batch: int, nprobe: int | None) -> float:
        requests = self.requests(BATCHES_IN_BULK * batch, nprobe)
        return len(requests) * self.workload.length / seconds(lambda: list(engine.run(requests)))

    def single(self, engine: Engine, nprobe: int | None) -> float:
        requests = self.requests(1, nprobe)
        return seconds(lambda: list(engine.run(requests)), warm_ups=12, repeats=21)

    def speed(self) -> Speed:
        log("knnmt: timing")

        def rate(batch: int) -> float:
            with self.engine(batch) as engine:
                return self.bulk(engine, batch, self.nprobe)

        bulk = sweep(self.workload.batches, rate)
        with self.engine(self.workload.batches[0]) as engine:
            single = self.single(engine, self.nprobe)
        return Speed(bulk, single, self.recall)

    def print_profile(self, engine: Engine, count: int, steps: int) -> None:
        requests = self.requests(count, self.nprobe)
        events = gpu_profile.trace(lambda: list(engine.run(requests)))
        print(
            f"A step, with {count:,} in the queue:",
            table(gpu_profile.summary(events, steps)),
            sep="\n",
        )


def compare(
    workload: Workload, ctranslate2: bool = False, profile: bool = False
) -> Iterator[tuple[str, float, float | None]]:
    """Names, figures, and the least that each should be."""
    log(f"{workload}")
    gc.collect()
    queries = workload.keys(QUERIES, seed=1)
    truth = workload.nearest(queries)
    with tempfile.TemporaryDirectory() as folder:
        theirs = vanilla(workload, workload.save_model(Path(folder)), queries, truth)
        baselines = {"vanilla": theirs}
        if ctranslate2:
            torch.cuda.empty_cache()
            baselines["CTranslate2"], _ = isolated("bench.gpu_ct2:measure", workload, Path(folder))
        system = Ours(workload, load_model(folder, "en", "de"), queries, truth, theirs.recall)
    ours = system.speed()
    batch = max(ours.bulk, key=ours.bulk.__getitem__)

    yield "vanilla's recall", theirs.recall, None
    yield f"our recall, nprobe {system.nprobe}", ours.recall, theirs.recall
    for name, speed in (baselines | {"knnmt": ours}).items():
        yield from (
            (f"{name}, tokens/s at batch {n}", rate, None) for n, rate in speed.bulk.items()
        )
        yield f"{name}, ms for one sentence", 1000 * speed.single, None
    for name, speed in baselines.items():
        yield f"times {name} in bulk", ours.bulk[batch] / max(speed.bulk.values()), TARGETS[name]
        yield f"times {name} for one sentence", speed.single / ours.single, TARGETS[name]

    steps, batch = workload.length, min(batch, PROFILED_BATCH)
    with system.engine(batch) as engine:
        usual = system.bulk(engine, batch, None)
        yield f"knnmt with its default nprobe, tokens/s at batch {batch}", usual, None
        if profile:
            system.print_profile(engine, 4 * batch, 4 * steps)
        yield "knnmt with its default nprobe, ms", 1000 * system.single(engine, None), None
        system.single(engine, system.nprobe)
        before = cuda_module().counters()
        requests = system.requests(1, system.nprobe)
        alone = gpu_profile.finishes_without_python(engine, requests, 20 * ours.single)
        yield "decodes while no Python can run (1 is yes)", alone, 1
        for name, count in cuda_module().counters().items():
            yield f"{name.replace('_', ' ')} in a step", (count - before[name]) / steps, None
        if profile:
            system.print_profile(engine, 1, steps)
