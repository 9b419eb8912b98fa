"""Subwords through the tokenizers library."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path

from tokenizers import Encoding, Tokenizer, decoders, models, pre_tokenizers

from knnmt.models.repository import damaged
from knnmt.text.tokenizers.subwords import Subwords

# Byte-level BPE writes a printable byte as that character, and the others from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {0x100 + rank: byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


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

    def split(self, text: str) -> list[int | str]:
        if not self._byte_level:
            text = " ".join(text.split())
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


def _byte_level(vocabulary: Path, merges: Path) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    tokenizer.add_special_tokens([each for each in special if each in tokenizer.get_vocab()])
    return tokenizer
