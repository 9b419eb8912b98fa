"""Sentences as ids, in one flat array."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from knnmt.text.tokenizers.subwords import require_characters
from knnmt.unsupervised.vocabulary import EOS, PAD, RARE, Vocabulary, fold, learn_vocabulary, split

Ints = NDArray[np.int64]

_SENTENCES_AT_ONCE = 200_000


@dataclass(frozen=True)
class Corpus:
    ids: NDArray[np.int32]
    starts: Ints  # of each sentence, and the end of the last

    @classmethod
    def of(cls, sentences: Iterable[Sequence[int]]) -> Corpus:
        ids, starts = array("i"), array("q", [0])
        for sentence in sentences:
            ids.extend(sentence)
            starts.append(len(ids))
        return cls(np.asarray(ids), np.asarray(starts))

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def lengths(self) -> Ints:
        return np.diff(self.starts)

    def __getitem__(self, place: int) -> NDArray[np.int32]:
        return self.ids[self.starts[place] : self.starts[place + 1]]

    def counts(self, size: int) -> Ints:
        """Of each id, with an EOS for each sentence."""
        return np.bincount(self.ids, minlength=size) + len(self) * (np.arange(size) == EOS)

    def take(self, places: Ints) -> Corpus:
        lengths = self.starts[places + 1] - self.starts[places]
        starts = np.concatenate([[0], lengths.cumsum()])
        shifts = np.repeat(self.starts[places] - starts[:-1], lengths)
        shifts += np.arange(len(shifts))
        return Corpus(self.ids[shifts], starts)

    def parts(self, places: Ints) -> Iterator[Corpus]:
        """These sentences, few enough at a time to bound the memory of working on them."""
        for first in range(0, len(places), _SENTENCES_AT_ONCE):
            yield self.take(places[first : first + _SENTENCES_AT_ONCE])

    def padded(self, places: Ints) -> Ints:
        """[sentences, longest + 1]: each one's ids, then EOS, then padding."""
        chosen = self.take(places)
        lengths = chosen.lengths
        rows = np.full((len(places), lengths.max() + 1), PAD)
        rows[np.arange(rows.shape[1]) < lengths[:, None]] = chosen.ids
        rows[np.arange(len(rows)), lengths] = EOS
        return rows


@dataclass(frozen=True)
class WrittenText:
    """Text before it has a vocabulary: its ids number every token as written."""

    tokens: list[str]
    corpus: Corpus

    @classmethod
    def read(cls, lines: Iterable[str]) -> WrittenText:
        """Leaves out empty lines."""
        numbers: dict[str, int] = defaultdict(count().__next__)
        sentences = filter(None, (split(require_characters(line)) for line in lines))
        corpus = Corpus.of([numbers[token] for token in tokens] for tokens in sentences)
        return cls(list(numbers), corpus)

    def encode(
        self, language: str, size: int, least: int, merges: int, numerals: bool
    ) -> tuple[Vocabulary, Corpus]:
        """The arguments are those of `learn_vocabulary`."""
        written = self.corpus
        everywhere = np.bincount(written.ids, minlength=len(self.tokens))
        first = np.bincount(written.ids[written.starts[:-1]], minlength=len(self.tokens))
        inner, opening = (
            +Counter(dict(zip(self.tokens, counts.tolist(), strict=True)))
            for counts in (everywhere - first, first)
        )
        words = learn_vocabulary(language, inner, opening, size, least, merges, numerals)
        spellings = Corpus.of(
            [words.id(piece) for piece in words.pieces(each)] for each in self.tokens
        )
        if not words.merges:
            ids = spellings.ids[written.ids]
            words = replace(words, exceptions=self._exceptions(words, ids))
            return words, Corpus(ids, written.starts)
        pieces = spellings.take(written.ids.astype(np.int64))
        return words, Corpus(pieces.ids, pieces.starts[written.starts])

    def _exceptions(self, words: Vocabulary, ids: NDArray[np.int32]) -> dict[str, str]:
        """Where the next word shows that a word is written otherwise: Junge, but junge Männer."""
        written, starts = self.corpus.ids, self.corpus.starts
        inner = np.append((ids[:-1] != RARE) & (ids[1:] != RARE), False)[: len(ids)]
        inner[starts[:-1]] = inner[starts[1:] - 1] = False
        forms = Counter(words.id(self.tokens[each]) for each in np.unique(written[inner]))
        places = np.flatnonzero(inner & np.isin(ids, [id for id in forms if forms[id] > 1]))
        pairs = written[places].astype(np.int64) * len(words) + ids[places + 1]
        seen, counts = np.unique(pairs, return_counts=True)
        likeliest = {}
        for pair in seen[counts > 1][counts[counts > 1].argsort(kind="stable")].tolist():
            token, following = self.tokens[pair // len(words)], words.form(pair % len(words))
            likeliest[f"{fold(token)} {fold(following)}"] = token
        return {key: each for key, each in likeliest.items() if each != words.form(words.id(each))}
