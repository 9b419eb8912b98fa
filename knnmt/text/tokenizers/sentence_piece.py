"""Subwords from a SentencePiece model."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from knnmt.models.repository import damaged
from knnmt.text.tokenizers.subwords import Subwords, in_id_order

# Language tokens are >>fra<< in Marian, __fr__ in M2M-100 and fr_XX in mBART.
_SPECIAL = re.compile(
    r"</?s>|<pad>|<unk>|<mask>|▁?<extra_id_\d+>|>>\w+<<|__[a-z]{2,3}__|[a-z]{2}_[A-Z]{2}"
)


class SentencePieceSubwords(Subwords):
    """`number` gives ids to the model's pieces, where they are not simply their places.

    `added` are words that are matched before SentencePiece sees the text.
    """

    def __init__(
        self,
        path: Path,
        number: Callable[[list[str]], Mapping[str, int]] | None = None,
        added: Mapping[str, int] | None = None,
    ) -> None:
        try:
            self._model = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise damaged(path, error) from error
        own = self._model.id_to_piece(list(range(len(self._model))))
        ids = dict(number(own)) if number else {piece: token for token, piece in enumerate(own)}
        words = sorted((word for word in added or () if not _SPECIAL.fullmatch(word)), key=len)
        ids |= {word: token for word, token in (added or {}).items() if word in words}
        if "<unk>" not in ids:
            raise damaged(path, "its vocabulary has no <unk>")
        self.pieces = in_id_order(ids)
        self.unk = ids["<unk>"]
        self.special = {token for piece, token in ids.items() if _SPECIAL.fullmatch(piece)}
        self._ids = ids
        self._added = re.compile(f"({'|'.join(map(re.escape, reversed(words))) or '(?!)'})")
        # The id of each of the model's own numbers, or unk for a piece that must be spelled out.
        numbered = (ids.get(piece, self.unk) for piece in own)
        self._renumbered = [self.unk if token in self.special else token for token in numbered]
        self._renumbered[self._model.unk_id()] = self.unk

    def split(self, text: str) -> Sequence[int | str]:
        text = " ".join(text.split())
        ids = [self._renumbered[number] for number in self._model.encode(text)]
        if self.unk not in ids and not self._added.search(text):
            return ids
        pieces: list[str] = []
        for place, part in enumerate(self._added.split(text)):
            pieces += [part] if place % 2 else self._model.encode(part, out_type=str)
        parts: list[int | str] = []
        for piece in pieces:
            spelled = piece if self._ids.get(piece) in self.special else [piece]
            parts += [self._ids.get(each, each.replace("▁", " ")) for each in spelled]
        return parts
