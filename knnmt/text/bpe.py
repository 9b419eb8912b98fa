"""Byte-pair encoding with the codes files of fastBPE and subword-nmt."""

import heapq
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from knnmt.errors import ModelError

END_OF_WORD = "</w>"


class Bpe:
    """Splits words by applying merges in their order of rank.

    `separate_end` is subword-nmt's first format, where the end of a word is a symbol of its own
    rather than part of the last character.
    """

    def __init__(
        self, merges: Iterable[tuple[str, str]], separate_end: bool = False, separator: str = "@@"
    ) -> None:
        self._ranks: dict[tuple[str, str], int] = {}
        for rank, pair in enumerate(merges):
            self._ranks.setdefault(pair, rank)
        self._separate_end = separate_end
        self.separator = separator
        self.split = lru_cache(maxsize=1 << 17)(self._split)

    @classmethod
    def read(cls, path: Path, separator: str = "@@") -> Bpe:
        """Reads `left right count` lines (fastBPE) or `left right` lines (subword-nmt)."""
        lines = read_model_lines(path)
        version = lines[0][1].split()[-1] if lines and lines[0][1].startswith("#version:") else None
        rows = [(number, line.strip(" ").split(" ")) for number, line in lines[bool(version) :]]
        for number, row in rows:
            if len(row) not in (2, 3) or not all(row):
                raise ModelError(f"{path}, line {number}: expected two symbols to merge.")
        if not rows:
            raise ModelError(f"{path} holds no merges. Give the codes that the model used.")
        counted = len(rows[0][1]) == 3
        separate_end = not counted and version in (None, "0.1")
        return cls(((row[0], row[1]) for _, row in rows), separate_end, separator)

    def encode(self, text: str) -> str:
        """The text with every piece but a word's last followed by the separator and a space."""
        words = text.strip("\r\n ").split(" ")
        return " ".join(f"{self.separator} ".join(self.split(word)) for word in words if word)

    def decode(self, text: str) -> str:
        return f"{text} ".replace(f"{self.separator} ", "").rstrip()

    def _split(self, word: str) -> tuple[str, ...]:
        """A word's pieces, without marks. A heap keeps a very long word from taking n² time."""
        symbols = (
            [*word, END_OF_WORD] if self._separate_end else [*word[:-1], word[-1] + END_OF_WORD]
        )
        count = len(symbols)
        symbols.append("")  # stands both after the last symbol and, at index -1, before the first
        following, preceding = list(range(1, count + 2)), list(range(-1, count))

        def rank_at(left: int) -> int | None:
            return self._ranks.get((symbols[left], symbols[following[left]])) if left >= 0 else None

        heap = sorted((rank, i) for i in range(count) if (rank := rank_at(i)) is not None)
        while heap:
            # Every occurrence of the best pair merges before any pair that this makes.
            best, changed = heap[0][0], []
            while heap and heap[0][0] == best:
                left = heapq.heappop(heap)[1]
                if rank_at(left) == best:
                    right = following[left]
                    symbols[left], symbols[right] = symbols[left] + symbols[right], ""
                    following[left] = following[right]
                    preceding[following[right]] = left
                    changed += [preceding[left], left]
            for left in changed:
                if (rank := rank_at(left)) is not None:
                    heapq.heappush(heap, (rank, left))
        *pieces, last = filter(None, symbols)
        return tuple(filter(None, [*pieces, last.removesuffix(END_OF_WORD)]))


def read_model_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered, non-empty lines of a model's text file. Symbols may hold any other break."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip(" \t")]
