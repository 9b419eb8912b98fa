"""fairseq's search in plain Python, over a transformers model's log-probabilities."""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

import torch

from knnmt import reference

PAD, EOS, UNK = 0, 1, 2  # of the tiny T5, whose start token is its padding
BEYOND = 3  # columns for tokens that only a store can write


@dataclass
class Scorer:
    """An ensemble of networks, each with `bias` added to its logits, and perhaps a store."""

    networks: list
    bias: torch.Tensor
    keys: torch.Tensor | None = None
    values: torch.Tensor | None = None

    def __call__(self, source, histories, options):
        """Log-probabilities [histories, vocabulary + BEYOND] of the next token."""
        vocabulary, length = len(self.bias), len(histories[0]) + 1
        targets = [[t if t < vocabulary else UNK for t in each] + [EOS] for each in histories]
        keys, probs = [], []
        for network in self.networks:
            own, log_probs = reference.force(network, [source] * len(targets), targets, scores=True)
            keys.append(own[length - 1 :: length])
            logits = log_probs[length - 1 :: length].double() + self.bias
            probs.append((logits / options.temperature).softmax(-1))
        log_probs = torch.nn.functional.pad(torch.stack(probs).mean(0), (0, BEYOND)).log()
        if self.keys is None:
            return log_probs
        distances = (keys[0][:, None].double() - self.keys).square().sum(-1)
        distances, entries = distances.topk(options.k, largest=False)
        rule = options.knn_temperature, options.knn_weight
        return reference.mix(distances, self.values[entries], log_probs, *rule)


@dataclass
class Path:
    tokens: list = field(default_factory=list)
    sums: list = field(default_factory=lambda: [0.0])

    def then(self, token, total):
        return Path([*self.tokens, token], [*self.sums, total])


def edited(log_probs, tokens, request):
    """Bans and penalties, with no renormalising."""
    options, step, row = request.options, len(tokens), log_probs.clone()
    row[UNK] -= options.unk_penalty
    if request.free_eos:
        row[EOS] = 0
    if step >= options.max_length or step < len(request.prefix):
        token = EOS if step >= options.max_length else request.prefix[step]
        return torch.where(torch.arange(len(row)) == token, row.clamp(min=-1e4), -inf)
    row[[PAD, *request.banned]] = -inf
    if step < options.min_length:
        row[EOS] = -inf
    if n := options.no_repeat_ngram:
        past = [PAD, *tokens]
        for first in range(len(past) - n + 1):
            if past[first : first + n - 1] == past[len(past) - n + 1 :]:
                row[past[first + n - 1]] = -inf
    return row


def candidates(live, rows, options):
    """Twice the beam: each group's best, interleaved. Plain beam search is one group."""
    groups, listed, ranked = options.diverse_groups, Counter(), []
    for group in range(groups):
        own = []
        for path, row in list(zip(live, rows, strict=True))[group::groups]:
            for rank, token in enumerate(row.argsort(descending=True, stable=True).tolist(), 1):
                penalty = options.diverse_strength * listed[token]
                penalty += options.diversity_rate * rank if path.tokens else 0
                own.append((path.sums[-1] + float(row[token]) - penalty, token, path))
        ranked.append(sorted(own, key=lambda each: -each[0])[: 2 * options.beam // groups])
        listed.update(token for total, token, _ in ranked[-1] if total > -inf)
    return [each for place in zip(*ranked, strict=True) for each in place]


def pruned(ranked, options, to_beat):
    """What knnmt's shortcuts leave of the candidates."""
    kept = {}
    for total, token, path in ranked[: options.beam]:
        if token != EOS and total / (len(path.tokens) + 3) <= to_beat:
            continue
        ending = id(path) if token == EOS else (*path.tokens[-1:], token)
        going_on = sum(last != EOS for _, last, _ in kept.values())
        if total >= ranked[0][0] - 2.75 * (1 - going_on / (options.beam + 0.5)):
            kept.setdefault(ending, (total, token, path))
    return list(kept.values())


def beam_search(scorer, request, shortcuts=False):
    """The n-best list, as (score, path)."""
    options = request.options
    live, finished, to_beat = [Path()] * options.diverse_groups, [], -inf
    while live and len(finished) < options.beam:
        log_probs = scorer(request.source, [path.tokens for path in live], options)
        rows = [
            edited(row, path.tokens, request) for row, path in zip(log_probs, live, strict=True)
        ]
        ranked, live = candidates(live, rows, options), []
        total, token, path = ranked[0]
        if token == EOS:
            to_beat = max(to_beat, total / (len(path.tokens) + 1))
        for rank, (total, token, path) in enumerate(
            pruned(ranked, options, to_beat) if shortcuts else ranked
        ):
            if total == -inf:
                continue
            if token != EOS:
                live.append(path.then(token, total))
            elif rank < options.beam:
                finished.append(path.then(token, total))
        live = live[: options.beam]
    scores = [path.sums[-1] / len(path.tokens) ** options.length_penalty for path in finished]
    best = sorted(zip(scores[: options.beam], finished, strict=False), key=lambda each: -each[0])
    return best[: options.nbest]


def sample_chances(scorer, request, path=None, chance=1.0):
    """Every sample that can be drawn, as {tokens: (its probability, its summed score)}."""
    options, path = request.options, path or Path()
    if path.tokens[-1:] == [EOS]:
        return {tuple(path.tokens): (chance, path.sums[-1])}
    row = edited(scorer(request.source, [path.tokens], options)[0], path.tokens, request)
    scores, tokens = row.sort(descending=True)
    kept = int((scores > -inf).sum())
    if options.top_p:
        kept = min(kept, int((scores.exp().cumsum(0) < options.top_p).sum()) + 1)
    elif options.top_k:
        kept = min(kept, options.top_k)
    chances = {}
    for token, share in zip(tokens.tolist(), scores[:kept].softmax(0).tolist(), strict=False):
        longer = path.then(token, path.sums[-1] + float(row[token]))
        chances |= sample_chances(scorer, request, longer, chance * share)
    return chances
