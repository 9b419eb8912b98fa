"""Runs fairseq's batches on the engine, for the commands and the Python classes alike."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from knnmt.engine import Engine, Force, Hypothesis, Search
from knnmt.errors import InputError
from knnmt.fairseq.generation import Generation
from knnmt.memory import Memory
from knnmt.models.model import Model
from knnmt.models.spec import Floats
from knnmt.options import Options

if TYPE_CHECKING:
    from knnmt.store import Datastore

    Store = Datastore | str | os.PathLike[str]

SENTENCES_AHEAD = 1024  # submitted beyond the batch that is awaited, so the engine never idles


@dataclass(frozen=True)
class Sentence:
    number: int
    source: list[int]
    target: list[int] | None = None
    prefix: Sequence[int] = ()


@dataclass(frozen=True)
class Output:
    tokens: list[int]
    score: float
    token_scores: Sequence[float]
    replay: Force = field(repr=False)  # the request that gives this output's attention


@dataclass(frozen=True)
class Overrides:
    """What a `SequenceGenerator` may ask for beyond fairseq's flags."""

    start: int | None = None
    eos: int | None = None
    banned: Sequence[int] = ()
    positions: int | None = None  # stands for the model's longest target
    caps_at_source: bool = False  # match_source_len without its search strategy
    width: int | None = None  # of the padded batch
    prefix_width: int | None = None


Outputs = list[list[Output]]  # for each sentence of a batch, best first
_NO_OVERRIDES = Overrides()


def open_store(store: Store | None) -> Datastore | None:
    if not isinstance(store, str | os.PathLike):
        return store
    from knnmt.store import Datastore

    return Datastore(store)


