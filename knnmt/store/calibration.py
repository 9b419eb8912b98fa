"""Chooses a store's mixing rule with no development set.

The rule learns from three kinds of query: the store's own pairs, each held out of its neighbours;
a few of them not held out, which show that a very close match is right; and general text, on which
the store has nothing to offer.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from numpy.typing import ArrayLike

from knnmt.domain import Domain
from knnmt.engine import Engine, Force
from knnmt.memory import Memory, Shard
from knnmt.models.languages import primary
from knnmt.probes import probe_keys, probe_pairs, sentences
from knnmt.rule import Rule
from knnmt.store.fitting import Examples, fit

CALIBRATION_PAIRS = 800

_NEIGHBORS = 16
_PROBE_LANGUAGE = "en"  # whatever the source: probes in its own language gave no better rule
_FEWEST_TOKENS = 3000  # held out; with fewer, the cautious rule does better than a fitted one
_HELD_OUT_PER_EXACT_MATCH = 25
# How much a token of general text counts against the neighbours, beside one of the store's own. One
# changed token can cost a whole sentence, so only text of the store's kind gets the second.
_FAR_WEIGHT, _FAR_WEIGHT_WITHIN = 8, 0.1
_BOLDNESS = 1.0  # added to the logit of λ there: BLEU prefers a larger λ than likelihood does
# Similar targets get the same mistakes in their made-up sources, so among synthetic pairs the
# nearest neighbour is right more often than it is for real input. Such a store gets no boldness,
# and this is taken from the logit of its sharpness.
_SYNTHETIC_SOFTENING = 1.5
# A close neighbour's distance, as a share of the keys' variance.
_SCALE_SHARE = 0.125
_SCALE_SENTENCES = 12
# How much each feature, by its place in csrc/retrieval/mixing.h, counts against the neighbours.
_DOUBTS = {
    0: 1.9,  # the nearest key is remote
    1: 0.7,  # so is the second: a neighbour that has no support may win for want of rivals
    9: 2.3,  # the model is confident
    11: 0.3,  # the sentence has been remote so far
    13: 3.0,  # it has only begun, and keys are close there whatever the source goes on to say
}
_TRUST, _SHARPNESS = 2.4, -3.0  # before their sigmoids


class HeldOut(NamedTuple):
    source: Sequence[int]
    target: Sequence[int]
    exclude: Sequence[int]  # this pair and its duplicates
    synthetic: bool = False


def calibrate(
    engine: Engine, shards: Sequence[Shard], removed: ArrayLike, held_out: Sequence[HeldOut]
) -> Rule:
    general = sentences(_PROBE_LANGUAGE)
    # From the model alone, so that a store of any size, even of none, gets the same.
    variance = float(probe_keys(engine, general[:_SCALE_SENTENCES]).var(axis=0).sum())
    rule = cautious_rule(max(variance * _SCALE_SHARE, 1e-12))
    if sum(len(each.target) for each in held_out) < _FEWEST_TOKENS:
        return rule
    memory = Memory(shards, rule, removed)

    def examples(pairs: Sequence[HeldOut]) -> Examples:
        requests = (Force(s, t, memory=memory, scores=True, exclude=x) for s, t, x, _ in pairs)
        return Examples.of(list(engine.run(requests)), [each.target for each in pairs], rule)

    matched = [each._replace(exclude=()) for each in held_out[::_HELD_OUT_PER_EXACT_MATCH]]
    near = examples([*held_out, *matched])
    probes = [HeldOut(*pair, exclude=()) for pair in probe_pairs(engine, general)]
    far = examples(probes)
    if len(near.features) < _FEWEST_TOKENS or not len(far.features):
        return rule
    synthetic = sum(each.synthetic for each in held_out) / len(held_out)
    careful = _shifted(fit(rule, near, far, _FAR_WEIGHT), 0, synthetic)
    if primary(engine.model.source) != _PROBE_LANGUAGE:  # all its text is unlike the probes
        return careful
    domain = Domain.fit(*([each.source for each in pairs] for pairs in (held_out, probes)))
    bold = _shifted(fit(rule, near, far, _FAR_WEIGHT_WITHIN), _BOLDNESS, synthetic)
    return replace(careful, domain=domain, within=bold)


def _shifted(rule: Rule, boldness: float, synthetic: float) -> Rule:
    """`synthetic` is the share of such pairs among those that the rule was fitted on."""
    output = rule.output.copy()
    output[:, -1] += boldness * (1 - synthetic), -_SYNTHETIC_SOFTENING * synthetic
    return replace(rule, output=output)


def cautious_rule(scale: float) -> Rule:
    """Trusts the neighbours as far as they are close and the model is unsure."""
    rule = Rule(_NEIGHBORS, scale)
    # One hidden unit sums the doubts, with a bias of 10 that keeps it above zero.
    rule.hidden[0, [*_DOUBTS, -1]] = *_DOUBTS.values(), 10
    rule.output[0, [0, -1]] = -1, 10 + _TRUST
    rule.output[1, -1] = _SHARPNESS
    return rule
