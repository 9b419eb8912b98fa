"""A fairseq model's text: the tokeniser, then subwords, then the dictionary."""

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from knnmt.errors import ModelError
from knnmt.models.fairseq.settings import Settings
from knnmt.models.fairseq.task import Task, find_file
from knnmt.text.bpe import Bpe
from knnmt.text.dictionary import EOS, SPECIAL_SYMBOLS, UNK, post_process
from knnmt.text.moses import Moses

# Starts a text that is the model's own symbols already. Binarised data needs it for the few
# sentences whose detokenised form would be split differently.
ALREADY_SPLIT = "\N{INVISIBLE SEPARATOR}"
_WORD_START = "▁"


class SentencePieces:
    """SentencePiece gives the pieces; their ids come from the dictionary."""

    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self._processor = SentencePieceProcessor(model_file=str(path))
        except OSError, RuntimeError:
            raise ModelError(f"{path} is missing or is not a SentencePiece model.") from None

    def encode(self, text: str) -> str:
        return " ".join(self._processor.encode(text, out_type=str))

    def decode(self, text: str) -> str:
        return post_process(text, "sentencepiece")


@dataclass(frozen=True)
class Pipeline:
    """One language's text to symbols with spaces between them, and back."""

    moses: Moses | None = None
    subwords: Bpe | SentencePieces | None = None

    def tokenize(self, text: str) -> str:
        return self.moses.encode(text) if self.moses else text

    def detokenize(self, text: str) -> str:
        return self.moses.decode(text) if self.moses else text

    def split(self, text: str) -> str:
        return self.subwords.encode(text) if self.subwords else text

    def join(self, text: str) -> str:
        return self.subwords.decode(text) if self.subwords else text

    def encode(self, text: str) -> str:
        return self.split(self.tokenize(text))

    def decode(self, text: str) -> str:
        return self.detokenize(self.join(text))


def read_pipelines(
    settings: Settings, folder: Path, source: str, target: str
) -> tuple[Pipeline, Pipeline]:
    """The source's and the target's, as `tokenizer` and `bpe` ask; the languages are for Moses."""

    def file(name: str) -> Path:
        if name not in settings:
            raise ModelError(f"bpe={settings['bpe']} needs {name}, the path of its file.")
        return find_file(settings[name], folder)

    subwords: Bpe | SentencePieces | None = None
    bpe, tokenizer = settings.get("bpe", "none"), settings.get("tokenizer", "none")
    if bpe in ("fastbpe", "subword_nmt"):
        subwords = Bpe.read(file("bpe_codes"), settings.get("bpe_separator", "@@"))
    elif bpe == "sentencepiece":
        subwords = SentencePieces(file("sentencepiece_model"))
    elif bpe != "none":
        raise ModelError(f"bpe={bpe} is not supported; use fastbpe, subword_nmt or sentencepiece.")
    if tokenizer in ("none", "space"):
        return Pipeline(None, subwords), Pipeline(None, subwords)
    if tokenizer != "moses":
        raise ModelError(f"tokenizer={tokenizer} is not supported; use moses or space.")
    style = not settings.get("moses_no_dash_splits"), not settings.get("moses_no_escape")
    return Pipeline(Moses(source, *style), subwords), Pipeline(Moses(target, *style), subwords)


class FairseqTokenizer:
    def __init__(self, task: Task, source: Pipeline, target: Pipeline) -> None:
        self.task, self.source, self.target = task, source, target
        self._separator = target.subwords.separator if isinstance(target.subwords, Bpe) else None

    def encode_sources(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.task.source_frame.around(self.source_ids(text)) for text in texts]

    def encode_targets(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.task.target_frame.around(self.target_ids(text)) for text in texts]

    def source_ids(self, text: str) -> list[int]:
        """As in binarised data: eos last, and no language token."""
        return self.task.source_dictionary.ids(_symbols(self.source, text))

    def target_ids(self, text: str) -> list[int]:
        dictionary, ids = self.task.target_dictionary, []
        reserved = self.task.hidden
        for symbol in _symbols(self.target, text).split():
            index = dictionary.indices.get(symbol, -1)
            ids += [index] if index >= UNK and index not in reserved else self._spell(symbol)
        return [*ids, EOS]

    def decode(self, ids: Sequence[int]) -> str:
        symbols = self.task.target_dictionary.string(ids, extra_symbols_to_ignore=self.task.hidden)
        return self.target.decode(symbols)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        # Detokenising decides the spaces, so each piece is looked for in the finished text. The
        # parts of an escape such as "&apos@@ ;" are not there: the next piece takes their text.
        dictionary, text = self.task.target_dictionary, self.decode(ids)
        pieces, position, slack = [], 0, 1
        for index in ids:
            bare = self._bare(dictionary.string([index], extra_symbols_to_ignore=self.task.hidden))
            found = text.find(bare, position, position + slack + len(bare)) if bare else -1
            end, slack = (position, slack + len(bare) + 1) if found < 0 else (found + len(bare), 1)
            pieces.append(text[position:end])
            position = end
        return [*pieces[:-1], pieces[-1] + text[position:]] if pieces else []

    def lacks(self, text: str) -> set[str]:
        """Letters need only be read: they are translated, whatever script the target has."""
        readable, writable = self._alphabets
        return {
            character
            for character in set(text) - {" "}
            if character not in readable or not (character in writable or character.isalpha())
        }

    @cached_property
    def _alphabets(self) -> list[set[str]]:
        return [
            set(self._bare(" ".join(dictionary.symbols[len(SPECIAL_SYMBOLS) :])))
            for dictionary in (self.task.source_dictionary, self.task.target_dictionary)
        ]

    def _bare(self, symbols: str) -> str:
        """The characters that these symbols write, without marks, escapes or spaces."""
        bare = self.target.join(symbols)
        if self.target.moses:
            bare = re.sub(r"&#?\w+;", lambda escape: html.unescape(escape[0]), bare)
            bare = bare.replace("@-@", "-")
        return bare.replace(" ", "")

    def _spell(self, symbol: str) -> list[int]:
        """A symbol that the dictionary lacks, as characters with ids past its end."""
        dictionary = self.task.target_dictionary
        if isinstance(self.target.subwords, SentencePieces):
            characters = symbol
        elif self._separator and symbol.endswith(self._separator):
            characters = symbol.removesuffix(self._separator)
        else:
            characters = f"{symbol} "
        return [
            dictionary.index(character)
            if character == _WORD_START and character in dictionary
            else len(dictionary) + ord(character)
            for character in characters
        ]


def _symbols(pipeline: Pipeline, text: str) -> str:
    if text.startswith(ALREADY_SPLIT):
        return text.removeprefix(ALREADY_SPLIT)
    return pipeline.encode(" ".join(text.split()))
