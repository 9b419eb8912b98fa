"""Decoding on the GPU against vanilla kNN-MT, ids to ids, with random weights and keys.

Every sentence takes the same number of steps with a full beam, and retrieves at each of them.
"""

from __future__ import annotations

import gc
import os
import statistics
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from torch import Tensor

from bench.workspace import log
from knnmt import reference
from knnmt.devices import count_threads, cuda_module
from knnmt.engine import Engine, Search
from knnmt.memory import Memory, Segment, Shard
from knnmt.options import Options
from knnmt.rule import Rule
from knnmt.self_check import random_model
from knnmt.store.gpu_index import on_gpu
from knnmt.store.index import Index

# Width, heads, inner width, layers and vocabulary.
SIZES = {"t5-small": (512, 8, 2048, 6, 32_128), "transformer-big": (1024, 16, 4096, 6, 42_024)}
BEAM, K, TEMPERATURE, WEIGHT = 5, 64, 60.0, 0.5
BLOCK = 1 << 18
CLUSTERS, DIRECTIONS = 20_000, 96


@dataclass(frozen=True)
class Workload:
    size: str
    entries: int
    length: int = 30  # of sources and of targets
    index: str = "IVF4096,PQ64np"  # vanilla's, as in the paper
    batches: tuple[int, ...] = (64, 256, 1024)  # sentences at once; each side reports its best
    place: str = "cuda"  # of torch's tensors and vanilla's index

    def keys(self, count: int, seed: int) -> Tensor:
        """Clusters that vary mostly in a few directions, as decoder states do."""
        width = SIZES[self.size][0]
        random = torch.Generator(self.place).manual_seed(0)
        normal = partial(torch.randn, generator=random, device=self.place)
        basis, centres = normal(DIRECTIONS, width) / DIRECTIONS**0.5, normal(CLUSTERS, DIRECTIONS)
        random.manual_seed(seed)
        chosen = centres[torch.randint(CLUSTERS, (count,), generator=random, device=self.place)]
        return (chosen + normal(count, DIRECTIONS) / 3) @ basis + normal(count, width) / 10

    def blocks(self) -> Iterator[tuple[int, Tensor]]:
        for start in range(0, self.entries, BLOCK):
            yield start, self.keys(min(BLOCK, self.entries - start), seed=start + 2)

    def values(self) -> Any:
        return np.random.default_rng(0).integers(4, SIZES[self.size][4], self.entries, np.int32)

    def sources(self, count: int) -> list[list[int]]:
        return (
            np.random.default_rng(1).integers(4, SIZES[self.size][4], (count, self.length)).tolist()
        )


class TensorRetrieval(reference.Retrieval):
    """Hands Faiss the tensors themselves, so that vanilla pays for no copy to the host."""

    def search(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        distances, entries = self.index.search(queries.float().contiguous(), self.k)
        return distances, self.values[entries].masked_fill(entries < 0, -1)


def seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def nearest(workload: Workload, queries: Tensor) -> Any:
    found = [
        (best.values, best.indices + start)
        for start, keys in workload.blocks()
        for best in [torch.cdist(queries, keys).topk(min(K, len(keys)), largest=False)]
    ]
    distances, entries = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    return entries.gather(1, distances.topk(K, largest=False).indices).cpu().numpy()


def recall(found: Any, truth: Any) -> float:
    return float(np.mean([np.isin(*both).mean() for both in zip(truth, found, strict=True)]))


def transformers_model(size: str) -> Any:
    width, heads, inner, layers, vocabulary = SIZES[size]
    if size == "t5-small":
        config = transformers.AutoConfig.for_model(
            "t5", vocab_size=vocabulary, decoder_start_token_id=0
        )
    else:
        shape = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
        both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in shape.items()}
        config = transformers.AutoConfig.for_model(
            "bart", vocab_size=vocabulary, d_model=width, **both
        )
    return transformers.AutoModelForSeq2SeqLM.from_config(config).to(torch.bfloat16).eval()


