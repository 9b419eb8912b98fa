"""kNN-MT (Khandelwal et al., 2021) in plain PyTorch, over a transformers model and a Faiss index.

This is the method as the paper states it: the tests' oracle and the benchmark's vanilla system.
Nothing else in the package imports it. Everything here is token ids in, token ids out.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Ids = Sequence[int]


@dataclass
class Retrieval:
    """A store, and the paper's fixed rule for using it."""

    index: Any  # a Faiss index by squared L2, whose row i is the key of values[i]
    values: Tensor  # [entries], int64
    k: int
    temperature: float
    weight: float  # lambda

    def search(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Distances and tokens, both [rows, k]; a missing neighbour's token is -1."""
        found = self.index.search(np.ascontiguousarray(queries.float().numpy()), self.k)
        distances, entries = map(torch.from_numpy, found)
        return distances, self.values[entries].masked_fill(entries < 0, -1)


def mix(
    distances: Tensor,  # [rows, k], squared L2
    tokens: Tensor,  # [rows, k], int64, -1 where a neighbour is missing
    model_log_probs: Tensor,  # [rows, vocab]
    temperature: float,
    weight: float,
) -> Tensor:
    """log(weight * p_knn + (1 - weight) * p_model), with p_knn(y) ∝ Σ [token = y] exp(-d / T).

    A missing neighbour weighs nothing, and a row that has no neighbour keeps the model's row.
    """
    missing = tokens < 0
    weights = (-distances / temperature).masked_fill(missing, -torch.inf).softmax(-1)  # [rows, k]
    knn_probs = torch.zeros_like(model_log_probs)  # [rows, vocab]
    knn_probs.scatter_add_(1, tokens.clamp(min=0), weights.to(knn_probs.dtype))
    mixed = torch.lerp(model_log_probs.exp(), knn_probs, weight).log()
    return torch.where(missing.all(-1, keepdim=True), model_log_probs, mixed)


@contextmanager
def _watching_keys(model: Any) -> Iterator[dict[str, Tensor]]:
    """Holds, under "keys", the latest input [rows, steps, width] of the last feed-forward block."""
    decoder = model.get_decoder()
    is_t5 = hasattr(decoder, "block")
    block = decoder.block[-1].layer[-1].DenseReluDense if is_t5 else decoder.layers[-1].fc1
    seen: dict[str, Tensor] = {}
    with block.register_forward_pre_hook(lambda _, inputs: seen.update(keys=inputs[0])):
        yield seen


def _padded(rows: Sequence[Ids], value: int) -> Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def _encoder_inputs(model: Any, sources: Sequence[Ids]) -> dict[str, Tensor]:
    mask = _padded([[1] * len(source) for source in sources], 0)
    return {"input_ids": _padded(sources, model.config.pad_token_id), "attention_mask": mask}


@torch.inference_mode()
def force(
    model: Any, sources: Sequence[Ids], targets: Sequence[Ids], scores: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Teacher forcing, with one row for each token of each target, in order.

    Returns the keys [rows, width] and, if `scores`, the model's log-probabilities [rows, vocab].
    """
    start = model.config.decoder_start_token_id
    previous = _padded([[start, *target[:-1]] for target in targets], model.config.pad_token_id)
    real = _padded([[True] * len(target) for target in targets], False)  # [pairs, steps]
    inputs = _encoder_inputs(model, sources)
    with _watching_keys(model) as seen:
        if scores:
            logits = model(**inputs, decoder_input_ids=previous, use_cache=False).logits
            return seen["keys"][real], logits[real].log_softmax(-1)
        model.get_decoder()(  # keys alone do not need the output layer
            input_ids=previous,
            encoder_hidden_states=model.get_encoder()(**inputs)[0],
            encoder_attention_mask=inputs["attention_mask"],
            use_cache=False,
        )
        return seen["keys"][real], None


@torch.inference_mode()
def generate(
    model: Any, sources: Sequence[Ids], retrieval: Retrieval | None = None, **settings: Any
) -> list[list[int]]:
    """transformers' own search, with its `settings`; each output stops after its first eos."""
    with _watching_keys(model) as seen:

        def add_neighbors(_: Tensor, scores: Tensor) -> Tensor:
            assert retrieval is not None
            distances, tokens = retrieval.search(seen["keys"][:, -1])
            # Beam search passes log-probabilities, and greedy search passes logits.
            log_probs = scores.log_softmax(-1)
            return mix(distances, tokens, log_probs, retrieval.temperature, retrieval.weight)

        processors = [add_neighbors] if retrieval else []
        rows = model.generate(
            **_encoder_inputs(model, sources), logits_processor=processors, **settings
        )
    eos = model.config.eos_token_id
    return [row[: row.index(eos) + 1] if eos in row else row for row in rows[:, 1:].tolist()]
