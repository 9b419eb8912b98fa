"""Any transformers tokenizer as a `Tokenizer`."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from knnmt.text.placement import common_prefix_length


class TransformersTokenizer:
    """`prefix` is the task's text before each source. `forced` replaces a target's own opening."""

    def __init__(self, tokenizer: Any, eos: int, prefix: str, forced: Sequence[int]) -> None:
        self._tokenizer, self._eos, self._prefix = tokenizer, eos, prefix
        self._lock = threading.Lock()  # encoding a target switches the tokenizer's state
        self._special = set(tokenizer.all_special_ids)
        unk = tokenizer.unk_token_id
        self.unk: int = tokenizer.pad_token_id or 0 if unk is None else unk
        self._source_frame = self._frame("text")
        self.forced = tuple(forced or self._frame("text_target")[0])
        self._lacks = cache(self._lacks_character)

    @property
    def vocabulary(self) -> str:
        ids = self._tokenizer.get_vocab()
        return "\n".join(sorted(ids, key=lambda piece: (ids[piece], piece)))

    def encode_sources(self, texts: Sequence[str]) -> list[list[int]]:
        opening, closing = self._source_frame
        return [[*opening, *self._encode("text", self._prefix + each), *closing] for each in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.forced, *self._encode("text_target", each), self._eos] for each in texts]

    def decode(self, ids: Sequence[int]) -> str:
        known = [each for each in ids if each < len(self._tokenizer) and each not in self._special]
        with self._lock:
            return self._tokenizer.decode(known, skip_special_tokens=True).strip(" ")

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """What each token adds to the decoded text. A split character goes to its last token."""
        whole, pieces, done = self.decode(ids), [], 0
        for count in range(1, len(ids) + 1):
            end = max(done, common_prefix_length(self.decode(ids[:count]), whole))
            pieces.append(whole[done:end])
            done = end
        return pieces

    def lacks(self, text: str) -> set[str]:
        return set(filter(self._lacks, set(text) - {" "}))

    def _lacks_character(self, character: str) -> bool:
        if character.isalpha():  # it is translated, so it need only be read
            return self.unk in self._encode("text", character)
        return self.decode(self._encode("text_target", character)) != character

    def _encode(self, side: str, text: str) -> list[int]:
        """Text never yields a special token but the unknown one."""
        with self._lock:
            encoded = self._tokenizer(
                **{side: text}, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
        return [self.unk if each in self._special else each for each in encoded.input_ids]

    def _frame(self, side: str) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before and after a text."""
        bare = self._tokenizer(**{side: "a"}, add_special_tokens=False).input_ids
        framed = self._tokenizer(**{side: "a"}).input_ids
        first = framed.index(bare[0])
        return framed[:first], framed[first + len(bare) :]
