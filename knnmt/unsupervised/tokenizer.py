"""Text to a trained model's ids and back. Words that it does not know are copied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

from knnmt.text.tokenizers.subwords import require_characters
from knnmt.unsupervised.vocabulary import EOS, GLUE, RARE, Vocabulary, spaced


@dataclass(frozen=True)
class WordTokenizer:
    """A `Tokenizer`. Given a `sentence`, it writes translations of it, with its case and words."""

    source: Vocabulary
    target: Vocabulary
    sentence: str | None = None

    @property
    def vocabulary(self) -> str:
        return repr([(each.forms, each.merges) for each in (self.source, self.target)])

    def translating(self, sentence: str) -> WordTokenizer:
        return replace(self, sentence=sentence)

    def encode_sources(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.source.encode(require_characters(text)), EOS] for text in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self._encode_target(require_characters(text)), EOS] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.pieces(ids)).strip(" ")

    def pieces(self, ids: Sequence[int]) -> list[str]:
        size = len(self.target)
        groups = [
            [self.target.form(each, after) if each < size else _spelled(ids, place, size)]
            for place, (each, after) in enumerate(pairwise([*ids, EOS]))
        ]
        if self.sentence is None:
            groups = [["…"] if id == RARE else each for id, each in zip(ids, groups, strict=True)]
        elif ids:
            self._copy_unknown(self.source.tokens(self.sentence), ids, groups)
        texts = spaced(token for group in groups for token in group)
        return self._cased(["".join(next(texts) for _ in group) for group in groups])

    def lacks(self, text: str) -> set[str]:
        return {GLUE}.intersection(text)

    def _encode_target(self, text: str) -> list[int]:
        """A store writes an unknown word letter by letter, with ids beyond the vocabulary."""
        ids, tokens = [], self.target.tokens(text)
        _, *pieces = spaced(["first", *tokens])  # so that the first word has its space too
        for token, piece in zip(tokens, pieces, strict=True):
            if (known := self.target.id(token)) != RARE:
                ids.append(known)
            else:
                letters = piece + GLUE * token.endswith(GLUE)
                ids += [len(self.target) + ord(letter) for letter in letters]
        return ids

    def _copy_unknown(self, tokens: list[str], ids: Sequence[int], groups: list[list[str]]) -> None:
        """Each goes where the model left room for it, or else where it stood in the source."""
        unknown = [place for place, token in enumerate(tokens) if self.source.id(token) == RARE]
        room = [place for place, each in enumerate(ids) if each == RARE]
        scale = (len(ids) - (ids[-1] == EOS)) / max(len(tokens), 1)
        # What a store has spelled out is its translation of such words.
        is_spelled = any(each >= len(self.target) for each in ids)
        while unknown and room:
            # Whichever list is longer may pass over as many as it has to spare.
            spare = len(unknown) - len(room)
            choices = product(unknown[: max(spare, 0) + 1], room[: max(-spare, 0) + 1])
            origin, place = min(choices, key=lambda each: abs(each[0] * scale - each[1]))
            groups[place].insert(0, tokens[origin])
            unknown.remove(origin)
            room.remove(place)
        for origin in reversed([] if is_spelled else unknown):
            groups[min(round(origin * scale), len(ids) - 1)].insert(0, tokens[origin])

    def _cased(self, pieces: list[str]) -> list[str]:
        letters = [each for each in self.sentence or "" if each.isupper() or each.islower()]
        if len(letters) > 3 and all(map(str.isupper, letters)):
            return [piece.upper() for piece in pieces]
        if letters and letters[0].islower():
            return pieces
        for place, piece in enumerate(pieces):
            if any(map(str.isalnum, piece)):
                start = next(i for i, each in enumerate(piece) if each.isalnum())
                if piece.islower():  # not iPhone
                    pieces[place] = piece[:start] + piece[start].title() + piece[start + 1 :]
                break
        return pieces


def _spelled(ids: Sequence[int], place: int, size: int) -> str:
    """A letter beyond the vocabulary as a token: glued to what is before, and to more letters."""
    letter, is_last = chr(ids[place] - size), place + 1 == len(ids) or ids[place + 1] < size
    return GLUE + letter + GLUE * (not is_last)
