"""What every kind of translator offers, given its `results`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, Self

from knnmt.arrivals import Arrivals
from knnmt.errors import InputError
from knnmt.pending import Translation


class LineTranslator(ABC):
    @abstractmethod
    def results(self, lines: Iterable[str], **settings: Any) -> Iterator[Translation]: ...

    @abstractmethod
    def close(self) -> None: ...

    def translate(self, lines: Iterable[str], **settings: Any) -> list[str]:
        """One translation for each line, in order. `settings` are those of `results`."""
        return [translation.text for translation in self.results(lines, **settings)]

    def stream(self, lines: Iterable[str], **settings: Any) -> Iterator[str]:
        """Like `translate`, in constant memory, yielding each translation as soon as it can.

        `lines` is read on another thread, so a slow source does not hold back what is finished.
        """
        return (each.text for each in self.results(Arrivals(not_text(lines)), **settings))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def not_text(lines: Iterable[str]) -> Iterable[str]:
    if isinstance(lines, str | bytes):
        raise InputError("Expected a list of lines, got one string. Put it in a list.")
    return lines
