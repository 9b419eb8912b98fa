"""Making a corrected term spread to similar sentences.

One new entry is outvoted by the many that have the old term, yet favouring all of a correction's
entries spreads its whole wording and wrecks other sentences. So only a replaced term is singled
out: the one word of a correction that neither the store nor the model expected. Its entries win,
but only near their keys, and only against the old term.
"""

import math
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from knnmt.engine import Force
from knnmt.models.model import Tokenizer
from knnmt.store.encoder import Encoder
from knnmt.store.generation import Generation
from knnmt.store.manifest import Emphasis
from knnmt.store.rows import Row

# In a larger addition, a pair with a new source is ordinary text, whose synonyms must not spread.
MOST_NEW_SOURCES = 10
MOST_ENTRIES = 1024  # the oldest go first

_UNEXPECTED = math.log(0.1)
_UNLIKELY_TO_THE_MODEL = math.log(0.02)
_NEAR = 1.5  # times the rule's scale
_AGREEMENT = 0.5  # of the neighbours, on the old term, unless a stored translation is replaced
_SHORTEST_TERM = 4  # bytes of UTF-8; shorter words and endings are grammar
_LONGEST_TERM = 8  # tokens


def find_terms(
    encoder: Encoder, generation: Generation, rows: Sequence[Row], replacing: Container[int]
) -> list[Emphasis]:
    """The entries of these corrections to emphasise, given the store as it is without them."""
    places, requests, found = [], [], []
    for row, sentences in zip(rows, encoder.tokenize(rows), strict=True):
        start = 0
        for sentence in sentences:
            if encoder.fits(sentence):
                places.append((row.id, start, sentence.target))
                requests.append(Force(*sentence, memory=generation.memory, scores=True))
            start += len(sentence.target)
    tokenizer = encoder.engine.model.tokenizer
    for (pair, start, target), trace in zip(places, encoder.engine.run(requests), strict=True):
        agreement = 0 if pair in replacing else _AGREEMENT
        for position, replaced in replaced_term(target, trace, generation, tokenizer, agreement):
            found.append(Emphasis(pair, start + position, replaced))
    return found


def _words(pieces: Sequence[str]) -> Iterator[range]:
    """Runs of tokens that spell one word; any other token stands alone."""

    def continues(before: str, piece: str) -> bool:
        return piece.isalpha() and (before.isspace() or before.lstrip().isalpha())

    starts = [i for i in range(len(pieces)) if i == 0 or not continues(pieces[i - 1], pieces[i])]
    return (range(*ends) for ends in pairwise([*starts, len(pieces)]))


def _first_word(pieces: Sequence[str]) -> str:
    return "".join(pieces[: next(_words(pieces)).stop]).strip()


def _is_other_term(new: str, old: str) -> bool:
    are_terms = all(each.isalpha() and len(each.encode()) >= _SHORTEST_TERM for each in (new, old))
    stem = min(len(new), len(old)) * 3 // 4
    return are_terms and new[:stem].lower() != old[:stem].lower()


def replaced_term(
    target: Sequence[int],
    trace: Any,
    generation: Generation,
    tokenizer: Tokenizer,
    agreement: float,
) -> list[tuple[int, int]]:
    """The positions of a sentence's one new term, each with the token that it wins against."""
    pieces, scale = tokenizer.pieces(target), generation.memory.rule.scale
    surprises: list[range] = []  # each from its first unexpected token to the end of its word
    for word in _words(pieces):
        first = next((i for i in word if trace.log_probs[i] < _UNEXPECTED), None)
        # A strange word unsettles the next one too.
        if first is not None and not (surprises and surprises[-1].stop == word.start):
            surprises.append(range(first, word.stop))
    if len({_first_word(pieces[word.start :]) for word in surprises}) != 1:
        return []
    found = []
    for word in surprises:
        first, usual = word.start, int(trace.tokens[word.start, 0])
        if (
            usual != target[first]
            and trace.distances[first, 0] < _NEAR * scale
            and np.mean(trace.tokens[first] == usual) >= agreement
            and trace.model_log_probs[first : word.stop].sum() < _UNLIKELY_TO_THE_MODEL
        ):
            # A pair's entries are consecutive, so they spell out the nearest neighbour's word.
            theirs = generation.read("values", trace.entries[first, 0] + np.arange(_LONGEST_TERM))
            old = tokenizer.pieces([*target[:first], *theirs[theirs >= 0].tolist()])[first:]
            if _is_other_term(_first_word(pieces[first:]), _first_word(old)):
                found += [(first, usual), *((i, target[i]) for i in word[1:])]
    return found
