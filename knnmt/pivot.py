"""Translating through a third language: two translators in a chain."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from knnmt.arrivals import Arrivals
from knnmt.errors import ModelError
from knnmt.lines import LineTranslator
from knnmt.models.languages import primary
from knnmt.pending import Translation
from knnmt.translator import Translator

_OF_THE_OUTPUT = {"nbest", "min_length", "max_length"}


class Pivot(LineTranslator):
    """`second` translates the best translation of `first`. Closing this closes both."""

    def __init__(self, first: Translator, second: Translator) -> None:
        if primary(first.target) != primary(second.source):
            raise ModelError(
                f'The languages do not meet: "{first.model.name}" translates to {first.target}, '
                f'and "{second.model.name}" from {second.source}. Give both the same pivot.'
            )
        self.first, self.second = first, second
        self.source, self.target = first.source, second.target

    def results(
        self, lines: Iterable[str], *, contexts: Iterable[str | None] | None = None, **options: Any
    ) -> Iterator[Translation]:
        """The second leg's results. `nbest` and the length limits apply to it alone."""
        self.second.options(**options)  # a mistake is reported before the first leg starts
        contexts = list(contexts or ())
        shared = {name: value for name, value in options.items() if name not in _OF_THE_OUTPUT}
        pivots = (each.text for each in self.first.results(lines, contexts=contexts, **shared))
        waiting = Arrivals(pivots) if isinstance(lines, Arrivals) else pivots
        return self.second.results(waiting, contexts=contexts, **options)

    def close(self) -> None:
        with ExitStack() as both:
            both.callback(self.second.close)
            self.first.close()
