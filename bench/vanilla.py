"""Vanilla kNN-MT, text to text: knnmt.reference with the paper's index, tuned on dev."""

import multiprocessing
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product, starmap
from typing import Any

import faiss
import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from bench.systems import Setting, System, Translate
from bench.workspace import (
    Workspace,
    cores,
    length_cap,
    log,
    publishing,
    score,
    sorted_batches,
    spread,
)
from knnmt import reference

INDEX = "IVF4096,PQ64np"  # np skips polysemous training: it is slow, and this search gains nothing
LISTS, K, NPROBE = 4096, 64, 32
TRAINING_KEYS = 39 * LISTS  # the fewest that Faiss accepts without a warning
WEIGHTS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
TEMPERATURES = (10, 20, 30, 45, 60, 80, 100, 150, 200)
BATCH_TOKENS = 1024
ADDED_AT_ONCE = 65536


class Vanilla:
    """The transformers model, with retrieval once `retrieval` is set."""

    def __init__(self, workspace: Workspace, threads: int, dtype: str = "float32") -> None:
        torch.set_num_threads(threads)
        faiss.omp_set_num_threads(threads)
        self.workspace = workspace
        self.tokenizer = AutoTokenizer.from_pretrained(workspace.model)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(workspace.model, dtype=dtype).eval()
        self.retrieval: reference.Retrieval | None = None

    def _encode(self, sources: list[str]) -> list[list[int]]:
        return self.tokenizer([self.workspace.prefix + line for line in sources]).input_ids

    def translate(
        self, lines: list[str], beam: int, batch: int, map_batches: Callable[..., Any] | None = None
    ) -> list[str]:
        sources = self._encode(lines)
        batches = sorted_batches(sources, batch)
        jobs = [([sources[i] for i in rows], beam) for rows in batches]
        results = map_batches(jobs) if map_batches else starmap(self.generate, jobs)
        outputs = dict(zip(chain(*batches), chain(*results), strict=True))
        ordered = [outputs[i][: length_cap(len(source))] for i, source in enumerate(sources)]
        # Cleaning up would remove spaces that the model wrote, and that the other systems keep.
        return self.tokenizer.batch_decode(
            ordered, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def generate(self, sources: list[list[int]], beam: int) -> list[list[int]]:
        cap = length_cap(max(map(len, sources)))
        return reference.generate(
            self.model, sources, self.retrieval, num_beams=beam, max_new_tokens=cap
        )

    def batches(self, sources: list[str], targets: list[str]) -> list[tuple[Any, Any]]:
        """Source and target ids, in batches of like length and about BATCH_TOKENS target tokens."""
        pairs = zip(self._encode(sources), self.tokenizer(targets).input_ids, strict=True)
        ordered = sorted(pairs, key=lambda pair: (len(pair[1]), len(pair[0])))
        batches = []
        while ordered:
            size = max(1, BATCH_TOKENS // len(ordered[-1][1]))
            batch_sources, batch_targets = zip(*ordered[-size:], strict=True)
            batches.append((batch_sources, batch_targets))
            del ordered[-size:]
        return batches

    def force(
        self, sources: list[str], targets: list[str], scores: bool = False
    ) -> Iterator[tuple[Any, Any, Any]]:
        """Keys, the model's log-probabilities and next tokens, batch by batch."""
        for batch in self.batches(sources, targets):
            keys, log_probs = reference.force(self.model, *batch, scores)
            yield keys, log_probs, torch.tensor(list(chain(*batch[1])))

    def entries(self, sources: list[str], targets: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Keys in float16, as the paper keeps them, and values."""
        batches = [(keys.half(), values) for keys, _, values in self.force(sources, targets)]
        keys, values = (torch.cat(parts).numpy() for parts in zip(*batches, strict=True))
        return keys, values

    def cached_entries(self) -> Any:
        path = self.workspace.path("vanilla-entries.npz")
        if not path.exists():
            log("vanilla: computing the store's keys")
            keys, values = self.entries(*self.workspace.pairs("train"))
            with publishing(path) as draft:
                np.savez(draft, keys=keys, values=values)
        return np.load(path)

    def open_store(self) -> None:
        """Turns retrieval on; the first call builds the index and tunes the rule."""
        entries = self.cached_entries()
        path = self.workspace.path("vanilla.index")
        if not path.exists():
            log("vanilla: building the index")
            with publishing(path) as draft:
                faiss.write_index(build_index(entries["keys"]), str(draft))
        index: Any = faiss.read_index(str(path))
        index.nprobe = NPROBE
        values = torch.from_numpy(entries["values"])
        retrieval = self.retrieval = reference.Retrieval(index, values, K, 1.0, 0.0)
        trials = self.workspace.remember("vanilla-tuning", lambda: self._tune(retrieval))
        best = max(trials, key=lambda trial: trial["bleu"])
        retrieval.weight, retrieval.temperature = best["weight"], best["temperature"]

    def _tune(self, retrieval: reference.Retrieval) -> list[dict[str, float]]:
        """Dev likelihood gives the best T for each λ; dev BLEU then judges the λs near the best."""
        losses = dict.fromkeys(product(WEIGHTS, TEMPERATURES), 0.0)
        sources, references = self.workspace.pairs("dev", 200)
        for keys, log_probs, gold in self.force(sources, references, scores=True):
            distances, tokens = retrieval.search(keys)
            # Only the gold token's probability matters: call it token 1, and all others token 0.
            is_gold = torch.where(tokens < 0, tokens, (tokens == gold[:, None]).long())
            gold_log_probs = log_probs.gather(1, gold[:, None]).repeat(1, 2)
            for weight, temperature in losses:
                mixed = reference.mix(distances, is_gold, gold_log_probs, temperature, weight)
                losses[weight, temperature] -= mixed[:, 1].sum().item()
        likeliest, _ = min(losses, key=losses.__getitem__)
        trials = []
        # BLEU prefers a larger λ than likelihood does.
        for weight in WEIGHTS[WEIGHTS.index(likeliest) :][:3]:
            temperature = min(TEMPERATURES, key=lambda t: losses[weight, t])
            retrieval.weight, retrieval.temperature = weight, temperature
            scores = score(self.translate(sources, beam=5, batch=8), references)
            trials.append({"weight": weight, "temperature": temperature, **scores})
            log(f"vanilla on dev: {trials[-1]}")
        return trials


def train_index(keys: np.ndarray) -> Any:
    index = faiss.index_factory(keys.shape[1], INDEX)
    sample = np.random.default_rng(0).permutation(len(keys))[:TRAINING_KEYS]
    index.train(keys[sample].astype(np.float32))
    return index


def build_index(keys: np.ndarray) -> Any:
    index = train_index(keys)
    for start in range(0, len(keys), ADDED_AT_ONCE):
        index.add(keys[start : start + ADDED_AT_ONCE].astype(np.float32))
    return index


def time_build(workspace: Workspace, batch_count: int) -> dict[str, Any]:
    """Seconds for the whole store. Training is timed in full; the linear parts on a sample."""

    def trial(system: Vanilla) -> float:
        run = partial(reference.force, system.model, [[5] * 32] * 8, [[5] * 32] * 8)
        return min(timeit.repeat(run, number=1, repeat=2))

    # bfloat16 is very slow on a CPU that has no instructions for it.
    system = min(
        (Vanilla(workspace, cores(), dtype) for dtype in ("float32", "bfloat16")), key=trial
    )
    keys = system.cached_entries()["keys"]
    batches = spread(system.batches(*workspace.pairs("train")), batch_count)
    start = time.perf_counter()
    sampled = sum(len(reference.force(system.model, *batch)[0]) for batch in batches)
    passed = time.perf_counter()
    index = train_index(keys)
    trained = time.perf_counter()
    index.add(keys[:ADDED_AT_ONCE].astype(np.float32))
    return {
        "dtype": str(system.model.dtype).removeprefix("torch."),
        "entries": len(keys),
        "sampled_entries": sampled,
        "pass_seconds": (passed - start) * len(keys) / sampled,
        "training_seconds": trained - passed,
        "adding_seconds": (time.perf_counter() - trained) * len(keys) / index.ntotal,
    }


_forked: Vanilla  # what the worker processes inherit


def _generate_forked(sources: list[list[int]], beam: int) -> list[list[int]]:
    return _forked.generate(sources, beam)


def load(workspace: Workspace, system: System, setting: Setting) -> Translate:
    global _forked
    _forked = vanilla = Vanilla(workspace, setting.threads)
    if system.store:
        vanilla.open_store()
    map_batches = None
    if setting.workers > 1:
        pool = multiprocessing.get_context("fork").Pool(setting.workers)
        map_batches = partial(pool.starmap, _generate_forked, chunksize=1)
    return lambda lines: vanilla.translate(lines, system.beam, setting.batch, map_batches)


def prepare(workspace: Workspace) -> None:
    if not workspace.path("vanilla-tuning.json").exists():
        Vanilla(workspace, cores()).open_store()
