"""M2M-100 and NLLB: one pre-norm network, with a language token before each side's text."""

from knnmt.models.assembly import assemble
from knnmt.models.bart_layout import read_spec, special_tokens
from knnmt.models.languages import language_token, require_both
from knnmt.models.model import Model
from knnmt.models.positions import fairseq_sinusoids
from knnmt.models.repository import Config, Repository
from knnmt.text.tokenizers.sentence_piece import SentencePieceSubwords
from knnmt.text.tokenizers.subwords import Subwords, SubwordTokenizer
from knnmt.text.tokenizers.tokenizer_json import JsonSubwords

# M2M-100's files do not hold its language tokens. Their ids follow vocab.json's, in this order.
_CODES = {
    "m2m100": "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga "
    "gd gl gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml "
    "mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn "
    "tr uk ur uz vi wo xh yi yo zh zu",
    "wmt21": "en ha is ja cs ru zh de",
}


def load(repository: Repository, source: str | None, target: str | None) -> Model:
    source, target = require_both(repository.name, source, target)
    settings = repository.settings("tokenizer_config.json")
    subwords: Subwords
    if repository.tokenizer_class.startswith("Nllb"):
        subwords = JsonSubwords(repository.require("tokenizer.json"))
        codes = subwords.special_tokens("([a-z]{3}_[A-Z][a-z]{3})")
    else:
        subwords = _m2m_subwords(repository, _CODES[settings.get("language_codes", "m2m100")])
        codes = subwords.special_tokens("__(.+)__")
    source, source_token = language_token(repository.name, source, codes)
    target, target_token = language_token(repository.name, target, codes)

    spec = read_spec(repository, pre_norm=True, sinusoids=fairseq_sinusoids)
    tokens = special_tokens(repository, subwords.unk, forced=(target_token,))
    if settings.get("legacy_behaviour"):  # NLLB fine-tuned with the language after eos
        tokenizer = SubwordTokenizer(subwords, subwords, tokens, spec, suffix=[source_token])
    else:
        tokenizer = SubwordTokenizer(subwords, subwords, tokens, spec, prefix=[source_token])
    return assemble(repository, (source, target), spec, tokenizer, tokens)


def _m2m_subwords(repository: Repository, codes: str) -> Subwords:
    ids = Config(repository.require("vocab.json"))
    ids.update({f"__{code}__": token for token, code in enumerate(codes.split(), len(ids))})
    path = repository.require("sentencepiece.bpe.model")
    return SentencePieceSubwords(path, lambda _: ids, repository.added_tokens())
