"""Text to a model's ids and back, over any subword vocabulary."""

import codecs
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, partial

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
    special: set[int]
    unk: int

    @abstractmethod
    def split(self, text: str) -> Sequence[int | str]:
        """Ids, with the text itself wherever there is none."""

    def encode(self, text: str) -> list[int]:
        return [self.unk if isinstance(part, str) else part for part in self.split(text)]

    def keeps(self, character: str) -> bool:
        """Whether the character comes back unchanged from its ids."""
        ids = self.encode(character)
        spelled = b"".join(map(self.spelling, ids)).removeprefix(b" ")
        return self.unk not in ids and spelled == character.encode() and character != _MARKER

    def special_tokens(self, pattern: str) -> dict[str, int]:
        """The ids of special tokens that match `pattern`, by its first group."""
        matches = (
            (re.fullmatch(pattern, self.pieces[each]), each) for each in sorted(self.special)
        )
        return {match[1]: token for match, token in matches if match}

    def spelling(self, token: int) -> bytes:
        """The UTF-8 that a token adds to the text; it may be part of a character."""
        piece = self.pieces[token]
        byte = _BYTE_PIECE.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


class SubwordTokenizer:
    """A `Tokenizer`. A source is `prefix`, the text, eos and `suffix`.

    A target is `opening`, the text and eos; it opens with the forced tokens unless told otherwise.
    """

    def __init__(
        self,
        source: Subwords,
        target: Subwords,
        tokens: SpecialTokens,
        spec: TransformerSpec,
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        opening: Sequence[int] = (),
    ) -> None:
        self._source, self._target, self._tokens = source, target, tokens
        self._prefix, self._suffix = prefix, [tokens.eos, *suffix]
        self._opening = opening or tokens.forced
        self._size = len(spec.output.weight)
        self._writes = cache(target.keeps)
        self._spelling = cache(partial(_spell, target, self._size))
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
        return [[*self._prefix, *encode(require_characters(text)), *self._suffix] for text in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        eos = self._tokens.eos
        return [
            [*self._opening, *self._encode_target(require_characters(text)), eos] for text in texts
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self._spelling, ids)).decode(errors="replace").strip(" ")

    def pieces(self, ids: Sequence[int]) -> list[str]:
        spellings = list(map(self._spelling, ids))
        try:
            return list(map(bytes.decode, spellings))
        except UnicodeDecodeError:  # a character that is spread over tokens goes to the last
            decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
            return list(map(decoder.decode, spellings))

    def lacks(self, text: str) -> set[str]:
        return set(filter(self._lacks, set(require_characters(text)) - {" "}))

    def _lacks(self, character: str) -> bool:
        if _is_translated(character):
            return self._source.unk in self._source.encode(character)
        return not (self._source.keeps(character) and self._writes(character))

    def _encode_target(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        lacking = {each for each in set(text) if not each.isspace() and not self._writes(each)}
        originals = (character for character in text if character in lacking)
        ids: list[int] = []
        marker = self._marker_bytes if lacking else None
        marked = text.translate(dict.fromkeys(map(ord, lacking), _MARKER)) if lacking else text
        for part in self._target.split(marked):
            if isinstance(part, str):
                unknown = (next(originals) if each == _MARKER else each for each in part)
                ids += [self._size + ord(character) for character in unknown]
                continue
            ids.append(part)
            if marker and ids[-len(marker) :] == marker:
                ids[-len(marker) :] = [self._size + ord(next(originals))]
        return ids

    @cached_property
    def _marker_bytes(self) -> list[int] | None:
        """The marker's ids, in a vocabulary that spells unknown characters byte by byte."""
        ids = self._target.encode(_MARKER)
        return None if self._target.unk in ids else ids[-len(_MARKER.encode()) :]


def _spell(target: Subwords, size: int, token: int) -> bytes:
    if token >= size:
        return chr(token - size).encode(errors="replace")
    if token in target.special or token >= len(target.pieces):
        return b""
    return target.spelling(token)


def in_id_order(ids: Mapping[str, int]) -> list[str]:
    pieces = [""] * (max(ids.values()) + 1)
    for piece, token in ids.items():
        pieces[token] = piece
    return pieces


def _is_translated(character: str) -> bool:
    """Whether it belongs to a language's own writing, so that the model need only read it.

    A Chinese comma or a Persian joiner is not copied into English, whereas { or ² must be.
    """
    category = unicodedata.category(character)
    if category[0] in "LM" or category == "Cf":
        return True
    return (category[0] == "P" or category == "Nd") and not character.isascii() and character != "…"


def require_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds the lone surrogate U+{ord(text[error.start]):04X}, which is no "
            "character. Decode it with the encoding that it was written in."
        ) from error
    return text
