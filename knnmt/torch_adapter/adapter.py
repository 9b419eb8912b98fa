"""What the search needs from a torch model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Ids = Sequence[int]


class Step(NamedTuple):
    """Tensors may be on any device and of any floating type."""

    state: Any
    keys: Tensor  # [rows, key_width]: what a store holds and is searched with
    logits: Tensor | None  # [rows, vocabulary_size]
    attention: Tensor | None = None  # [rows, longest source], the sources padded on the right


class Adapter(torch.nn.Module, ABC):
    """A model as "start" and "step" over a state of its own. Its weights identify it to stores.

    Calls come from the engine's thread, in inference mode, with tensors on the CPU. Several states
    may be under way at once, so keep nothing of theirs on `self`.
    """

    vocabulary_size: int
    key_width: int
    source_vocabulary_size: int | None = None  # where it differs
    has_attention = False  # whether `Step.attention` is given

    @abstractmethod
    def start(self, sources: list[Ids]) -> Any:
        """A state with one row for each source."""

    @abstractmethod
    def step(self, state: Any, parents: Tensor, tokens: Tensor) -> Step:
        """Row i continues row `parents[i]` of `state` with `tokens[i]`.

        A row may have several children or none. All rows are at the same position, and `state` is
        never used again, so it may be changed in place.
        """

    def force(self, sources: list[Ids], inputs: list[Ids], logits: bool, attention: bool) -> Step:
        """All positions of known decoder inputs, as tensors [sources, longest input, ...].

        The flags say what is wanted besides keys. A model that can take all positions at once
        builds stores faster by overriding this.
        """
        state, rows = self.start(sources), torch.arange(len(sources))
        columns: list[list[Any]] = []
        for tokens in padded(inputs, inputs[0][0]).T:
            step = self.step(state, rows, tokens)
            state = step.state
            wanted = (True, step.keys), (logits, step.logits), (attention, step.attention)
            columns.append([part if asked else None for asked, part in wanted])
        parts = zip(*columns, strict=True)
        stacked: Any = [None if part[0] is None else torch.stack(part, 1) for part in parts]
        return Step(None, *stacked)


def padded(rows: Sequence[Ids], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def mask_of(rows: Sequence[Ids]) -> Tensor:
    """True where `padded` holds a token."""
    lengths = torch.tensor([len(row) for row in rows])
    return torch.arange(int(lengths.max())) < lengths[:, None]
