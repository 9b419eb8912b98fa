"""One language's words: how its text splits into them, and how each is usually written."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import regex

from knnmt.text.bpe import END_OF_WORD, Bpe

PAD, START, EOS, UNK, RARE = range(5)  # RARE stands for a word that is copied, not translated
SPECIALS = RARE + 1
GLUE = "￭"  # on a token's side that touches its neighbour

_LETTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}]]"
_WORDLY, _DIGIT = regex.compile(r"[\p{L}\p{M}\p{N}]"), regex.compile(r"\d")
_TOKEN = regex.compile(
    rf"(?P<word>{_LETTER}++(?:(?:[-_]|(?<=\d)[.,:](?=\d)){_LETTER}++)*+)"
    rf"(?:(?P<apostrophe>['’])(?P<after>{_LETTER}++))?|[^\s{GLUE}]",
    regex.V1,
)


def split(text: str) -> list[str]:
    """Words and marks as written. Marks carry the glue, so a word is the same token anywhere."""
    text = unicodedata.normalize("NFC", text)
    tokens: list[str] = []
    for match in _TOKEN.finditer(text):
        word, apostrophe, after = match.groups()
        if not word:
            start, end = match.span()
            left = text[start - 1 : start].strip() and not (tokens and tokens[-1][-1] == GLUE)
            right = _WORDLY.match(text, end)
            tokens.append(GLUE * bool(left) + match[0] + GLUE * bool(right))
        elif not apostrophe:
            tokens.append(word)
        elif len(word) <= len(after):  # the shorter side is the clitic: l'homme, man's
            tokens += word + apostrophe + GLUE, after
        else:
            tokens += word, GLUE + apostrophe + after
    return tokens


def spaced(tokens: Iterable[str]) -> Iterator[str]:
    """Each token as the text that it adds. An empty one adds nothing."""
    glued = True
    for token in tokens:
        yield " " * bool(token and not glued and token[0] != GLUE) + token.strip(GLUE)
        glued = token[-1] == GLUE if token else glued


def fold(token: str) -> str:
    return unicodedata.normalize("NFC", token).lower().replace("’", "'")


@dataclass(frozen=True)
class Vocabulary:
    """Ids count from SPECIALS, commonest first. The model sees no case."""

    language: str
    forms: Sequence[str]  # as each is most often written within a sentence
    counts: Sequence[int]
    merges: Sequence[Sequence[str]] = ()  # of byte-pair encoding; none for whole words
    # By two words with a space between: how the first is written there, if not as usual.
    exceptions: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return SPECIALS + len(self.forms)

    @cached_property
    def words(self) -> list[str]:
        return [fold(form) for form in self.forms]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: place for place, word in enumerate(self.words, SPECIALS)}

    @cached_property
    def _bpe(self) -> Bpe:
        return Bpe((left, right) for left, right in self.merges)

    def pieces(self, token: str) -> list[str]:
        """A token's subwords, as written."""
        if not self.merges or GLUE in token or _DIGIT.search(token):
            return [token]
        if len(folded := fold(token)) != len(token):
            return [token]
        pieces, start = [], 0
        for piece in self._bpe.split(folded):
            end = start + len(piece)
            pieces.append(token[start:end] + GLUE * (end < len(token)))
            start = end
        return pieces

    def tokens(self, text: str) -> list[str]:
        return [piece for token in split(text) for piece in self.pieces(token)]

    def id(self, token: str) -> int:
        return self.ids.get(fold(token), RARE)

    def encode(self, text: str) -> list[int]:
        return [self.id(token) for token in self.tokens(text)]

    def form(self, token: int, following: int = EOS) -> str:
        usual = self.forms[token - SPECIALS] if token >= SPECIALS else ""
        if not SPECIALS <= following < len(self):
            return usual
        return self.exceptions.get(f"{fold(usual)} {self.words[following - SPECIALS]}", usual)


def learn_vocabulary(
    language: str,
    inner: Counter[str],
    first: Counter[str],
    size: int,
    least: int,
    merges: int,
    numerals: bool,
) -> Vocabulary:
    """From the counts of tokens within sentences and at their starts, whose case says little.

    It has at most `size` tokens, each seen `least` times, and none with a digit unless `numerals`.
    """
    splitter = Vocabulary(language, (), (), _learn_merges(inner + first, merges) if merges else ())
    counts: Counter[str] = Counter()
    written: Counter[str] = Counter()
    for tokens, is_first in (inner, False), (first, True):
        for token, count in tokens.items():
            for piece in splitter.pieces(token) if numerals or not _DIGIT.search(token) else ():
                counts[fold(piece)] += count
                written[piece.lower() if is_first else piece] += 0 if is_first else count
    usual = {fold(form): form for form, _ in reversed(written.most_common())}
    kept = [(word, count) for word, count in counts.most_common(size) if count >= least]
    forms = [usual[word] for word, _ in kept]
    return Vocabulary(language, forms, [count for _, count in kept], splitter.merges)


def _learn_merges(counts: Mapping[str, int], merges: int) -> list[list[str]]:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    words = [(fold(token), count) for token, count in counts.items() if GLUE not in token]
    symbols = {each for word, _ in words for each in [*word, word[-1] + END_OF_WORD]}
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # Symbols listed in advance get fixed ids, so that ties fall the same way on every run.
    trainer = trainers.BpeTrainer(
        vocab_size=len(symbols) + merges,
        min_frequency=2,
        special_tokens=sorted(symbols),
        end_of_word_suffix=END_OF_WORD,
        show_progress=False,
    )
    texts = (
        f"{word} " * min(count - done, 10_000)
        for word, count in words
        for done in range(0, count, 10_000)
    )
    tokenizer.train_from_iterator(texts, trainer)
    return json.loads(tokenizer.to_str())["model"]["merges"]
