"""Subwords from a SentencePiece model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from knnmt.models.repository import damaged
from knnmt.text.tokenizers.subwords import Subwords

_SPECIAL = re.compile(r"</?s>|<pad>|<unk>|<mask>|▁?<extra_id_\d+>|>>\w+<<|__\w+__")


class SentencePieceSubwords(Subwords):
    """`ids` numbers the pieces where the checkpoint does not use SentencePiece's own numbers."""

    def __init__(self, path: Path, ids: Mapping[str, int] | None = None) -> None:
        try:
            self._model = SentencePieceProcessor(model_file=str(path))
        except (OSError, RuntimeError) as error:
            raise damaged(path, error) from error
        if ids is None:
            own = self._model.id_to_piece(list(range(len(self._model))))
            ids = {piece: token for token, piece in enumerate(own)}
        self._number(ids)

    def _number(self, ids: Mapping[str, int]) -> None:
        pieces = [""] * (max(ids.values()) + 1)
        for piece, token in ids.items():
            pieces[token] = piece
        self.pieces = pieces
        self.unk = ids["<unk>"]
        self.special = {token for piece, token in ids.items() if _SPECIAL.fullmatch(piece)}
        self._ids = {piece: token for piece, token in ids.items() if token not in self.special}

    def split(self, text: str) -> list[int | str]:
        pieces = self._model.encode(" ".join(text.split()), out_type=str)
        return [self._ids.get(piece, piece.replace("▁", " ")) for piece in pieces]
