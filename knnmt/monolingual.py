"""Pairs from target-language text alone: a reverse model writes each line's source."""

import os
import re
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import tee
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest

from knnmt.cache import cache_folder
from knnmt.corpus.files import FilePath, display_name
from knnmt.corpus.monolingual import read_text
from knnmt.corpus.report import summary
from knnmt.errors import InputError, ModelError
from knnmt.lines import not_text
from knnmt.models import Model, load_model
from knnmt.models.languages import primary
from knnmt.options import Options
from knnmt.pair import Pair
from knnmt.store.build import Progress, no_progress
from knnmt.store.database import scalar
from knnmt.text import MAX_LINE_LENGTH, TextHandler, normalize
from knnmt.text.line import LETTER
from knnmt.translator import Translator, require_text

_STAGE = "Back-translating"
_WORD = re.compile(r"\w+")
_READ_AT_ONCE = 1024  # lines
_SAVE_SECONDS = 5.0
_SAVED_LIFETIME = 30 * 24 * 3600  # seconds
_FEWEST_JUDGED, _JUDGED = 20, 200  # lines, for telling that the model only copies
_TABLES = """
    PRAGMA auto_vacuum = FULL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS saved (key BLOB PRIMARY KEY, source TEXT NOT NULL, time REAL);
    CREATE TEMP TABLE lines (key BLOB UNIQUE, target TEXT, origin TEXT, source TEXT);
"""


@dataclass
class BackTranslationReport:
    """Filled in while the pairs are consumed; `str()` gives one line for the user."""

    pairs: int = 0
    resumed: int = 0  # lines that an earlier run had translated
    skipped: Counter[str] = field(default_factory=Counter)  # by reason

    def __str__(self) -> str:
        line = summary("Back-translated", self.pairs, "line", "skipped", self.skipped)
        return line + (f" An earlier run had done {self.resumed:,}." if self.resumed else "")


