"""Why a translation came out as it did: the evidence for each of its tokens."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from knnmt.errors import InputError
from knnmt.options import Options
from knnmt.requests import Force, Trace
from knnmt.text.placement import common_prefix_length

if TYPE_CHECKING:
    from knnmt.engine import Engine
    from knnmt.pending import Translation
    from knnmt.store import Datastore
    from knnmt.store.inspection import Provenance
    from knnmt.text import TextHandler

_FINE_DIFF = 2000  # items; past this, difflib's shortcut keeps the time linear
_WORD_OR_SIGN = re.compile(r"\w+|.", re.DOTALL)

Difference = tuple[str, int, int, int, int]  # one of difflib's opcodes


@dataclass(frozen=True)
class Neighbor:
    """A place in a stored translation. An imported entry has no text, and so None for it."""

    weight: float  # its share of the neighbours' probability
    distance: float  # squared L2
    store: str
    source: str | None = None
    target: str | None = None
    start: int | None = None  # target[start:end] is the token
    end: int | None = None
    context: str | None = None
    date: str | None = None  # ISO 8601
    origin: str | None = None
    synthetic: bool | None = None  # the source is machine-made


@dataclass(frozen=True)
class TokenEvidence:
    """probability = knn_weight * knn_probability + (1 - knn_weight) * model_probability"""

    text: str  # with a leading space where it starts a word; empty for a special token
    id: int
    probability: float
    model_probability: float
    knn_probability: float
    knn_weight: float
    neighbors: list[Neighbor]  # the heaviest of those that hold this token
    knn_preferred: str | None  # the token that the neighbours liked better, if there was one


@dataclass(frozen=True)
class SentenceEvidence:
    source: str  # as the model saw it
    tokens: list[TokenEvidence]  # the last one ends the sentence


@dataclass(frozen=True)
class Explanation:
    source: str
    translation: str
    reused: bool  # the line has a stored translation, which was scored and not searched for
    sentences: list[SentenceEvidence]

    def to_json(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in vars(self).items()}


def _plain(value: Any) -> Any:
    """As `dataclasses.asdict` gives it, whose deep copies take as long as translating."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if not is_dataclass(value):
        return value
    return {k: _plain(v) if isinstance(v, list) else v for k, v in vars(value).items()}


@dataclass(frozen=True)
class Explainer:
    engine: Engine
    text: TextHandler
    stores: Sequence[Datastore]
    options: Options
    neighbors: int  # the most to list for a token

    def __post_init__(self) -> None:
        if not isinstance(self.neighbors, int) or self.neighbors < 0:
            raise InputError(f"neighbors: expected a count, got {self.neighbors!r}.")

    def explain(
        self, lines: Sequence[str], translations: Sequence[Translation]
    ) -> list[Explanation]:
        """Scores the translations again, against the stores as the search saw them."""
        scored = list(map(self._sentences, lines, translations, strict=True))
        traces = self.engine.run(request for sentences in scored for _, request in sentences)
        explanations = []
        for line, translation, sentences in zip(lines, translations, scored, strict=True):
            evidence = [
                SentenceEvidence(text, self._tokens(text, request.target, trace, translation))
                for (text, request), trace in zip(sentences, traces, strict=False)
            ]
            explanations.append(Explanation(line, translation.text, translation.reused, evidence))
        return explanations

    def _sentences(self, line: str, translation: Translation) -> list[tuple[str, Force]]:
        """Each sentence as the model saw it, and the request that scores its translation."""
        tokenizer = self.engine.model.tokenizer
        if translation.reused:
            pairs = self.text.prepare_pair(line, translation.text)
            texts = [source for source, _ in pairs]
            sources = tokenizer.encode_sources(texts)
            targets = tokenizer.encode_targets([target for _, target in pairs])
        else:
            texts = [sentence.text for sentence in translation.sentences]
            sources = [sentence.source for sentence in translation.sentences]
            targets = [sentence.hypotheses[0].tokens for sentence in translation.sentences]
        return [
            (text, Force(source, target, self.options, translation.memory, scores=True))
            for text, source, target in zip(texts, sources, targets, strict=True)
        ]

    def _tokens(
        self, sentence: str, ids: Sequence[int], trace: Trace, translation: Translation
    ) -> list[TokenEvidence]:
        searched = trace.knn_weight is not None
        neighbors = self._neighbors(ids, trace, translation) if searched else [[] for _ in ids]
        return [
            TokenEvidence(
                text,
                ids[step],
                math.exp(trace.log_probs[step]),
                math.exp(trace.model_log_probs[step]),
                float(trace.knn_probs[step]) if searched else 0.0,
                float(trace.knn_weight[step]) if searched else 0.0,
                neighbors[step],
                self._preferred(ids, step, trace) if searched else None,
            )
            for step, text in enumerate(self.engine.model.tokenizer_for(sentence).pieces(ids))
        ]

    def _preferred(self, ids: Sequence[int], step: int, trace: Trace) -> str | None:
        votes: dict[int, float] = defaultdict(float)
        tokens, weights = trace.tokens[step].tolist(), trace.neighbor_weights[step].tolist()
        for token, weight in zip(tokens, weights, strict=True):
            votes[token] += weight
        best = max(votes, key=votes.__getitem__)
        if votes[best] <= votes[ids[step]]:
            return None
        return self.engine.model.tokenizer.pieces([*ids[:step], best])[-1]

    def _neighbors(
        self, ids: Sequence[int], trace: Trace, translation: Translation
    ) -> list[list[Neighbor]]:
        listed = []  # (step, rank)
        for step, token in enumerate(ids):
            ranks = np.argsort(-trace.neighbor_weights[step], kind="stable")
            agreeing = ranks[trace.tokens[step, ranks] == token]
            listed += [(step, rank) for rank in agreeing[: self.neighbors]]
        found = self._trace_entries({int(trace.entries[at]) for at in listed}, translation)
        neighbors: list[list[Neighbor]] = [[] for _ in ids]
        for at in listed:
            store, provenance = found[int(trace.entries[at])]
            neighbors[at[0]].append(
                Neighbor(
                    float(trace.neighbor_weights[at]),
                    float(trace.distances[at]),
                    str(store.path),
                    **(_stored_place(provenance) if provenance else {}),
                )
            )
        return neighbors

    def _trace_entries(
        self, entries: set[int], translation: Translation
    ) -> dict[int, tuple[Datastore, Provenance | None]]:
        """Entries are numbered through one store after another."""
        found, first = {}, 0
        for store, generation in zip(self.stores, translation.generations, strict=True):
            size = generation.memory.size
            own = [entry - first for entry in entries if first <= entry < first + size]
            for entry, provenance in zip(own, store.provenance(own, generation), strict=True):
                found[first + entry] = store, provenance
            first += size
        return found


