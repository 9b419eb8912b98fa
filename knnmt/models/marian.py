"""Marian, the format of the Opus-MT models: post-norm, with a SentencePiece model for each side."""

from collections.abc import Mapping

from knnmt.languages import language_tag
from knnmt.models.assembly import assemble
from knnmt.models.bart_layout import read_spec, special_tokens
from knnmt.models.languages import choose_pair, find_code, language_token, primary, require_both
from knnmt.models.model import Model
from knnmt.models.positions import marian_sinusoids
from knnmt.models.repository import Config, Repository
from knnmt.text.tokenizers.sentence_piece import SentencePieceSubwords
from knnmt.text.tokenizers.subwords import SubwordTokenizer


def load(repository: Repository, source: str | None, target: str | None) -> Model:
    settings = repository.settings("tokenizer_config.json")
    source_ids = target_ids = Config(repository.require("vocab.json"))
    if settings.get("separate_vocabs"):
        target_ids = Config(repository.require("target_vocab.json"))
    added = repository.added_tokens()
    reader = SentencePieceSubwords(repository.require("source.spm"), lambda _: source_ids, added)
    writer = SentencePieceSubwords(
        repository.require("target.spm"),
        lambda _: target_ids,
        added if target_ids is source_ids else None,
    )
    languages, prefix = _task(
        repository.name, settings, reader.special_tokens(">>(.+)<<"), source, target
    )
    spec = read_spec(repository, pre_norm=False, sinusoids=marian_sinusoids)
    tokens = special_tokens(repository, writer.unk)
    tokenizer = SubwordTokenizer(reader, writer, tokens, spec, prefix=prefix)
    return assemble(repository, languages, spec, tokenizer, tokens)


def _task(
    model: str,
    settings: Mapping[str, str | None],
    codes: Mapping[str, int],
    source: str | None,
    target: str | None,
) -> tuple[tuple[str, str], list[int]]:
    """The languages, and the token that chooses the target in a model that has several."""
    own_source = _one_language(settings.get("source_lang"))
    own_target = _one_language(settings.get("target_lang"))
    source, target = require_both(model, source or own_source, target or own_target)
    prefix = []
    if codes and (own_target != primary(target) or find_code(target, codes)):
        target, token = language_token(model, target, codes)
        own_target, prefix = target, [token]
    pair = own_source or primary(source), own_target or primary(target)
    return choose_pair(model, source, target, [pair]), prefix


def _one_language(declared: str | None) -> str | None:
    """None for a group, such as ROMANCE, gmw, mul or de+nl, whose members the files do not list."""
    if not declared or declared == "mul" or "+" in declared:
        return None
    language = primary(declared)
    return language if len(language) == 2 or language_tag(language) == language else None