class BackTranslator:
    """Makes synthetic pairs for a store from `source` to `target`; `model` translates back.

    Its work is saved in the user's cache as it goes, and erased when the `with` block ends without
    an error. So build the store inside the block. `keep` names a file to keep the work in instead.
    """

    def __init__(
        self,
        model: FilePath | Model,
        *,
        source: str,
        target: str,
        beam: int = 1,
        keep: FilePath | None = None,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._beam = Options(beam=beam).beam
        self.model = _reverse_model(model, source, target)
        self.report = BackTranslationReport()
        self._language = target
        self._settings: dict[str, Any] = {"device": device, "precision": precision}
        self._threads = threads
        self._progress = progress or no_progress
        self._keeps = keep is not None
        self._path = Path(keep or cache_folder("back-translations") / "saved.sqlite")
        with self._reporting():
            self._database = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
            self._database.executescript(_TABLES)

    def pairs(self, lines: Iterable[str], origin: str | None = None) -> Iterator[Pair]:
        """A pair for each new line, in order. All are translated before the first is yielded."""
        return self._pairs([(origin, not_text(lines))])

    def read(self, files: FilePath | Iterable[FilePath]) -> Iterator[Pair]:
        """The same for the lines of text files, with each file as its pairs' origin."""
        paths = [files] if isinstance(files, str | os.PathLike) else files
        languages = self.model.target, self._language
        return self._pairs([(display_name(path), read_text(path, *languages)) for path in paths])

    def __enter__(self) -> BackTranslator:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        with self._reporting(), closing(self._database) as database, database:
            if kind is None and not self._keeps:
                query = "DELETE FROM saved WHERE key IN (SELECT key FROM lines) OR time < ?"
                database.execute(query, (time.time() - _SAVED_LIFETIME,))

    def _pairs(self, texts: list[tuple[str | None, Iterable[str]]]) -> Iterator[Pair]:
        with self._reporting():
            before = scalar(self._database, "SELECT count(*) FROM lines")
            for origin, lines in texts:
                self._note(lines, origin)
            self._translate(before)
            query = "SELECT source, target, origin FROM lines WHERE rowid > ? ORDER BY rowid"
            for source, target, origin in self._database.execute(query, (before,)):
                if not source.strip():
                    self.report.skipped["with an empty translation"] += 1
                elif _is_copy(source, target):
                    self.report.skipped["unchanged by the model"] += 1
                else:
                    self.report.pairs += 1
                    yield Pair(source, target, origin=origin, synthetic=True)

    def _note(self, lines: Iterable[str], origin: str | None) -> None:
        """All the text is read first, so that a fault in it costs no translating."""
        model = self.model
        method = model.fingerprint, model.source, model.target, self._beam, TextHandler.version
        with self._database as database:
            for number, line in enumerate(lines, 1):
                require_text(line, number)
                if len(line) > MAX_LINE_LENGTH:
                    raise InputError(
                        f"Line {number:,} of {origin or 'the text'} has over {MAX_LINE_LENGTH:,} "
                        "characters. Give each paragraph a line of its own."
                    )
                if text := normalize(line).strip():
                    row = xxh3_128_digest(ascii((method, text)).encode()), text, origin
                    query = "INSERT OR IGNORE INTO lines VALUES (?, ?, ?, NULL)"
                    if not database.execute(query, row).rowcount:
                        self.report.skipped["repeated"] += 1

    def _translate(self, before: int) -> None:
        """Gives a source to each line after the first `before`."""
        with self._database as database:
            total = scalar(database, "SELECT count(*) FROM lines") - before
            done = database.execute(
                "UPDATE lines SET source = (SELECT source FROM saved WHERE key = lines.key) "
                "WHERE source IS NULL AND key IN (SELECT key FROM saved)"
            ).rowcount
        self.report.resumed += done
        self._progress(_STAGE, done, total)
        self._require_translating(before)
        if done == total:
            return
        keys, targets = tee(self._untranslated())
        unsaved: list[tuple[str, bytes]] = []
        saved_at = time.monotonic()
        with Translator(self.model, threads=self._threads, **self._settings) as translator:
            results = translator.results(
                (self._readable(target) for _, target in targets), beam=self._beam
            )
            try:
                for (key, _), result in zip(keys, results, strict=True):
                    unsaved.append((result.text, key))
                    done += 1
                    if done == _JUDGED or time.monotonic() - saved_at >= _SAVE_SECONDS:
                        self._save(unsaved)
                        self._require_translating(before)
                        unsaved, saved_at = [], time.monotonic()
                    self._progress(_STAGE, done, total)
            finally:
                self._save(unsaved)
        self._require_translating(before)

    def _untranslated(self) -> Iterator[tuple[bytes, str]]:
        """In the order of their hashes, so that the first lines are a fair sample of all."""
        query = (
            "SELECT key, target FROM lines WHERE source IS NULL AND key > ? ORDER BY key LIMIT ?"
        )
        last = b""
        # A query left open would keep other runs from saving.
        while block := self._database.execute(query, (last, _READ_AT_ONCE)).fetchall():
            yield from block
            last = block[-1][0]

    def _readable(self, line: str) -> str:
        """A word with a capital that the model lacks, such as T5's Ä, would stay untranslated."""
        lacks = self.model.tokenizer.lacks
        capitals = (each for each in set(line) if each.isupper() and not each.isascii())
        lowered = {ord(c): c.lower() for c in capitals if lacks(c) and not lacks(c.lower())}
        return line.translate(lowered)

    def _save(self, sources: list[tuple[str, bytes]]) -> None:
        with self._database as database:
            database.executemany("UPDATE lines SET source = ? WHERE key = ?", sources)
            query = "INSERT OR REPLACE INTO saved (source, key, time) VALUES (?, ?, ?)"
            database.executemany(query, ((*each, time.time()) for each in sources))

    def _require_translating(self, before: int) -> None:
        """A model that is given the wrong language copies most of it."""
        query = "SELECT source, target FROM lines WHERE +rowid > ? ORDER BY key LIMIT ?"
        sample = self._database.execute(query, (before, _JUDGED)).fetchall()
        if any(source is None for source, _ in sample):
            return
        copies = [_is_copy(source, target) for source, target in sample if LETTER.search(target)]
        if len(copies) >= _FEWEST_JUDGED and 2 * sum(copies) > len(copies):
            raise InputError(
                f'"{self.model.name}" left {sum(copies)} of {len(copies)} lines unchanged. Check '
                f"that the text is in {self._language}, and that this model translates it to "
                f"{self.model.target}."
            )

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise InputError(
                f'Cannot save back-translations in "{self._path}": {error}. '
                "Check the disk and the folder, or delete the file if it is damaged."
            ) from error


def _reverse_model(model: FilePath | Model, source: str, target: str) -> Model:
    need = f"The reverse model must translate from {target} to {source}"
    if isinstance(model, Model):
        if (primary(model.source), primary(model.target)) != (primary(target), primary(source)):
            raise ModelError(f'{need}, and "{model.name}" is {model.source} to {model.target}.')
        return model
    try:
        return load_model(model, target, source)
    except ModelError as error:
        raise ModelError(f"{need}. {error}") from error


def _is_copy(source: str, target: str) -> bool:
    """The translator also gives a line back when the model writes nothing."""
    return _WORD.findall(source.casefold()) == _WORD.findall(target.casefold())
