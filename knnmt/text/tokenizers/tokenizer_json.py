"""Subwords through the tokenizers library."""

import json
import unicodedata
from functools import cached_property
from itertools import chain
from pathlib import Path

from tokenizers import Encoding, Tokenizer, decoders, models, pre_tokenizers

from knnmt.models.repository import damaged
from knnmt.text.tokenizers.subwords import Subwords

# Byte-level BPE writes a printable byte as that character, and the others from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {0x100 + rank: byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_MOST_WORDS, _LONGEST_WORD = 1 << 15, 40  # whose ids are remembered


class JsonSubwords(Subwords):
    """`path` is a tokenizer.json, or the vocab.json of a byte-level BPE with these `merges`."""

    def __init__(self, path: Path, merges: Path | None = None) -> None:
        try:
            tokenizer = _byte_level(path, merges) if merges else Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(path, error) from error
        self._tokenizer = tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # that is, read them as text
        added = tokenizer.get_added_tokens_decoder()
        size = max([tokenizer.get_vocab_size(False), *(token + 1 for token in added)])
        self.pieces = [tokenizer.id_to_token(token) or "" for token in range(size)]
        self.special = {token for token, entry in added.items() if entry.special}
        unk = tokenizer.token_to_id("<unk>")
        if unk is None:
            raise damaged(path, "it has no <unk> token")
        self.unk = unk
        self._byte_level = isinstance(tokenizer.decoder, decoders.ByteLevel)
        # An added word is cut out of the text first, which changes the spaces around it.
        self._by_word = added.keys() == self.special and _parts_words(tokenizer)
        self._known: dict[str, list[int | str]] = {}

    def split(self, text: str) -> list[int | str]:
        if self._byte_level:
            return self._split(text)
        words = text.split()
        if not (self._by_word and _keeps_its_words(text)):
            return self._split(" ".join(words))
        known = self._known.get
        return list(chain.from_iterable([known(word) or self._learn(word) for word in words]))

    def _learn(self, word: str) -> list[int | str]:
        """The library takes several times as long for a word as looking it up does."""
        parts = self._split(word)
        if len(self._known) >= _MOST_WORDS:
            self._known.clear()
        if len(word) <= _LONGEST_WORD:
            self._known[word] = parts
        return parts

    def _split(self, text: str) -> list[int | str]:
        encoding: Encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids = encoding.ids
        if self.special.isdisjoint(ids):
            return list(ids)
        if not self.special.isdisjoint({*ids} - {self.unk}) or "<unk>" in text:
            encoding = self._without_special.encode(text, add_special_tokens=False)
        return [
            text[start:end] if token == self.unk else token
            for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        ]

    def spelling(self, token: int) -> bytes:
        if self._byte_level:
            return self.pieces[token].translate(_BYTES).encode("latin-1", errors="replace")
        return super().spelling(token)

    @cached_property
    def _without_special(self) -> Tokenizer:
        """A unigram model finds "</s>" in text like any other piece, unless it is renamed.

        Few texts need this, and it takes as long as loading did.
        """
        description = json.loads(self._tokenizer.to_str())
        if description["model"]["type"] != "Unigram":
            return self._tokenizer
        for token, entry in enumerate(description["model"]["vocab"]):
            if token in self.special:
                entry[0] = f" {token}"  # no word holds a space
        for entry in description["added_tokens"]:
            if entry["special"]:
                entry["content"] = f" {entry['id']}"
        tokenizer = Tokenizer.from_str(json.dumps(description))
        tokenizer.encode_special_tokens = True
        return tokenizer


def _parts_words(tokenizer: Tokenizer) -> bool:
    """Whether the model is given one word at a time, and the first like any other."""
    if tokenizer.pre_tokenizer is None:
        return False
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str("a a")] == ["▁a", "▁a"]


def _keeps_its_words(text: str) -> bool:
    """Whether SentencePiece's normalisation leaves the spaces as they are."""
    plain = text.isprintable() and "▁" not in text and "\ufffd" not in text
    return plain and unicodedata.is_normalized("NFKC", text)


def _byte_level(vocabulary: Path, merges: Path) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.add_special_tokens([each for each in special if each in tokenizer.get_vocab()])
    return tokenizer
