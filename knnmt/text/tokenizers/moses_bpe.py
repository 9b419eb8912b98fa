"""FSMT's text: Moses tokens, split by BPE into pieces that mark the ends of words."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from knnmt.text.bpe import END_OF_WORD, Bpe
from knnmt.text.moses import Moses
from knnmt.text.tokenizers.subwords import Subwords, SubwordTokenizer, in_id_order


class MosesSubwords(Subwords):
    """`normalize` makes punctuation plain, as the models' sources were in training."""

    def __init__(
        self,
        ids: Mapping[str, int],
        bpe: Bpe,
        language: str,
        normalize: bool = False,
        lower: bool = False,
    ) -> None:
        self.pieces = in_id_order(ids)
        self.unk = ids["<unk>"]
        self.special = {ids[name] for name in ("<s>", "<pad>", "</s>", "<unk>") if name in ids}
        self.moses = Moses(language)
        self._ids, self._bpe, self._language = ids, bpe, language
        self._normalize, self._lower = normalize, lower

    def split(self, text: str) -> list[int | str]:
        text = text.lower() if self._lower else text
        text = self._normalizer(text) if self._normalize and text else text
        parts: list[int | str] = []
        for word in self.moses.encode(text).split():
            *inner, last = self._bpe.split(word)
            parts += [self._ids.get(piece, piece) for piece in inner]
            parts.append(self._ids.get(last + END_OF_WORD, f"{last} "))
        return parts

    def spelling(self, token: int) -> bytes:
        return self.pieces[token].replace(END_OF_WORD, " ").encode()

    def keeps(self, character: str) -> bool:
        ids = self.encode(character)
        spelled = b"".join(map(self.spelling, ids)).decode()
        return self.unk not in ids and self.moses.decode(spelled) == character

    @cached_property
    def _normalizer(self) -> Callable[[str], str]:
        from sacremoses import MosesPunctNormalizer

        return MosesPunctNormalizer(
            self._language, pre_replace_unicode_punct=True, post_remove_control_chars=True
        ).normalize


class MosesTokenizer(SubwordTokenizer):
    _target: MosesSubwords

    def decode(self, ids: Sequence[int]) -> str:
        return self._target.moses.decode(super().decode(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """Moses decides the spaces from the whole sentence, so they are read off its result."""
        text, spelled = self.decode(ids), super().pieces(ids)
        pieces: list[str] = []
        end = 0
        for last, piece in enumerate(spelled):
            if not piece.endswith(" ") and last < len(ids) - 1:
                continue
            word = [each.strip() for each in spelled[len(pieces) : last + 1]]
            bare = "-" if word == ["@-@"] else self._target.moses.decode("".join(word))
            if bare != "".join(word):  # an escape, such as &quot;
                word = [*[""] * (len(word) - 1), bare]
            space = " " if bare and text.startswith(" ", end) else ""
            pieces += [space + word[0], *word[1:]]
            end += len(space + bare)
        return pieces

    def _encode_target(self, text: str) -> list[int]:
        """No marker: Moses would cut the word at it. Unknown pieces are spelled out instead."""
        ids: list[int] = []
        for part in self._target.split(text):
            ids += [part] if isinstance(part, int) else [self._size + ord(each) for each in part]
        return ids
