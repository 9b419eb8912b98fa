"""BART: post-norm, learned positions and byte-level BPE."""

from knnmt.models.assembly import assemble
from knnmt.models.bart_layout import read_spec, special_tokens
from knnmt.models.languages import primary
from knnmt.models.model import Model
from knnmt.models.repository import Repository
from knnmt.text.tokenizers.subwords import SubwordTokenizer
from knnmt.text.tokenizers.tokenizer_json import JsonSubwords


def load(repository: Repository, source: str | None, target: str | None) -> Model:
    path = repository.require("tokenizer.json", "vocab.json")
    merges = repository.require("merges.txt") if path.name == "vocab.json" else None
    subwords = JsonSubwords(path, merges)
    spec = read_spec(repository, pre_norm=False)
    forced = repository.generation.get("forced_bos_token_id")
    tokens = special_tokens(repository, subwords.unk, () if forced is None else (forced,))
    # Forced or not, <s> opened every text that the model was trained on.
    bos = [repository.config["bos_token_id"]]
    tokenizer = SubwordTokenizer(
        subwords, subwords, tokens, spec, prefix=bos, opening=tokens.forced or bos
    )
    # A checkpoint does not say what it was fine-tuned for; BART itself is English.
    languages = primary(source or "en"), primary(target or "en")
    return assemble(repository, languages, spec, tokenizer, tokens)
