"""One language's word vectors: learned from its text, or read from a .vec file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import svds
from torch import Tensor

from knnmt.corpus.files import FilePath, display_name, malformed, read_lines, writing
from knnmt.errors import InputError
from knnmt.unsupervised.corpus import Corpus
from knnmt.unsupervised.settings import Settings
from knnmt.unsupervised.skip_gram import skip_gram
from knnmt.unsupervised.vocabulary import EOS, GLUE, SPECIALS, START, Vocabulary, fold

_WINDOW = 1, 2 / 3, 1 / 3  # the weight of a neighbour at each distance
_REORDERED = 0.3  # and on its other side, where the other language may put it


@dataclass(frozen=True)
class Vectors:
    """Commonest word first."""

    words: Sequence[str]
    table: Tensor  # [words, width]
    counts: Sequence[int] | None = None


def require_one_width(first: Vectors, second: Vectors) -> int:
    ours, theirs = first.table.shape[1], second.table.shape[1]
    if ours != theirs:
        raise InputError(f"The vectors have {ours} and {theirs} dimensions; they must agree.")
    return ours


def neighbor_counts(corpus: Corpus, size: int, weights: Sequence[float]) -> Any:
    """[size, size], sparse: how often a word comes before another. START and EOS count too."""
    total = sparse.csr_array((size, size), dtype=np.float32)
    for part in corpus.parts(np.arange(len(corpus))):
        edges = np.stack([part.starts[:-1], part.starts[1:]], 1).ravel()
        ids = np.insert(part.ids, edges, np.tile([START, EOS], len(part)))
        sentences = np.cumsum(ids == START)
        for distance, weight in enumerate(weights, 1):
            within = sentences[distance:] == sentences[:-distance]
            pairs = ids[:-distance][within], ids[distance:][within]
            values = np.full(len(pairs[0]), weight, np.float32)
            total += sparse.csr_array((values, pairs), shape=total.shape)
    return total


def learn_vectors(vocabulary: Vocabulary, corpus: Corpus, settings: Settings) -> Vectors:
    learn = skip_gram if settings.embeddings == "skip-gram" else _from_counts
    table = learn(vocabulary, corpus, settings.shape.vector_width, settings.seed)
    return Vectors(vocabulary.words, torch.as_tensor(table, dtype=torch.float32), vocabulary.counts)


def _from_counts(vocabulary: Vocabulary, corpus: Corpus, width: int, seed: int) -> Any:
    """The SVD of positive pointwise mutual information, with left and right neighbours apart."""
    before = neighbor_counts(corpus, len(vocabulary), _WINDOW)
    before = before + _REORDERED * before.T
    counts = sparse.hstack([before, before.T], format="csr")[SPECIALS:].tocoo()
    contexts = counts.sum(0) ** 0.75  # or rare contexts would weigh too much
    expected = counts.sum(1)[counts.row] * contexts[counts.col] / contexts.sum()
    counts.data = np.maximum(np.log(counts.data / expected), 0)
    rank = min(width, counts.shape[0] - 1)
    left, values, _ = svds(counts.tocsr(), rank, return_singular_vectors="u", rng=seed)
    return np.pad((left * np.sqrt(values))[:, ::-1], [(0, 0), (0, width - rank)])


def read_vectors(path: FilePath, limit: int) -> Vectors:
    """The first `limit` words of a word2vec, fastText or GloVe text file, in lower case."""
    rows: dict[str, Any] = {}
    width = 0
    for number, line in enumerate(read_lines(path), 1):
        # Not split(): a no-break space can be a word.
        word, _, rest = line.strip(" \t").replace("\t", " ").partition(" ")
        values = rest.split()
        if not line.strip() or (not width and len(values) == 1 and (word + values[0]).isdigit()):
            continue
        try:
            with np.errstate(over="ignore"):
                row = np.array(values, np.float32)
        except ValueError:
            row = np.empty(0, np.float32)
        width = width or len(row)
        if len(row) != width or width < 2 or not np.isfinite(row).all():
            raise malformed(path, number, f"expected a word and {width or 'its'} numbers.")
        rows.setdefault(fold(word), row)
        if len(rows) == limit:
            break
    if len(rows) < 2:
        raise malformed(path, None, "holds no word vectors.")
    return Vectors(list(rows), torch.from_numpy(np.stack(list(rows.values()))))


def write_vectors(vectors: Vectors, path: FilePath) -> None:
    with writing(path) as file:
        file.write("{} {}\n".format(*vectors.table.shape).encode())
        for word, row in zip(vectors.words, vectors.table.numpy(), strict=True):
            file.write(f"{word} {' '.join(map('{:.6g}'.format, row.tolist()))}\n".encode())


def vectors_for(vocabulary: Vocabulary, corpus: Corpus, path: FilePath) -> Vectors:
    """A file's vectors for a vocabulary. A word that it lacks gets the mean of its neighbours'."""
    given = read_vectors(path, max(200_000, 4 * len(vocabulary)))
    places = {word: place for place, word in enumerate(given.words)}
    found = np.array([places.get(w, places.get(w.strip(GLUE), -1)) for w in vocabulary.words])
    if (covered := np.average(found >= 0, weights=vocabulary.counts)) < 0.6:
        raise InputError(
            f"{display_name(path)} has vectors for only {covered:.0%} of the "
            f"{vocabulary.language} text. Check the files' order and languages."
        )
    table = given.table.numpy()[found] * (found >= 0)[:, None]
    near = neighbor_counts(corpus, len(vocabulary), _WINDOW)[SPECIALS:, SPECIALS:]
    near = (near + near.T)[found < 0]
    table[found < 0] = near @ table / np.maximum(near.sum(1), 1)[:, None]
    return Vectors(vocabulary.words, torch.from_numpy(table), vocabulary.counts)
