"""Between fairseq's padded tensors and the engine's lists of ids."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from knnmt.errors import InputError
from knnmt.fairseq.decoder import (
    Decoder,
    Output,
    Overrides,
    Sentence,
    hard_alignment,
    soft_alignment,
)
from knnmt.fairseq.generation import Generation
from knnmt.text.dictionary import PAD


class HypothesisDict(dict[str, Any]):
    """fairseq's hypothesis. Its attention costs a second pass, so it is made when first read."""

    def __init__(self, entries: Mapping[str, Any], attention: Callable[[], Any]) -> None:
        super().__init__(entries, attention=attention)

    def __getitem__(self, key: str) -> Any:
        if key == "attention" and callable(make := super().__getitem__(key)):
            self[key] = make()
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:  # overriding it makes dict(self) call __getitem__
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def pop(self, key: str, *default: Any) -> Any:
        self.get(key)
        return super().pop(key, *default)

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()


def hypothesis_dict(
    decoder: Decoder,
    output: Output,
    generation: Generation,
    padded_source: list[int],
    device: Any = None,
) -> dict[str, Any]:
    import torch

    def attention() -> Any:
        own = decoder.attention([output])[0]
        padded = torch.zeros(len(padded_source), len(output.tokens))
        padded[torch.tensor(padded_source) != PAD] = torch.tensor(own).T
        return (padded.T if generation.score_reference else padded).to(device)

    alignment: Any = torch.empty(0)
    if generation.print_alignment:
        (own,) = decoder.attention([output])
        soft = generation.print_alignment == "soft"
        alignment = soft_alignment(own) if soft else hard_alignment(output, own, output.tokens[-1])
    entries = {
        "tokens": torch.tensor(output.tokens, device=device),
        "score": torch.tensor(output.score, dtype=torch.float32, device=device),
        "alignment": alignment,
        "positional_scores": torch.tensor(output.token_scores, dtype=torch.float32, device=device),
    }
    return HypothesisDict(entries, attention)


def generate_sample(
    decoder: Decoder,
    sample: Mapping[str, Any],
    generation: Generation,
    prefix_tokens: Any,
    given: Overrides,
) -> list[list[dict[str, Any]]]:
    """One of fairseq's batches in, its hypotheses out, on the device that the batch is on."""
    if "src_tokens" not in sample.get("net_input", ()):
        raise InputError('generate: expected sample["net_input"]["src_tokens"].')
    tokens = sample["net_input"]["src_tokens"]
    rows = tokens.tolist()
    if not rows:
        return []
    targets = sample["target"].tolist() if sample.get("target") is not None else None
    prefixes = prefix_rows(prefix_tokens, len(rows))
    batch = [
        Sentence(number, unpadded(row), targets and unpadded(targets[number]), prefixes[number])
        for number, row in enumerate(rows)
    ]
    prefix_width = None if prefix_tokens is None else prefix_tokens.shape[1]
    given = replace(given, width=len(rows[0]), prefix_width=prefix_width)
    outputs = decoder.submit(batch, generation, given)()
    return [
        [hypothesis_dict(decoder, output, generation, row, tokens.device) for output in found]
        for row, found in zip(rows, outputs, strict=True)
    ]


def prefix_rows(prefix_tokens: Any, count: int) -> list[list[int]]:
    if prefix_tokens is None:
        return [[]] * count
    rows = prefix_tokens.tolist()
    if prefix_tokens.ndim != 2 or len(rows) != count:
        shape = tuple(prefix_tokens.shape)
        raise InputError(f"prefix_tokens: expected {count} rows of ids, got the shape {shape}.")
    prefixes = [unpadded(row) for row in rows]
    if any(row[: len(prefix)] != prefix for row, prefix in zip(rows, prefixes, strict=True)):
        raise InputError("prefix_tokens: a pad may only follow a prefix. Pad them on the right.")
    return prefixes


def unpadded(row: list[int]) -> list[int]:
    return [token for token in row if token != PAD]


def freshly_seeded(generation: Generation) -> Generation:
    """fairseq samples from torch's generator: calls differ, and torch.manual_seed repeats them."""
    if not generation.sampling:
        return generation
    torch = sys.modules.get("torch")
    seed = int(torch.randint(2**62, ())) if torch else random.getrandbits(62)
    return replace(generation, seed=seed)
