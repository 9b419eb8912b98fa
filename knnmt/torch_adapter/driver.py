"""Turns the engine's rows into an adapter's calls; csrc/bindings/host_model.cc calls this."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from knnmt.errors import ModelError
from knnmt.mixer import are_logits
from knnmt.models.spec import Floats
from knnmt.torch_adapter.adapter import Adapter, Ids, mask_of

# [rows, 4]: token, sentence, the row's own entry, and its parent's entry or -1.
Rows = NDArray[np.int32]
Outputs = tuple[Floats, Floats | None, Floats | None]  # keys, logits and attention


class Cohort(NamedTuple):
    """Sentences that started together. Stepping cohorts apart lets any model take in new ones."""

    state: Any
    rows: dict[int, int]  # of the state, by the name that their children know them by


class Driver:
    def __init__(self, adapter: Adapter, unk: int) -> None:
        self._adapter, self._unk = adapter, unk
        self._unstarted: dict[int, Ids] = {}
        self._cohorts: list[Cohort] = []

    def encode(self, rows: Rows) -> None:
        self._unstarted |= _by_sentence(rows[:, 0], rows[:, 1])

    @torch.inference_mode()
    def step(self, rows: Rows) -> Outputs:
        adapter, (_, sentences, entries, parents) = self._adapter, rows.T
        tokens = self._readable(rows)
        # A first token's parent is its sentence, under a name that no entry has.
        parents = np.where(parents < 0, ~sentences, parents)
        if new := list(dict.fromkeys(parents[parents < 0].tolist())):
            state = adapter.start([self._unstarted.pop(~name) for name in new])
            self._cohorts.append(Cohort(state, _numbered(new)))

        keys = np.empty((len(rows), adapter.key_width), np.float32)
        logits = np.empty((len(rows), adapter.vocabulary_size), np.float32)
        cohorts, self._cohorts = self._cohorts, []
        for cohort in cohorts:
            places = np.array([cohort.rows.get(parent, -1) for parent in parents.tolist()])
            own = np.flatnonzero(places >= 0)
            if not len(own):
                continue
            step = adapter.step(cohort.state, torch.tensor(places[own]), torch.tensor(tokens[own]))
            keys[own] = _array(self._shaped("keys", step.keys, len(own), keys.shape[1]))
            logits[own] = _array(self._shaped("logits", step.logits, len(own), logits.shape[1]))
            self._cohorts.append(Cohort(step.state, _numbered(entries[own].tolist())))
        return self._finite(keys, logits, None)

    @torch.inference_mode()
    def force(self, rows: Rows, wants_logits: bool, attention_width: int) -> Outputs:
        """`attention_width` is that of the longest source, or 0 if attention is not wanted."""
        adapter = self._adapter
        inputs = _by_sentence(self._readable(rows), rows[:, 1])
        sources = [self._unstarted.pop(sentence) for sentence in inputs]
        step = adapter.force(sources, list(inputs.values()), wants_logits, attention_width > 0)
        real = mask_of(list(inputs.values()))

        def part(name: str, width: int) -> Floats:
            return _array(self._shaped(name, getattr(step, name), *real.shape, width)[real])

        return self._finite(
            part("keys", adapter.key_width),
            part("logits", adapter.vocabulary_size) if wants_logits else None,
            part("attention", attention_width) if attention_width else None,
        )

    def _readable(self, rows: Rows) -> NDArray[np.int64]:
        """The model reads a token that only a store can write as unknown."""
        tokens = rows[:, 0].astype(np.int64)
        return np.where(tokens < self._adapter.vocabulary_size, tokens, self._unk)

    def _shaped(self, name: str, part: Tensor | None, *shape: int) -> Tensor:
        if not isinstance(part, Tensor) or part.shape != shape:
            got = tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__
            raise ModelError(
                f"{type(self._adapter).__name__}: expected {name} as a tensor of shape {shape}, "
                f"got {got}."
            )
        return part

    def _finite(self, keys: Floats, logits: Floats | None, attention: Floats | None) -> Outputs:
        if not np.isfinite(keys).all() or not (logits is None or are_logits(logits)):
            raise ModelError(
                f"{type(self._adapter).__name__} gave keys or logits that are NaN or infinite. "
                "Check its weights, or run it in float32."
            )
        return keys, logits, attention


def _array(tensor: Tensor) -> Floats:
    return tensor.to("cpu", torch.float32).contiguous().numpy()


def _numbered(names: list[int]) -> dict[int, int]:
    return {name: place for place, name in enumerate(names)}


def _by_sentence(tokens: NDArray[Any], sentences: NDArray[np.int32]) -> dict[int, Ids]:
    grouped: dict[int, Any] = {}
    for token, sentence in zip(tokens.tolist(), sentences.tolist(), strict=True):
        grouped.setdefault(sentence, []).append(token)
    return grouped
