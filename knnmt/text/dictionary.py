"""fairseq's dict.txt, under the method names of fairseq's own `Dictionary`."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from knnmt.errors import InputError, ModelError
from knnmt.text.bpe import read_model_lines

BOS, PAD, EOS, UNK = range(4)
SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
_OVERWRITE = " #fairseq:overwrite"
_WORD_MARKS = {"sentencepiece": "▁", "wordpiece": "_", "letter": "|", "_EOW": "_EOW"}


class Dictionary:
    def __init__(self, symbols: Iterable[str] = SPECIAL_SYMBOLS) -> None:
        self.symbols = list(symbols)
        self.indices = {symbol: index for index, symbol in enumerate(self.symbols)}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Dictionary:
        dictionary = cls()
        for number, line in read_model_lines(Path(path)):
            line = line.rstrip()
            symbol, space, count = line.removesuffix(_OVERWRITE).rpartition(" ")
            if not space or not re.fullmatch(r"-?\d+", count):
                raise ModelError(f"{path}, line {number}: expected a symbol, a space and a count.")
            if symbol in dictionary and not line.endswith(_OVERWRITE):
                raise ModelError(
                    f"{path}, line {number}: {symbol!r} is listed twice. "
                    f'End the line with "{_OVERWRITE}" if it is meant to have a new id.'
                )
            dictionary.add_symbol(symbol, overwrite=True)
        return dictionary

    def __len__(self) -> int:
        return len(self.symbols)

    def __contains__(self, symbol: str) -> bool:
        return symbol in self.indices

    def __getitem__(self, index: int) -> str:
        return self.symbols[index if index < len(self) else UNK]

    def __eq__(self, other: object) -> bool:
        return self.symbols == getattr(other, "symbols", None)

    def bos(self) -> int:
        return BOS

    def pad(self) -> int:
        return PAD

    def eos(self) -> int:
        return EOS

    def unk(self) -> int:
        return UNK

    def unk_string(self, escape: bool = False) -> str:
        return f"<{self[UNK]}>" if escape else self[UNK]

    def index(self, symbol: str) -> int:
        return self.indices.get(symbol, UNK)

    def add_symbol(self, word: str, n: int = 1, overwrite: bool = False) -> int:
        """The symbol's id. Its count `n` matters only to training, so it is not kept."""
        if overwrite or word not in self:
            self.indices[word] = len(self)
            self.symbols.append(word)
        return self.indices[word]

    def ids(self, line: str) -> list[int]:
        """The ids of a line of symbols, then eos."""
        return [*(self.indices.get(symbol, UNK) for symbol in line.split()), EOS]

    def encode_line(
        self, line: str, *, add_if_not_exist: bool = True, append_eos: bool = True
    ) -> Any:
        """`ids` as a torch tensor."""
        import torch

        if add_if_not_exist:
            for symbol in line.split():
                self.add_symbol(symbol)
        return torch.tensor(self.ids(line)[: None if append_eos else -1], dtype=torch.int32)

    def string(
        self,
        tensor: Any,
        bpe_symbol: str | None = None,
        escape_unk: bool = False,
        extra_symbols_to_ignore: Collection[int] | None = None,
        unk_string: str | None = None,
    ) -> str:
        """The symbols of these ids, without bos and eos; a matrix gives a line for each row.

        An id past the last symbol is a character from a store, and joins what follows it.
        """
        if getattr(tensor, "ndim", 1) == 2:
            options = bpe_symbol, escape_unk, extra_symbols_to_ignore, unk_string
            return "\n".join(self.string(row, *options) for row in tensor)
        hidden = {BOS, EOS, *(extra_symbols_to_ignore or ())}
        unknown = self.unk_string(escape_unk) if unk_string is None else unk_string
        size = len(self)
        text = "".join(
            chr(index - size) if index >= size else f"{unknown if index == UNK else self[index]} "
            for index in map(int, tensor)
            if index not in hidden
        )
        return post_process(text.removesuffix(" "), bpe_symbol)


def post_process(text: str, scheme: str | None) -> str:
    """Undoes a subword scheme, named as `--remove-bpe` names it."""
    if scheme is None or scheme == "none":
        return text
    if scheme in _WORD_MARKS:
        return text.replace(" ", "").replace(_WORD_MARKS[scheme], " ").strip()
    if scheme in ("subword_nmt", "@@ ", "@@"):
        return f"{text} ".replace("@@" if scheme == "@@" else "@@ ", "").rstrip()
    known = ", ".join(["subword_nmt", *_WORD_MARKS, "none"])
    raise InputError(f"--remove-bpe: expected one of {known}, got {scheme!r}.")
