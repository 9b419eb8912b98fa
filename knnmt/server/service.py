"""What all requests share."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from babel import Locale
from starlette.exceptions import HTTPException

from knnmt.errors import InputError
from knnmt.languages import closeness
from knnmt.models.languages import primary
from knnmt.options import Options
from knnmt.pending import Pending, Translation
from knnmt.server.metrics import Metrics
from knnmt.server.settings import Settings
from knnmt.server.work import Queue, Ticket
from knnmt.store import Datastore
from knnmt.store.cross_source import CrossSourceStore
from knnmt.text import TextHandler
from knnmt.translator import Translator


class Language(NamedTuple):
    code: str
    name: str  # in English

    @classmethod
    def of(cls, code: str) -> Language:
        return cls(code, Locale("en").languages.get(primary(code), code))


class Service:
    def __init__(self, translator: Translator, settings: Settings) -> None:
        if isinstance(translator.store, CrossSourceStore):
            settings = replace(settings, read_only=True)
        self.translator, self.settings = translator, settings
        self.text = TextHandler(translator.model)
        self.source = Language.of(translator.model.source)
        self.target = Language.of(translator.model.target)
        self.queue = Queue(settings.max_queue)
        self.metrics = Metrics(lambda: self.queue.length)

    @property
    def store(self) -> Datastore:
        """The one that is searched and edited."""
        if self.translator.store is None:
            raise HTTPException(403, "This server has no memory. Start it with --store.")
        return self.translator.store

    def require_languages(self, source: str, target: str | None) -> None:
        fits_source = source in ("", "auto") or closeness(self.source.code, source)
        if not fits_source or not closeness(self.target.code, target or self.target.code):
            raise InputError(
                f"{source or self.source.code} to {target or self.target.code} is not supported. "
                f"This server translates {self.source.code} to {self.target.code}."
            )

    def translate(
        self,
        ticket: Ticket,
        segments: Sequence[str],
        options: Options,
        context: str | None,
        stores: Sequence[Datastore],
    ) -> Iterator[Translation]:
        """A long list is fed a little at a time, so that other requests get their turn."""
        translator, size = self.translator, self.translator.engine.window // 4
        pending: deque[Pending] = deque()
        for start in range(0, len(segments), size):
            chunk = segments[start : start + size]
            pending += translator.submit(chunk, options, [context] * len(chunk), stores, start)
            ticket.watch(list(pending))
            is_last = start + size >= len(segments)
            while len(pending) > (0 if is_last else size):
                translation = translator.collect(pending.popleft())
                self.metrics.count(translation)
                yield translation