def vanilla(workload: Workload, queries: Tensor, truth: Any) -> tuple[float, float, float]:
    """Its recall, tokens a second in bulk, and seconds for one sentence."""
    import faiss
    import faiss.contrib.torch_utils

    index = faiss.index_factory(queries.shape[1], workload.index)
    index.nprobe = 32
    if workload.place == "cuda":
        resources, options = faiss.StandardGpuResources(), faiss.GpuClonerOptions()
        options.useFloat16 = True
        index = faiss.index_cpu_to_gpu(resources, 0, index, options)
    for start, keys in workload.blocks():
        if start == 0:
            index.train(keys.cpu().numpy())
        index.add(keys)
    with torch.device(workload.place):
        model = transformers_model(workload.size)
        values = torch.tensor(workload.values()).long()
        retrieval = TensorRetrieval(index, values, K, TEMPERATURE, WEIGHT)
        lengths: Any = {"min_new_tokens": workload.length, "max_new_tokens": workload.length}

        def timed(count: int, repeats: int) -> float:
            arguments = model, workload.sources(count), retrieval
            return seconds(
                lambda: reference.generate(*arguments, num_beams=BEAM, **lengths), repeats
            )

        bulk = max(count * workload.length / timed(count, 3) for count in workload.batches)
        single = timed(1, 9)
    return recall(index.search(queries, K)[1].cpu().numpy(), truth), bulk, single


def our_memory(workload: Workload) -> Memory:
    keys = np.empty((workload.entries, SIZES[workload.size][0]), np.int8)
    scales, values = np.empty(workload.entries, np.float32), workload.values()
    for start, block in workload.blocks():
        scale = block.abs().amax(1) / 127
        scales[start : start + BLOCK] = scale.cpu()
        keys[start : start + BLOCK] = (block / scale[:, None]).round().char().cpu()
    segments = [Segment(keys, scales, values, values)]
    return Memory([Shard(segments, Index.build(segments))], Rule.paper(K, TEMPERATURE, WEIGHT))


def compare(workload: Workload) -> Iterator[tuple[str, float, float | None]]:
    """Names, figures, and the least that each should be."""
    log(f"{workload}: vanilla")
    gc.collect()
    queries = workload.keys(128, seed=1)
    truth = nearest(workload, queries)
    their_recall, their_bulk, their_single = vanilla(workload, queries, truth)
    log(f"{workload}: knnmt")
    memory = our_memory(workload)
    gc.collect()
    torch.cuda.empty_cache()
    for nprobe in (8, 16, 32, 64, 128):
        view = on_gpu(memory, nprobe, count_threads(None))
        our_recall = recall(view.search(queries.cpu().numpy(), K)[2], truth)
        if our_recall >= their_recall:
            break

    model, steps = random_model(*SIZES[workload.size]), workload.length
    options = Options(
        beam=BEAM, exact=True, min_length=steps - 1, max_length=steps - 1, nprobe=nprobe
    )

    def timed(engine: Engine, count: int, repeats: int) -> float:
        requests = [Search(source, options, memory) for source in workload.sources(count)]
        return seconds(lambda: list(engine.run(requests)), repeats)

    bulk = 0.0
    for batch in workload.batches:
        rows = {"KNNMT_CUDA_ROWS": str(BEAM * batch)}
        with patch.dict(os.environ, rows), closing(Engine(model, device="cuda")) as engine:
            bulk = max(bulk, 4 * batch * steps / timed(engine, 4 * batch, 3))
    with closing(Engine(model, device="cuda")) as engine:
        single = timed(engine, 1, 9)
        before = cuda_module().counters()
        timed(engine, 1, 1)
        used = {name: count - before[name] for name, count in cuda_module().counters().items()}

    yield "vanilla's recall", their_recall, None
    yield f"our recall, nprobe {nprobe}", our_recall, their_recall
    yield "vanilla's tokens/s", their_bulk, None
    yield "our tokens/s", bulk, None
    yield "times vanilla in bulk", bulk / their_bulk, 10
    yield "vanilla's ms for one sentence", 1000 * their_single, None
    yield "our ms for one sentence", 1000 * single, None
    yield "times vanilla for one sentence", their_single / single, 10
    for name in ("graph_launches", "launches", "faiss_searches", "host_searches", "waits"):
        yield f"{name.replace('_', ' ')} in a step", used[name] / (2 * steps), None
