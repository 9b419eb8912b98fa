"""An adapter as a `Model`, which engines, stores and translators take like any other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_128

from knnmt import _core
from knnmt.errors import ModelError
from knnmt.models.model import Model, SpecialTokens, Tokenizer
from knnmt.torch_adapter.adapter import Adapter
from knnmt.torch_adapter.driver import Driver

# Its ids stand in for a tokenizer that does not list its vocabulary.
_PROBE = "Save all 12 files, then close the Übersicht (préféré)."


@dataclass(frozen=True)
class AdaptedModel(Model):
    adapter: Adapter = field(kw_only=True)

    @property
    def vocabulary_size(self) -> int:
        return self.adapter.vocabulary_size

    @property
    def key_width(self) -> int:
        return self.adapter.key_width

    @property
    def has_attention(self) -> bool:
        return self.adapter.has_attention

    def hosted(self) -> Any:
        return _core.host_model(
            partial(Driver, self.adapter, self.tokens.unk),
            self.adapter.source_vocabulary_size or self.vocabulary_size,
            self.vocabulary_size,
            self.key_width,
            self.max_source_length,
            self.max_target_length,
        )


def adapt(
    adapter: Adapter,
    tokenizer: Tokenizer,
    tokens: SpecialTokens,
    *,
    source: str,
    target: str,
    max_length: int = 512,
    defaults: Mapping[str, object] | None = None,
) -> AdaptedModel:
    """Puts the adapter in eval mode. Call it again after the weights change.

    `max_length` is the longest source or target that the model takes, in tokens. `defaults` are
    search options, by their names in `Options`.
    """
    if not isinstance(adapter, Adapter):
        raise ModelError(
            f"adapt: expected an Adapter, got {type(adapter).__name__}. Subclass Adapter, or use "
            "from_transformers."
        )
    for size in ("vocabulary_size", "key_width"):
        if not isinstance(value := getattr(adapter, size, None), int) or value < 1:
            raise ModelError(f"{type(adapter).__name__}: expected a positive {size}, got {value}.")
    return AdaptedModel(
        name=f"module:{type(adapter).__name__}",
        revision=None,
        source=source,
        target=target,
        members=(),
        tokenizer=tokenizer,
        tokens=tokens,
        fingerprint=_fingerprint(adapter, tokenizer, tokens),
        max_source_length=max_length,
        max_target_length=max_length,
        defaults=defaults or {},
        adapter=adapter.eval(),
    )


def _fingerprint(adapter: Adapter, tokenizer: Tokenizer, tokens: SpecialTokens) -> str:
    probed = tokenizer.encode_sources([_PROBE]), tokenizer.encode_targets([_PROBE])
    vocabulary = getattr(tokenizer, "vocabulary", "")
    digest = xxh3_128(repr([vocabulary, probed, tokens.start, adapter.key_width]).encode())
    for value in adapter.state_dict().values():  # not the names, which libraries change
        if isinstance(value, torch.Tensor):
            plain = value.dequantize() if value.is_quantized else value
            digest.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, str):  # a module's extra state
            digest.update(value.encode())
    return digest.hexdigest()