class Decoder:
    def __init__(
        self,
        model: Model,
        store: Store | None = None,
        device: str = "auto",
        precision: str = "float32",
        threads: int | None = None,
    ) -> None:
        self.model, self.store = model, open_store(store)
        key: dict[str, Any] = {}
        if self.store is not None:
            self.store.check(model)
            key["key"] = self.store.key
        self.engine = Engine(model, device=device, precision=precision, threads=threads, **key)

    def on(self, device: str) -> Decoder:
        engine = self.engine
        if device == engine.device:
            return self
        return Decoder(self.model, self.store, device, engine.precision, engine.threads)

    def run(
        self, batches: Iterable[list[Sentence]], generation: Generation
    ) -> Iterator[tuple[list[Sentence], Outputs]]:
        pending: deque[tuple[list[Sentence], Callable[[], Outputs]]] = deque()
        submitted = 0
        for batch in batches:
            pending.append((batch, self.submit(batch, generation)))
            submitted += len(batch)
            while submitted - len(pending[0][0]) >= SENTENCES_AHEAD:
                first, wait = pending.popleft()
                submitted -= len(first)
                yield first, wait()
        for batch, wait in pending:
            yield batch, wait()

    def submit(
        self, batch: Sequence[Sentence], generation: Generation, given: Overrides = _NO_OVERRIDES
    ) -> Callable[[], Outputs]:
        """Starts a batch, and returns the function that waits for it."""
        if generation.sets_retrieval and self.store is None:
            raise InputError("k, knn_temperature, knn_weight and nprobe need a store.")
        memory = None if self.store is None else self.store.memory()
        if generation.score_reference:
            return self._score(batch, generation, memory, given)
        eos = self.model.tokens.eos if given.eos is None else given.eos
        lengths = None
        if generation.match_source_len or given.caps_at_source:
            lengths = [len(sentence.source) - sentence.source.count(eos) for sentence in batch]
        searches = [
            Search(
                sentence.source,
                options,
                memory,
                prefix=sentence.prefix,
                start=given.start,
                eos=eos,
                banned=given.banned,
                free_eos=generation.match_source_len,
                stream=sentence.number,
            )
            for sentence, options in zip(
                batch, self._options(batch, generation, given, lengths), strict=True
            )
        ]
        jobs = self.engine.submit(searches)
        return lambda: [
            _outputs(search, job.result(), lengths[row] if lengths else None)[: generation.nbest]
            for row, (search, job) in enumerate(zip(searches, jobs, strict=True))
        ]

    def attention(self, outputs: Iterable[Output]) -> list[Floats]:
        """[target, source] for each output. The search keeps none, so this decodes them again."""
        return [trace.attention for trace in self.engine.run(each.replay for each in outputs)]

    def _options(
        self,
        batch: Sequence[Sentence],
        generation: Generation,
        given: Overrides,
        lengths: list[int] | None,  # of the sources, where they set the outputs'
    ) -> list[Options]:
        model, options = self.model, generation.options()
        beam = min(options.beam, model.vocabulary_size - 1)
        options = replace(options, beam=beam, nbest=beam if lengths else min(options.nbest, beam))
        width = given.width or max(len(sentence.source) for sentence in batch)
        wanted = max(lengths) if lengths else generation.max_len_a * width + generation.max_len_b
        positions = min(given.positions or model.max_target_length, model.max_target_length)
        cap = min(int(wanted), positions - 1)
        if lengths and generation.match_source_len:
            return [replace(options, min_length=min(each, cap), max_length=cap) for each in lengths]
        if generation.min_len > cap:
            raise InputError(
                f"min_len ({generation.min_len}) exceeds the length cap ({cap}). Raise max_len_b."
            )
        # fairseq lifts the minimum for the whole batch while any sentence's prefix lasts.
        prefix_width = given.prefix_width or max(len(sentence.prefix) for sentence in batch)
        shortest = generation.min_len if generation.min_len > prefix_width else 0
        return [replace(options, min_length=shortest, max_length=cap)] * len(batch)

    def _score(
        self,
        batch: Sequence[Sentence],
        generation: Generation,
        memory: Memory | None,
        given: Overrides,
    ) -> Callable[[], Outputs]:
        # Of the search's settings, only retrieval bears on a reference's score.
        options = replace(generation.options(), temperature=1.0, unk_penalty=0.0)
        forces = []
        for sentence in batch:
            if sentence.target is None:
                raise InputError("score_reference needs a target for each source.")
            forces.append(
                Force(
                    sentence.source,
                    sentence.target,
                    options,
                    memory,
                    scores=True,
                    start=given.start,
                )
            )
        jobs = self.engine.submit(forces)

        def output(force: Force, scores: Floats) -> Output:
            replay = replace(force, memory=None, scores=False, attention=True)
            return Output(list(force.target), float(scores.mean()), scores.tolist(), replay)

        return lambda: [
            [output(force, job.result().log_probs)] for force, job in zip(forces, jobs, strict=True)
        ]


def _outputs(search: Search, hypotheses: list[Hypothesis], longest: int | None) -> list[Output]:
    if len(hypotheses) == 1 and search.eos in search.prefix[1 : search.options.max_length]:
        hypotheses = hypotheses * search.options.beam  # fairseq copies a prefix that ends
    outputs = []
    for tokens, score, token_scores in hypotheses:
        too_long = longest is not None and len(tokens) - 1 > longest
        replay = Force(search.source, tokens, attention=True, start=search.start)
        outputs.append(Output(tokens, -math.inf if too_long else score, token_scores, replay))
    return sorted(outputs, key=lambda output: -output.score)


def hard_alignment(output: Output, attention: Floats, eos: int) -> list[tuple[int, int]]:
    """(source, target) positions: each target token's most attended source token, eos aside."""
    columns = [i for i, token in enumerate(output.replay.source) if token != eos]
    rows = [i for i, token in enumerate(output.tokens) if token != eos]
    if not columns:
        return []
    best = attention[np.ix_(rows, columns)].argmax(axis=1) if rows else []
    return [(int(source), target) for target, source in enumerate(best)]


def soft_alignment(attention: Floats) -> list[list[str]]:
    return [[f"{share:.6f}" for share in row] for row in attention.tolist()]
