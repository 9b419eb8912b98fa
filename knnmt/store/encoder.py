"""Pairs to entries, through the engine."""

from __future__ import annotations

import logging
import os
import sqlite3
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from knnmt.engine import Engine, Force
from knnmt.errors import StoreError
from knnmt.models import Model, load_model
from knnmt.store.manifest import Identity, Manifest
from knnmt.store.rows import LIVE, Row, select
from knnmt.store.segments import Entries, entry_type, make_entries
from knnmt.store.steadying import Keyed, steadied
from knnmt.text import MAX_LINE_LENGTH, TextHandler

if TYPE_CHECKING:
    from knnmt.store.calibration import HeldOut

type ModelLike = str | os.PathLike[str] | Model | Engine

_TOKENIZED_AT_ONCE = 128


class Sentence(NamedTuple):
    source: list[int]
    target: list[int]


@contextmanager
def engine_for(model: ModelLike, *names: str | None, **settings: Any) -> Iterator[Engine]:
    """`names` are the source, target and revision for a model that has yet to be loaded."""
    if isinstance(model, str | os.PathLike):
        model = load_model(model, *names)
    if isinstance(model, Model):
        with closing(Engine(model, **settings)) as engine:
            yield engine
    else:
        yield model


def identify(model: Model, key: str, *, raw_text: bool) -> Identity:
    text_version = None if raw_text else TextHandler(model).version
    names = model.name, model.revision, model.source, model.target
    return Identity(*names, model.fingerprint, text_version, key, model.key_width)


def require_compatible(folder: Path, identity: Identity, model: Model) -> None:
    if model.fingerprint != identity.fingerprint:
        raise StoreError(
            f'The store "{folder}" was built with "{identity.model}" ({identity.source} to '
            f'{identity.target}); "{model.name}" ({model.source} to {model.target}) has other '
            "weights, vocabulary or languages. Use that model, or move the store to this one with "
            "`knnmt rebuild --model`."
        )
    if identity.text_version not in (None, TextHandler(model).version):
        raise StoreError(
            f'The store "{folder}" was built by a knnmt that prepares text differently. '
            "Run `knnmt rebuild --store` on it."
        )


def warn_of_skipped(counts: Counter[str]) -> None:
    log = logging.getLogger("knnmt")
    if counts["blank"]:
        log.warning("Pairs left out because one side is blank: %d.", counts["blank"])
    if counts["too_long"]:
        log.warning(
            "Pairs too long for the model: %d. They are kept, and serve as exact matches only.",
            counts["too_long"],
        )


def _is_oversized(row: Row) -> bool:
    return max(len(row.source), len(row.target)) > MAX_LINE_LENGTH


