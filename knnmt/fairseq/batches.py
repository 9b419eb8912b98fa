"""fairseq's batches. The engine needs none, but they set the length cap and the order of output."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knnmt.errors import InputError
from knnmt.models.model import Model

Lengths = NDArray[Any]


@dataclass(frozen=True)
class Batching:
    max_tokens: int | None = None
    batch_size: int | None = None
    size_multiple: int = 1
    skip_invalid: bool = False

    def batches(
        self,
        model: Model,
        sources: Lengths,
        targets: Lengths | None = None,
        order: NDArray[Any] | None = None,
        first_number: int = 0,
    ) -> Iterator[list[int]]:
        """Sentence numbers: short batches first, and the longest source first in each.

        Equal lengths stay in `order`.
        """
        targets = np.zeros_like(sources) if targets is None else targets
        order = np.arange(len(sources)) if order is None else order
        order = order[np.lexsort((targets[order], sources[order]))]
        fits = (sources <= model.max_source_length) & (targets <= model.max_target_length)
        if not fits.all() and not self.skip_invalid:
            raise InputError(
                f"Sentence {first_number + np.argmin(fits)} is longer than the model's "
                f"{model.max_source_length} source or {model.max_target_length} target tokens. "
                "Split it, or skip it with --skip-invalid-size-inputs-valid-test."
            )
        widths = np.maximum(sources, targets).tolist()
        for batch in self._group(order[fits[order]].tolist(), widths):
            yield sorted(batch, key=lambda number: -int(sources[number]))

    def _group(self, order: list[int], widths: list[int]) -> Iterator[list[int]]:
        batch: list[int] = []
        widest = 0
        for number in order:
            widest = max(widest, widths[number])
            while batch and (
                len(batch) == self.batch_size
                or (self.max_tokens and (len(batch) + 1) * widest > self.max_tokens)
            ):
                size = len(batch) - len(batch) % self.size_multiple or len(batch)
                yield batch[:size]
                batch = batch[size:]
                widest = max(widths[each] for each in (*batch, number))
            batch.append(number)
        if batch:
            yield batch
