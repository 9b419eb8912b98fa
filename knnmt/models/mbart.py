"""mBART and mBART-50: pre-norm BART with language tokens, which the two place differently."""

from knnmt.models.assembly import assemble
from knnmt.models.bart_layout import read_spec, special_tokens
from knnmt.models.languages import language_token, require_both
from knnmt.models.model import Model
from knnmt.models.repository import Repository
from knnmt.text.tokenizers.sentence_piece import SentencePieceSubwords
from knnmt.text.tokenizers.subwords import Subwords, SubwordTokenizer
from knnmt.text.tokenizers.tokenizer_json import JsonSubwords

# In the order of their ids, which follow the last piece's. The first mBART has the first 25.
_CODES = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT "
    "lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL "
    "hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN "
    "th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)


def load(repository: Repository, source: str | None, target: str | None) -> Model:
    source, target = require_both(repository.name, source, target)
    fifty = repository.tokenizer_class.startswith("MBart50")
    subwords = _subwords(repository, _CODES.split()[: None if fifty else 25])
    codes = subwords.special_tokens("([a-z]{2}_[A-Z]{2})")
    source, source_token = language_token(repository.name, source, codes)
    # A checkpoint that starts with a language token was fine-tuned for that language alone.
    start = repository.generation.get("decoder_start_token_id")
    targets = {code: token for code, token in codes.items() if token == start} or codes
    target, target_token = language_token(repository.name, target, targets)

    spec = read_spec(repository, pre_norm=True)
    if fifty:
        tokens = special_tokens(repository, subwords.unk, forced=(target_token,))
        tokenizer = SubwordTokenizer(subwords, subwords, tokens, spec, prefix=[source_token])
    else:
        tokens = special_tokens(repository, subwords.unk, start=target_token)
        tokenizer = SubwordTokenizer(subwords, subwords, tokens, spec, suffix=[source_token])
    return assemble(repository, (source, target), spec, tokenizer, tokens)


def _subwords(repository: Repository, codes: list[str]) -> Subwords:
    path = repository.require("tokenizer.json", "sentencepiece.bpe.model")
    if path.suffix == ".json":
        return JsonSubwords(path)

    def number(own: list[str]) -> dict[str, int]:
        """fairseq's four special tokens take the place of SentencePiece's three."""
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *own[3:], *codes]
        return {piece: token for token, piece in enumerate(pieces)}

    return SentencePieceSubwords(path, number, repository.added_tokens())
