"""A loaded model: its weights, its text handling and its identity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from knnmt.models.spec import TransformerSpec


class Tokenizer(Protocol):
    """Text to token ids and back, for one language pair.

    A target character that the vocabulary lacks gets the id `vocabulary size + code point`. Only
    a store can produce such an id; the decoder reads it as the unknown token.
    """

    def encode_sources(self, texts: Sequence[str]) -> list[list[int]]:
        """The encoder's whole input: task prefix, language token and eos included."""

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        """What the decoder must produce: `SpecialTokens.forced` first, eos last, no start."""

    def decode(self, ids: Sequence[int]) -> str:
        """The text of target ids, without special tokens."""

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Each target id as the text that it adds, with a leading space where it starts a word."""

    def lacks(self, text: str) -> set[str]:
        """The characters of `text` that the model cannot read or cannot write unchanged."""


@dataclass(frozen=True)
class SpecialTokens:
    """Ids in the target vocabulary."""

    start: int  # the decoder's first input
    eos: int
    pad: int  # never produced
    unk: int
    forced: tuple[int, ...] = ()  # every output begins with these, such as a language token


@dataclass(frozen=True)
class Model:
    name: str  # a hub name or an absolute folder: `load_model(name)` finds the model again
    revision: str | None  # the hub commit
    source: str
    target: str
    members: Sequence[TransformerSpec]  # more than one is an ensemble
    tokenizer: Tokenizer
    tokens: SpecialTokens
    fingerprint: str  # of weights, vocabulary and task prefix; the same wherever the files lie
    max_source_length: int  # tokens, as the model was trained or its position table allows
    max_target_length: int
    # Search options that the checkpoint recommends, by their names in `Options`.
    defaults: Mapping[str, object] = field(default_factory=dict)

    def tokenizer_for(self, sentence: str) -> Tokenizer:
        """What writes the translations of this sentence. Some models copy words from it."""
        return self.tokenizer

    @property
    def vocabulary_size(self) -> int:
        return len(self.members[0].output.weight)

    @property
    def key_width(self) -> int:
        return int(self.members[0].decoder.embeddings.shape[1])
