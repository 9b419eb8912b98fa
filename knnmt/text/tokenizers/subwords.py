"""Text to a model's ids and back, over any subword vocabulary."""

from __future__ import annotations

import codecs
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

from knnmt.errors import InputError, ModelError
from knnmt.models.model import SpecialTokens
from knnmt.models.spec import TransformerSpec

# Stands for a target character that the vocabulary lacks or would change. As a noncharacter, it
# is in no vocabulary and normalisation leaves it alone.
_MARKER = "\U0010ffff"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Subwords(ABC):
    """A vocabulary and the way to split text into it. Text never yields a special token."""

    pieces: Sequence[str]  # by id
    special: Collection[int]
    unk: int

    @abstractmethod
    def split(self, text: str) -> Sequence[int | str]:
        """Ids, with the text itself wherever there is none."""

    def encode(self, text: str) -> list[int]:
        return [self.unk if isinstance(part, str) else part for part in self.split(text)]

    def spelling(self, token: int) -> bytes:
        """The UTF-8 that a token adds to the text; it may be part of a character."""
        piece = self.pieces[token]
        byte = _BYTE_PIECE.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def read_subwords(path: Path) -> Subwords:
    """From a tokenizer.json or a SentencePiece model; only the library needed is imported."""
    if path.suffix == ".json":
        from knnmt.text.tokenizers.tokenizer_json import JsonSubwords

        return JsonSubwords(path)
    from knnmt.text.tokenizers.sentence_piece import SentencePieceSubwords

    return SentencePieceSubwords(path)


class SubwordTokenizer:
    """A `Tokenizer`. A source is `prefix`, the text, eos and `suffix`."""

    def __init__(
        self,
        source: Subwords,
        target: Subwords,
        tokens: SpecialTokens,
        spec: TransformerSpec,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
    ) -> None:
        self._source, self._target, self._tokens = source, target, tokens
        self._prefix, self._suffix = prefix, [tokens.eos, *suffix]
        self._size = len(spec.output.weight)
        self._writable: dict[str, bool] = {}
        for side, rows in [(source, len(spec.encoder.embeddings)), (target, self._size)]:
            if any(token not in side.special for token in range(rows, len(side.pieces))):
                raise ModelError(
                    f"The tokenizer has {len(side.pieces)} tokens but the weights have {rows}. "
                    "Put the tokenizer that the model was trained with in its folder."
                )

    @property
    def vocabulary(self) -> str:
        """Every piece that text can yield, for the fingerprint."""
        sides = [self._source] if self._source is self._target else [self._source, self._target]
        return "\n".join(
            piece
            for side in sides
            for token, piece in enumerate(side.pieces)
            if token not in side.special
        )

    def encode_sources(self, texts: Sequence[str]) -> list[list[int]]:
        encode = self._source.encode
        return [[*self._prefix, *encode(_checked(text)), *self._suffix] for text in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        forced, eos = self._tokens.forced, self._tokens.eos
        return [[*forced, *self._encode_target(_checked(text)), eos] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._spelling, ids)).decode(errors="replace").strip(" ")

    def pieces(self, ids: Sequence[int]) -> list[str]:
        # A character that is spread over several tokens goes to the last of them.
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [decoder.decode(self._spelling(token)) for token in ids]

    def lacks(self, text: str) -> set[str]:
        return {
            character
            for character in set(_checked(text)) - {" "}
            if not self._writes(character)
            or (self._source is not self._target and not _survives(self._source, character))
        }

    def _encode_target(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        lacking = {each for each in set(text) if not each.isspace() and not self._writes(each)}
        originals = (character for character in text if character in lacking)
        ids: list[int] = []
        for part in self._target.split(text.translate(dict.fromkeys(map(ord, lacking), _MARKER))):
            if isinstance(part, int):
                ids.append(part)
                continue
            for character in part:
                ids.append(self._size + ord(next(originals) if character == _MARKER else character))
        return ids

    def _writes(self, character: str) -> bool:
        if character not in self._writable:
            self._writable[character] = _survives(self._target, character)
        return self._writable[character]

    def _spelling(self, token: int) -> bytes:
        if token >= self._size:
            return chr(token - self._size).encode(errors="replace")
        if token in self._target.special or token >= len(self._target.pieces):
            return b""
        return self._target.spelling(token)


def _survives(subwords: Subwords, character: str) -> bool:
    ids = subwords.encode(character)
    spelling = b"".join(map(subwords.spelling, ids))
    return subwords.unk not in ids and spelling.removeprefix(b" ") == character.encode()


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds the lone surrogate U+{ord(text[error.start]):04X}, which is no "
            "character. Decode it with the encoding that it was written in."
        ) from error
    return text
