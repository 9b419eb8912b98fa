"""The stages before training, each from files to files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from knnmt.corpus.files import FilePath, malformed, read_lines
from knnmt.errors import InputError
from knnmt.unsupervised.corpus import WrittenText
from knnmt.unsupervised.mapping import Mapping, normalize
from knnmt.unsupervised.matching import Hints, best_matches
from knnmt.unsupervised.preparing import encode_text, map_from_seed
from knnmt.unsupervised.settings import Settings
from knnmt.unsupervised.training import torch_settings
from knnmt.unsupervised.vectors import Vectors, learn_vectors, require_one_width
from knnmt.unsupervised.vocabulary import fold


class Precision(NamedTuple):
    share: float  # of the covered words, whose translation is among the dictionary's
    covered: int  # words that are in one vocabulary and have a translation in the other
    listed: int


def tokenize(lines: Iterable[str], settings: Settings) -> Iterator[str]:
    """Each line as the model's tokens, for an embedding program of one's own."""
    kept = list(lines)
    sizes = settings.words, settings.least_count, settings.subwords
    vocabulary, _ = WrittenText.read(kept).encode("", *sizes, numerals=True)
    return (" ".join(map(fold, vocabulary.tokens(line))) for line in kept)


def embed(lines: Iterable[str], settings: Settings, threads: int | None = None) -> Vectors:
    encoded = encode_text(WrittenText.read(lines), "given", settings)
    with torch_settings(threads):
        return learn_vectors(*encoded, settings)


def align(
    first: Vectors, second: Vectors, settings: Settings, dictionary: Sequence[tuple[str, str]] = ()
) -> Mapping:
    torch.manual_seed(settings.seed)
    return map_from_seed(first, second, dictionary, settings)[0]


def induce(first: Vectors, second: Vectors, hints: bool = True) -> dict[str, str]:
    """Each word's best match by CSLS, from vectors that share a space."""
    require_one_width(first, second)
    tables = normalize(first.table), normalize(second.table)
    matches = best_matches(*tables, Hints.of(first, second) if hints else None).tolist()
    return {word: second.words[match] for word, match in zip(first.words, matches, strict=True)}


def precision(
    found: dict[str, str], targets: Iterable[str], dictionary: Iterable[tuple[str, str]]
) -> Precision:
    known, right = set(targets), dict[str, set[str]]()
    for word, translation in dictionary:
        right.setdefault(fold(word), set()).add(fold(translation))
    hits = [found[word] in each for word, each in right.items() if word in found and each & known]
    if not hits:
        raise InputError("The vocabularies cover no pair of the dictionary. Check its languages.")
    return Precision(sum(hits) / len(hits), len(hits), len(right))


def read_dictionary(path: FilePath) -> list[tuple[str, str]]:
    """A word and its translation on each line, apart by a tab, a semicolon, a comma or a space.

    Further columns, such as a score, and a title above the pairs are passed over.
    """
    pairs: list[tuple[str, str]] = []
    for number, line in enumerate(read_lines(path), 1):
        splits = ([_bare(each) for each in line.split(mark)] for mark in ("\t", ";", ",", None))
        if words := next((each for each in splits if len(each) > 1 and all(each[:2])), None):
            pairs.append((words[0], words[1]))
        elif pairs and line.strip(' \t;,"'):
            raise malformed(path, number, "expected a word and its translation.")
    if not pairs:
        raise malformed(path, None, "holds no words with their translations.")
    return pairs


def _bare(cell: str) -> str:
    return cell.strip().strip('"')
