"""The S-, T-, H-, D-, P- and A- lines of fairseq's commands, and the closing score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from knnmt.fairseq.decoder import Decoder, Output, hard_alignment, soft_alignment
from knnmt.models.fairseq.text import FairseqTokenizer
from knnmt.models.spec import Floats
from knnmt.text.dictionary import EOS, UNK, post_process


@dataclass(frozen=True)
class Printer:
    decoder: Decoder
    tokenizer: FairseqTokenizer
    remove_bpe: str | None
    alignment: str | None
    replacements: Mapping[str, str] | None  # --replace-unk: source word -> target word

    def source(self, ids: Sequence[int]) -> str:
        return self.tokenizer.task.source_dictionary.string(ids, self.remove_bpe)

    def target(self, ids: Sequence[int], escape_unk: bool = False) -> str:
        task = self.tokenizer.task
        return task.target_dictionary.string(ids, self.remove_bpe, escape_unk, task.hidden)

    def attention(self, outputs: Sequence[Sequence[Output]]) -> Iterator[Floats | None]:
        """For a whole batch at once, in order; None where nothing needs it."""
        flat = [output for found in outputs for output in found]
        needed = self.alignment or self.replacements is not None
        return iter(self.decoder.attention(flat) if needed else [None] * len(flat))

    def hypothesis(
        self, number: int, output: Output, attention: Floats | None, words: Sequence[str]
    ) -> tuple[str, str]:
        """Its lines, and its finished text. `words` is the source before the dictionary."""
        pairs = [] if attention is None else hard_alignment(output, attention, output.tokens[-1])
        replaces = self.replacements is not None and UNK in output.tokens
        text = self._replaced(output, pairs, words) if replaces else self.target(output.tokens)
        finished = self.tokenizer.target.decode(text)
        score = float(np.float32(output.score / math.log(2)))
        scores = " ".join(f"{each / math.log(2):.4f}" for each in output.token_scores)
        lines = f"H-{number}\t{score}\t{text}\nD-{number}\t{score}\t{finished}\n"
        lines += f"P-{number}\t{scores}\n"
        if attention is not None and self.alignment == "soft":
            lines += f"A-{number}\t{' '.join(map(','.join, soft_alignment(attention)))}\n"
        elif self.alignment:
            lines += f"A-{number}\t{' '.join(f'{source}-{target}' for source, target in pairs)}\n"
        return lines, finished

    def _replaced(self, output: Output, pairs: list[tuple[int, int]], words: Sequence[str]) -> str:
        task, replacements = self.tokenizer.task, self.replacements or {}
        aligned = {target: source - len(task.source_frame.before) for source, target in pairs}
        parts, start = [], 0
        for position, token in enumerate(output.tokens):
            if token == UNK and 0 <= aligned.get(position, -1) < len(words):
                word = words[aligned[position]]
                parts += [output.tokens[start:position], replacements.get(word, word)]
                start = position + 1
        texts = (
            part
            if isinstance(part, str)
            else task.target_dictionary.string(part, extra_symbols_to_ignore=task.hidden)
            for part in [*parts, output.tokens[start:]]
        )
        return post_process(" ".join(filter(None, texts)), self.remove_bpe)


@dataclass
class Scorer:
    """`bleu` is fairseq's own, on the tokens as they stand; `sacrebleu` and `chrf` are on text."""

    kind: str
    tokenizer: str = "13a"
    lowercase: bool = False
    hypotheses: list[str] = field(default_factory=list)
    references: list[str] = field(default_factory=list)

    def add(self, hypothesis: str, reference: str) -> None:
        self.hypotheses.append(hypothesis)
        self.references.append(reference)

    def add_ids(self, hypothesis: Sequence[int], reference: Sequence[int]) -> None:
        def words(ids: Sequence[int], unknown: str) -> str:
            body = ids[:-1] if ids and ids[-1] == EOS else ids
            return " ".join(unknown if token == UNK else str(token) for token in body)

        self.add(words(hypothesis, "<unk>"), words(reference, "<<unk>>"))

    def result(self) -> str:
        from sacrebleu import BLEU, CHRF

        if self.kind == "chrf":
            return CHRF().corpus_score(self.hypotheses, [self.references]).format()
        if self.kind == "sacrebleu":
            metric = BLEU(tokenize=self.tokenizer, lowercase=self.lowercase, force=True)
            return metric.corpus_score(self.hypotheses, [self.references]).format()
        # fairseq counts an empty sentence as its eos.
        hypotheses, references = (
            [text.strip() or "</s>" for text in texts]
            for texts in (self.hypotheses, self.references)
        )
        metric = BLEU(tokenize="none", smooth_method="none", force=True)
        bleu = metric.corpus_score(hypotheses, [references])
        precisions = "/".join(f"{precision:2.1f}" for precision in bleu.precisions)
        return (
            f"BLEU4 = {bleu.score:2.2f}, {precisions} (BP={bleu.bp:.3f}, ratio={bleu.ratio:.3f}, "
            f"syslen={bleu.sys_len}, reflen={bleu.ref_len})"
        )