class Encoder:
    def __init__(self, engine: Engine, manifest: Manifest) -> None:
        self.engine = engine
        self._dtype = entry_type(manifest)
        raw_text = manifest.identity.text_version is None
        self._text = None if raw_text else TextHandler(engine.model)

    def _prepare(self, row: Row) -> list[tuple[str, str]]:
        if _is_oversized(row):
            return []
        if self._text is None:
            return [(row.source, row.target)]
        return self._text.prepare_pair(row.source, row.target)

    def tokenize(self, rows: Sequence[Row]) -> list[list[Sentence]]:
        """Each pair's sentences. Positions count through their targets, end to end."""
        prepared = [self._prepare(row) for row in rows]
        tokenizer = self.engine.model.tokenizer
        sources = tokenizer.encode_sources([source for pair in prepared for source, _ in pair])
        targets = tokenizer.encode_targets([target for pair in prepared for _, target in pair])
        sentences = map(Sentence, sources, targets, strict=True)
        return [list(islice(sentences, len(pair))) for pair in prepared]

    def pieces(self, row: Row, stored: list[int]) -> list[str]:
        """The text of the token at each of a pair's positions.

        `stored` are its first tokens. Most often they are all of them, which saves tokenising.
        """
        tokenizer = self.engine.model.tokenizer
        if stored[-1:] == [self.engine.model.tokens.eos] and tokenizer.decode(stored) == row.target:
            return tokenizer.pieces(stored)
        targets = tokenizer.encode_targets([target for _, target in self._prepare(row)])
        return tokenizer.pieces([id for target in targets for id in target])

    def fits(self, sentence: Sentence) -> bool:
        model = self.engine.model
        fits_source = len(sentence.source) <= model.max_source_length
        return fits_source and len(sentence.target) <= model.max_target_length

    def encode(self, rows: Iterable[Row], counts: Counter[str]) -> Iterator[Entries]:
        """The entries of each pair in turn. `counts` has seen the pairs up to the one yielded."""
        too_long: deque[int] = deque()
        blocks = map(self._entries, steadied(self._keyed(rows, too_long)))
        for pair, group in groupby(blocks, key=lambda entries: int(entries["pairs"][0])):
            own = list(group)
            while too_long and too_long[0] <= pair:
                counts["too_long"] += 1
                too_long.popleft()
            yield own[0] if len(own) == 1 else np.concatenate(own)
        counts["too_long"] += len(too_long)

    def _keyed(self, rows: Iterable[Row], too_long: deque[int]) -> Iterator[Keyed]:
        """Each sentence that fits. A pair that has any other goes into `too_long`."""
        pending: deque[tuple[Row, int, list[int]]] = deque()

        def requests() -> Iterator[Force]:
            remaining = iter(rows)
            while chunk := list(islice(remaining, _TOKENIZED_AT_ONCE)):
                for row, sentences in zip(chunk, self.tokenize(chunk), strict=True):
                    if _is_oversized(row) or not all(map(self.fits, sentences)):
                        too_long.append(row.id)
                    position = 0
                    for sentence in sentences:
                        if self.fits(sentence):
                            pending.append((row, position, sentence.target))
                            yield Force(sentence.source, sentence.target, keys=True)
                            if row.synthetic:
                                yield self._copying(sentence.target)
                        position += len(sentence.target)

        traces = self.engine.run(requests())
        for trace in traces:
            row, position, target = pending.popleft()
            copying_keys = next(traces).keys if row.synthetic else None
            yield Keyed(row.id, position, target, trace.keys, copying_keys)

    def _copying(self, target: list[int]) -> Force:
        model = self.engine.model
        (source,) = model.tokenizer.encode_sources([model.tokenizer.decode(target)])
        return Force(source[: model.max_source_length], target, keys=True)

    def _entries(self, sentence: Keyed) -> Entries:
        entries = make_entries(self._dtype, sentence.keys, sentence.target)
        entries["pairs"] = sentence.pair
        entries["positions"] = sentence.position + np.arange(len(entries))
        return entries

    def held_out(self, database: sqlite3.Connection) -> list[HeldOut]:
        """A seeded sample of the pairs, each with the duplicates to keep out of its neighbours."""
        from knnmt.store.calibration import CALIBRATION_PAIRS, HeldOut

        query = f"SELECT id FROM pairs WHERE {LIVE} ORDER BY id"
        ids = np.fromiter((id for (id,) in database.execute(query)), np.int32)
        random = np.random.default_rng(0)
        chosen = random.choice(ids, min(len(ids), CALIBRATION_PAIRS), replace=False)
        rows = [row for id in chosen.tolist() for row in select(database, "id = ?", id)]
        same_source: dict[bytes, list[int]] = {row.source_key: [] for row in rows}
        same_target: dict[bytes, list[int]] = {row.target_key: [] for row in rows}
        for id, source, target in database.execute("SELECT id, source_key, target_key FROM pairs"):
            same_source.get(source, []).append(id)
            same_target.get(target, []).append(id)
        sample = []
        for row, sentences in zip(rows, self.tokenize(rows), strict=True):
            exclude = sorted({*same_source[row.source_key], *same_target[row.target_key]})
            if fitting := list(filter(self.fits, sentences)):
                sentence = fitting[random.integers(len(fitting))]
                sample.append(HeldOut(*sentence, exclude, bool(row.synthetic)))
        return sample
