"""FSMT, the WMT19 models ported from fairseq: post-norm, with Moses and BPE for text."""

from knnmt.models.assembly import assemble
from knnmt.models.bart_layout import read_spec, special_tokens
from knnmt.models.languages import choose_pair
from knnmt.models.model import Model
from knnmt.models.positions import fairseq_sinusoids
from knnmt.models.repository import Config, Repository
from knnmt.text.bpe import Bpe, read_model_lines
from knnmt.text.tokenizers.moses_bpe import MosesSubwords, MosesTokenizer


def load(repository: Repository, source: str | None, target: str | None) -> Model:
    languages = choose_pair(repository.name, source, target, [tuple(repository.config["langs"])])
    rows = [line.split() for _, line in read_model_lines(repository.require("merges.txt"))]
    bpe = Bpe((row[0], row[1]) for row in rows if len(row) > 1)
    lower = bool(repository.settings("tokenizer_config.json").get("do_lower_case"))
    source_ids = Config(repository.require("vocab-src.json"))
    target_ids = Config(repository.require("vocab-tgt.json"))
    reader = MosesSubwords(source_ids, bpe, languages[0], normalize=True, lower=lower)
    writer = MosesSubwords(target_ids, bpe, languages[1])
    spec = read_spec(repository, pre_norm=False, sinusoids=fairseq_sinusoids)
    tokens = special_tokens(repository, writer.unk)
    tokenizer = MosesTokenizer(reader, writer, tokens, spec)
    return assemble(repository, languages, spec, tokenizer, tokens)
