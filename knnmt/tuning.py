"""Suits a store's mixing rule to a development set. `store.save_rule` keeps the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnmt import _core
from knnmt.engine import Force, Trace
from knnmt.errors import InputError
from knnmt.evaluation import are_stored, bleu_metric, usable_pairs
from knnmt.memory import Memory
from knnmt.models.spec import Floats
from knnmt.options import Options
from knnmt.pair import Pair
from knnmt.rule import Rule
from knnmt.store import Datastore, calibration
from knnmt.store.calibration import HeldOut
from knnmt.store.cross_source import CrossSourceStore, serving
from knnmt.store.database import snapshot
from knnmt.store.encoder import Encoder
from knnmt.store.rows import PairLike, Row

if TYPE_CHECKING:
    from knnmt.translator import Translator

FEWEST_PAIRS = 20
MOST_PAIRS = 3000  # a larger set is sampled
KS = (1, 2, 4, 8, 16, 32, 64)
WEIGHTS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
# The temperatures to try, as shares of the median distance to the nearest key.
_TEMPERATURE_SHARES = (0.02, 0.04, 0.07, 0.1, 0.15, 0.22, 0.33, 0.5, 0.75, 1.1, 2.0)
_JUDGING_SHARE = 4  # one pair in this many judges a refitted rule, and is kept out of the fit
_PAIRS_PER_EXACT_MATCH = 25


@dataclass(frozen=True)
class Refit:
    """Losses are in nats a token, on pairs that neither rule was fitted on."""

    rule: Rule
    pairs: int
    judging_pairs: int
    loss: float
    current_loss: float
    model_loss: float

    @property
    def is_better(self) -> bool:
        return self.loss < self.current_loss


class Trial(NamedTuple):
    k: int
    temperature: float
    weight: float
    loss: float
    bleu: float


@dataclass(frozen=True)
class Grid:
    pairs: int
    scale: float  # of the store's rule
    ks: Sequence[int]
    temperatures: Sequence[float]
    weights: Sequence[float]
    losses: NDArray[np.float64]  # [ks, temperatures, weights], in nats a token
    trials: list[Trial]
    current_bleu: float | None  # under the rule that the store has now

    def likeliest(self, place: int) -> tuple[int, float, float]:
        """The best k and T for the weight at this place, and their loss."""
        row, column = divmod(int(self.losses[:, :, place].argmin()), len(self.temperatures))
        return self.ks[row], self.temperatures[column], float(self.losses[row, column, place])

    @property
    def best(self) -> Trial:
        return max(self.trials, key=lambda trial: (trial.bleu, -trial.loss))

    @property
    def rule(self) -> Rule:
        return Rule(self.best.k, self.scale, self.best.temperature, self.best.weight)


class Neighbors(NamedTuple):
    """What retrieval found along the references: a row for each token, nearest first."""

    distances: Floats  # [rows, k]
    tokens: NDArray[np.int32]  # [rows, k]
    right: NDArray[np.bool_]  # [rows, k]: whether the neighbour has the reference's token
    model_probs: Floats  # [rows], of the reference's token


class DevSet:
    """The pairs that a store (by default the translator's) lacks, as the model sees them."""

    def __init__(
        self,
        translator: Translator,
        pairs: Iterable[PairLike],
        store: Datastore | None = None,
        *,
        exact: bool = False,
    ) -> None:
        """An `exact` search reuses no stored translation, so for that one every pair counts."""
        stores = [store] if store else translator.stores
        if len(stores) != 1:
            raise InputError(f"Tuning needs one store, got {len(stores)}.")
        self.engine, self.store = translator.engine, serving(stores[0], translator.model)
        self.store.use_engine(self.engine)
        self.generation = self.store.generation()
        if not self.generation.memory.size:
            raise InputError(f'"{self.store.path}" has no entries to tune for. Add pairs first.')
        self.encoder = Encoder(self.engine, self.generation.manifest)
        given = usable_pairs(pairs)
        stored = are_stored([] if exact else [self.store], given)
        new = [pair for pair, is_stored in zip(given, stored, strict=True) if not is_stored]
        rows = [
            Row.of(0, new[place])
            for place in np.random.default_rng(0).permutation(len(new))[:MOST_PAIRS]
        ]
        self.pairs: list[Pair] = []
        self.sentences: list[list[HeldOut]] = []  # of each pair
        for row, sentences in zip(rows, self.encoder.tokenize(rows), strict=True):
            if sentences and all(map(self.encoder.fits, sentences)):
                self.pairs.append(row.pair)
                self.sentences.append([HeldOut(*each, ()) for each in sentences])
        if len(self.pairs) < FEWEST_PAIRS:
            raise InputError(
                f"Tuning needs {FEWEST_PAIRS} pairs whose sources are not in the store, and there "
                f"are {len(self.pairs)} of {len(given):,}. Give text that was held out of it."
            )

    def trace(
        self, rule: Rule | None = None, part: slice = slice(None), k: int | None = None
    ) -> list[Trace]:
        """Forces the references, under the store's own rule unless given another."""
        generation, options = self.generation, Options(k=k)
        memory = Memory(generation.shards, rule or generation.memory.rule, generation.removed)
        requests = (
            Force(each.source, each.target, options, memory, scores=True)
            for pair in self.sentences[part]
            for each in pair
        )
        return list(self.engine.run(requests))

    def neighbors(self, k: int) -> Neighbors:
        traces = self.trace(k=k)
        targets = np.concatenate([each.target for pair in self.sentences for each in pair])
        tokens = _joined(traces, "tokens")
        probs = np.exp(np.maximum(_joined(traces, "model_log_probs"), _core.LOG_PROB_FLOOR))
        return Neighbors(_joined(traces, "distances"), tokens, tokens == targets[:, None], probs)


def refit(
    translator: Translator, pairs: Iterable[PairLike], store: Datastore | None = None
) -> Refit:
    """Fits the learned rule as building does, with these pairs in place of the store's own."""
    dev = DevSet(translator, pairs, store)
    judging = slice(len(dev.pairs) // _JUDGING_SHARE)
    sample = [each for pair in dev.sentences[judging.stop :] for each in pair]
    if not isinstance(dev.store, CrossSourceStore):
        with snapshot(dev.store.path) as (database, _):
            own = dev.encoder.held_out(database)
        # The store's pairs show what a close match is worth, and fill out a small set.
        matched = own[: len(sample) // _PAIRS_PER_EXACT_MATCH]
        sample += own[len(sample) :] + [each._replace(exclude=()) for each in matched]
    rule = calibration.calibrate(dev.engine, dev.generation.shards, dev.generation.removed, sample)
    current, refitted = dev.trace(None, judging), dev.trace(rule, judging)
    losses = _loss(refitted), _loss(current), _loss(current, "model_log_probs")
    return Refit(rule, len(dev.pairs), judging.stop, *losses)


def search_grid(
    translator: Translator,
    pairs: Iterable[PairLike],
    store: Datastore | None = None,
    *,
    ks: Sequence[int] = KS,
    temperatures: Sequence[float] | None = None,
    weights: Sequence[float] = WEIGHTS,
    trials: int = 3,
    compare: bool = True,
    tokenize: str | None = None,
    **options: Any,
) -> Grid:
    """Finds k, T and λ for the paper's rule. `options` are those of `Options`, for translating.

    One retrieval gives the references' likelihood under every setting. BLEU then chooses among
    `trials` weights, each with its likeliest k and T, and more for as long as the best is the
    lowest or highest tried. `compare` also scores the store's present rule.
    """
    axes = {"k": ks, "knn_temperature": temperatures or [1.0], "knn_weight": weights}
    if trials < 1 or not all(map(len, axes.values())) or axes.keys() & options.keys():
        raise InputError("Give a trial, and the values to try as ks, temperatures and weights.")
    for name, values in axes.items():
        for value in values:
            translator.options(**options, **{name: value})
    metric = bleu_metric(translator.model.target, tokenize)
    dev = DevSet(translator, pairs, store, exact=options.get("exact", False))
    found = dev.neighbors(max(ks))
    ks, weights = sorted(set(ks)), sorted(set(weights))
    temperatures = sorted(set(temperatures or usual_temperatures(found.distances)))
    losses = grid_losses(found, ks, temperatures, weights)

    def bleu(**fixed: Any) -> float:
        sources = [pair.source for pair in dev.pairs]
        outputs = translator.translate(sources, stores=[dev.store], **options, **fixed)
        return metric.corpus_score(outputs, [[pair.target for pair in dev.pairs]]).score

    scale = dev.generation.memory.rule.scale
    current = bleu() if compare else None
    grid = Grid(len(dev.pairs), scale, ks, temperatures, weights, losses, [], current)
    # BLEU prefers a larger weight than likelihood does.
    first = max(0, min(int(losses.min(axis=(0, 1)).argmin()), len(weights) - trials))
    untried = set(range(len(weights)))
    wanted = set(range(first, first + trials))
    while places := wanted & untried:
        untried -= places
        for place in places:
            k, temperature, loss = grid.likeliest(place)
            score = bleu(k=k, knn_temperature=temperature, knn_weight=weights[place])
            grid.trials.append(Trial(k, temperature, weights[place], loss, score))
        best = weights.index(grid.best.weight)
        wanted = {best - 1, best + 1}
    grid.trials.sort(key=lambda trial: trial.weight)
    return grid


def usual_temperatures(distances: Floats) -> list[float]:
    """A range that suits these neighbours, as distances differ tenfold between models."""
    nearest = distances[:, 0][np.isfinite(distances[:, 0])]
    typical = max(float(np.median(nearest)) if len(nearest) else 1.0, 1e-3)
    return [float(f"{typical * share:.2g}") for share in _TEMPERATURE_SHARES]


def grid_losses(
    found: Neighbors, ks: Sequence[int], temperatures: Sequence[float], weights: Sequence[float]
) -> NDArray[np.float64]:
    """The mean of -log(λ p_knn + (1 - λ) p_model), [ks, temperatures, weights]."""
    has_any = found.tokens[:, :1] >= 0  # a token without neighbours is left to the model
    gaps = found.distances - np.where(has_any, found.distances[:, :1], 0)
    model_probs, last = found.model_probs[:, None].astype(np.float64), np.asarray(ks) - 1
    losses = np.empty((len(ks), len(temperatures), len(weights)))
    for column, temperature in enumerate(temperatures):
        votes = np.exp(-gaps / np.float32(temperature))
        right, total = ((votes * share).cumsum(axis=1)[:, last] for share in (found.right, 1))
        knn_probs = np.where(has_any, right / np.maximum(total, 1), model_probs)  # [rows, ks]
        for place, weight in enumerate(weights):
            probs = weight * knn_probs + (1 - weight) * model_probs
            losses[:, column, place] = -np.log(np.maximum(probs, 1e-30)).mean(axis=0)
    return losses


def _joined(traces: Sequence[Trace], name: str) -> Any:
    return np.concatenate([getattr(trace, name) for trace in traces])


def _loss(traces: Sequence[Trace], name: str = "log_probs") -> float:
    return -float(np.maximum(_joined(traces, name), _core.LOG_PROB_FLOOR).mean())
