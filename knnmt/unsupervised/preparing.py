"""From two languages' text to what the network trains on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from knnmt.corpus.files import FilePath
from knnmt.errors import InputError
from knnmt.unsupervised.corpus import Corpus, WrittenText
from knnmt.unsupervised.lexicon import Lexicon, likeness, make_lexicons
from knnmt.unsupervised.mapping import Mapping, map_vectors, normalize, seed_pairs
from knnmt.unsupervised.matching import Hints
from knnmt.unsupervised.settings import Settings
from knnmt.unsupervised.trainer import Side
from knnmt.unsupervised.vectors import Vectors, learn_vectors, vectors_for
from knnmt.unsupervised.vocabulary import Vocabulary

FEWEST_SENTENCES, FEWEST_WORDS = 100, 20
_HELD_OUT = 200  # sentences of each language, or a twentieth
_SMALL = 100_000  # tokens
_UNLIKE = 0.3  # `likeness` is about 0.5 for halves of one corpus, and 0.2 for unrelated ones


@dataclass(frozen=True)
class Given:
    """What the user brings in place of a stage."""

    vectors: Sequence[FilePath] = ()  # a .vec file for each language
    mapped: bool = False  # they already share a space
    dictionary: Sequence[tuple[str, str]] = ()  # seeds the mapping


class Matched(NamedTuple):
    lexicons: list[Lexicon]
    seed_size: int
    likeness: float


def encode_text(text: WrittenText, language: str, settings: Settings) -> tuple[Vocabulary, Corpus]:
    numerals = settings.seed_words == "numerals"  # otherwise they are copied, which cannot go wrong
    sizes = settings.words, settings.least_count, settings.subwords
    vocabulary, corpus = text.encode(language, *sizes, numerals)
    sentences, words = int((corpus.lengths <= settings.longest).sum()), len(vocabulary.forms)
    if sentences < FEWEST_SENTENCES or words < FEWEST_WORDS:
        raise InputError(
            f"The {language} text is too small: it has {sentences:,} lines of up to "
            f"{settings.longest} words, and {words:,} different words that recur. Give at least "
            f"{FEWEST_SENTENCES} such lines, one sentence on each; 10,000 or more work far better."
        )
    return vocabulary, corpus


def make_sides(
    encoded: Sequence[tuple[Vocabulary, Corpus]], pairs: Iterable[Sequence[str]], settings: Settings
) -> list[Side]:
    both = ([words.encode(pair[side]) for side, (words, _) in enumerate(encoded)] for pair in pairs)
    fitting = [each for each in both if all(0 < len(ids) <= settings.longest for ids in each)]
    sides = []
    for side, (_, text) in enumerate(encoded):
        places = np.flatnonzero(text.lengths <= settings.longest)
        places = np.random.default_rng([settings.seed, side]).permutation(places)
        held = min(_HELD_OUT, len(places) // 20)
        sides.append(
            Side(text, places[held:], places[:held], Corpus.of(each[side] for each in fitting))
        )
    return sides


def map_from_seed(
    first: Vectors, second: Vectors, dictionary: Sequence[tuple[str, str]], settings: Settings
) -> tuple[Mapping, Hints | None]:
    """Also gives the hints that guided the mapping."""
    seed = seed_pairs(first, second, dictionary or settings.seed_words)
    hints = Hints.of(first, second).knowing(seed) if settings.hints else None
    return map_vectors(first, second, seed, hints), hints


def match_words(
    encoded: Sequence[tuple[Vocabulary, Corpus]], given: Given, settings: Settings
) -> Matched:
    if given.vectors:
        first, second = (
            vectors_for(*own, path) for own, path in zip(encoded, given.vectors, strict=True)
        )
    else:
        first, second = (learn_vectors(*own, settings) for own in encoded)
    if given.mapped:
        hints = Hints.of(first, second) if settings.hints else None
        first, second = (replace(each, table=normalize(each.table)) for each in (first, second))
        mapping = Mapping(first, second, 0)
    else:
        mapping, hints = map_from_seed(first, second, given.dictionary, settings)
    lexicons = make_lexicons([text for _, text in encoded], mapping, hints, settings.deciphered)
    return Matched(lexicons, mapping.seed_size, likeness(lexicons[0], mapping))


def doubts(encoded: Sequence[tuple[Vocabulary, Corpus]], matched: Matched) -> list[str]:
    found = [
        f"The {words.language} text has only {len(text.ids):,} words. Expect little from fewer "
        f"than {_SMALL:,}."
        for words, text in encoded
        if len(text.ids) < _SMALL
    ]
    if matched.likeness < _UNLIKE:
        found.append(
            "The two texts are too small or too unlike each other for their words to be matched "
            f"(likeness {matched.likeness:.2f}, under {_UNLIKE}). Give more text on the same "
            "subjects, a dictionary, or some real pairs."
        )
    return found