def _stored_place(provenance: Provenance) -> dict[str, Any]:
    pair = provenance.pair
    start, end = token_span(provenance.pieces, provenance.position, pair.target)
    return {
        "source": pair.source,
        "target": pair.target,
        "start": start,
        "end": end,
        "context": pair.context,
        "date": pair.date and pair.date.isoformat(),
        "origin": pair.origin,
        "synthetic": pair.synthetic,
    }


def token_span(pieces: Sequence[str], position: int, text: str) -> tuple[int, int]:
    """Where a piece lies in `text`, whose tags and placeholders the model never saw."""
    word = pieces[position].lstrip() or pieces[position]
    stop = sum(map(len, pieces[: position + 1]))
    begin = stop - max(len(word), 1)  # a special token stands after the character before it
    ends: list[int] = []
    for kind, seen_start, seen_end, start, end in _differences("".join(pieces), text):
        if seen_start < stop and begin < seen_end:
            shift = start - seen_start
            within = max(begin + shift, start), min(stop + shift, end)
            ends += within if kind == "equal" else (start, end)
    return (ends[0] if word else ends[-1], ends[-1]) if ends else (0, 0)


@lru_cache(maxsize=64)
def _differences(seen: str, text: str) -> list[Difference]:
    """Words first, and then the letters of those that differ: a diff's time is quadratic."""
    if text and seen == f" {text}":  # the usual case
        return [("delete", 0, 1, 0, 0), ("equal", 1, len(seen), 0, len(text))]
    found: list[Difference] = []
    for kind, a, b, c, d in _compare(_WORD_OR_SIGN.findall(seen), _WORD_OR_SIGN.findall(text)):
        if kind != "replace":
            found.append((kind, a, b, c, d))
            continue
        # difflib prefers the earliest match, and would find the 1 of "%R1" in the X1 of "X1 1".
        ending = common_prefix_length(seen[a:b][::-1], text[c:d][::-1])
        found += _compare(seen[a : b - ending], text[c : d - ending], a, c)
        found += [("equal", b - ending, b, d - ending, d)] if ending else []
    return found


def _compare(
    seen: Sequence[str], text: Sequence[str], seen_start: int = 0, start: int = 0
) -> Iterator[Difference]:
    """Compares words or letters, and counts in characters from the given starts."""
    left = list(accumulate(map(len, seen), initial=seen_start))
    right = list(accumulate(map(len, text), initial=start))
    matcher = SequenceMatcher(None, seen, text, autojunk=len(text) > _FINE_DIFF)
    for kind, a, b, c, d in matcher.get_opcodes():
        yield kind, left[a], left[b], right[c], right[d]
