"""The native search against fairseq's rules, as search_oracle.py states them."""

import random
import re
from collections import Counter
from contextlib import closing
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import emulated_gpu
import numpy as np
import pytest
import torch
import transformers as tf
from search_oracle import BEYOND, EOS, PAD, UNK, Scorer, beam_search, sample_chances
from tiny_models import make_t5

from knnmt import InputError, Options, reference
from knnmt.engine import Engine, Force, Search
from knnmt.memory import Memory, Segment, Shard
from knnmt.models import load_model
from knnmt.models.spec import Linear
from knnmt.rule import Rule

SOURCES = [[17, 44, 9, EOS], [80, EOS], [5, 120, 33, 61, 8, 97, 12, 54, 150, EOS]]
RULE = {"k": 6, "knn_temperature": 20.0, "knn_weight": 0.4}


@pytest.fixture(scope="module")
def systems(tiny_t5, tmp_path_factory, device):
    """Engines with their oracles. A bias makes eos, unk and padding likely enough to matter."""
    folders = [tiny_t5, make_t5(tmp_path_factory.mktemp("second"), seed=1)]
    models = [load_model(folder, "en", "de") for folder in folders]
    networks = [
        tf.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager").eval()
        for folder in folders
    ]
    size = models[0].vocabulary_size
    bias = np.zeros(size, np.float32)
    bias[[PAD, EOS, UNK]] = 6, 5.5, 6
    specs = [replace(s, output=Linear(s.output.weight, bias)) for m in models for s in m.members]

    rng = np.random.default_rng(0)
    targets = [rng.integers(3, size, 8).tolist() for _ in SOURCES * 5]
    keys, _ = reference.force(networks[0], SOURCES * 5, targets)
    keys = keys + torch.tensor(rng.normal(0, 0.3, keys.shape), dtype=torch.float32)  # no ties
    values = rng.choice([EOS, UNK, 10, 11, 12, 13, 14, *range(size, size + BEYOND)], len(keys))
    segment = Segment(keys.numpy(), None, values.astype(np.int32), np.full(len(keys), -1, np.int32))
    memory, store = Memory([Shard([segment])], Rule(8)), (keys, torch.tensor(values))

    def engine(members):
        model = replace(models[0], members=specs[:members])
        return closing(Engine(model, device=device, precision="float32", threads=1))

    def system(engine, members, stored):
        scorer = Scorer(networks[:members], torch.tensor(bias), *(store if stored else ()))

        def search(source, prefix=(), banned=(), free_eos=False, stream=0, **settings):
            options = Options(**{"max_length": 7} | (RULE if stored else {}) | settings)
            rest = {"banned": banned, "free_eos": free_eos, "stream": stream}
            return Search(source, options, memory if stored else None, prefix, **rest)

        emulated = device == "cuda" and emulated_gpu.is_installed()  # slow, so it draws less
        return SimpleNamespace(engine=engine, scorer=scorer, search=search, emulated=emulated)

    with engine(1) as single, engine(2) as ensemble:
        yield {
            "model": system(single, 1, False),
            "store": system(single, 1, True),
            "ensemble": system(ensemble, 2, False),
            "ensemble-store": system(ensemble, 2, True),
        }


def assert_follows_the_rules(system, requests, shortcuts=False):
    results = list(system.engine.run(requests))
    for request, found in zip(requests, results, strict=True):
        expected = beam_search(system.scorer, request, shortcuts)
        assert [each.tokens for each in found] == [path.tokens for _, path in expected], request
        for hypothesis, (score, path) in zip(found, expected, strict=True):
            assert hypothesis.score == pytest.approx(score, abs=1e-3, rel=1e-5)
            sums = np.cumsum(hypothesis.token_scores)
            np.testing.assert_allclose(sums, path.sums[1:], atol=1e-3, rtol=1e-5)
    return results


CASES = {
    "greedy": {"beam": 1, "nbest": 1},
    "wide beam": {"beam": 12, "nbest": 12},
    "part of the list": {"nbest": 2},
    "length penalty": {"length_penalty": 0.6},
    "unnormalised": {"length_penalty": 0},
    "unknown penalty": {"unk_penalty": 2.5},
    "unknown reward": {"unk_penalty": -4.0},
    "no minimum": {"min_length": 0},
    "minimum": {"min_length": 5},
    "maximum": {"max_length": 2},
    "nothing but eos": {"min_length": 0, "max_length": 0},
    "prefix": {"prefix": [40, UNK, 41]},
    "prefix past the maximum": {"prefix": [40, 41, 42], "max_length": 2},
    "eos in the prefix": {"prefix": [40, EOS, 41], "min_length": 4},
    "banned tokens": {"banned": [UNK, 10, 11]},
    "free eos": {"free_eos": True, "min_length": 4},
    "unigram ban": {"no_repeat_ngram": 1, "min_length": 6},
    "bigram ban": {"no_repeat_ngram": 2, "min_length": 7, "unk_penalty": -4.0},
    "trigram ban": {"no_repeat_ngram": 3, "min_length": 7, "unk_penalty": -4.0},
    "cold": {"temperature": 0.5},
    "hot": {"temperature": 2.0},
    "two groups": {"diverse_groups": 2},
    "a group each": {"diverse_groups": 4, "diverse_strength": 3.0},
    "groups after a prefix": {"diverse_groups": 2, "prefix": [40]},
    "siblings": {"diversity_rate": 0.7},
}
USUAL = {"beam": 4, "nbest": 4, "exact": True}


@pytest.mark.parametrize("name", ["model", "store"])
@pytest.mark.parametrize("case", CASES)
def test_each_rule(systems, name, case):
    system = systems[name]
    found = assert_follows_the_rules(
        system, [system.search(source, **USUAL | CASES[case]) for source in SOURCES]
    )
    if case != "no minimum":  # which matters only where eos is likely at once
        usual = system.engine.run(system.search(source, **USUAL) for source in SOURCES)
        assert found != list(usual), "this case does not exercise its rule"


@pytest.mark.parametrize("name", ["model", "store", "ensemble", "ensemble-store"])
def test_random_combinations_in_one_batch(systems, name):
    system, rng = systems[name], random.Random(name)
    variety = [{}, {}, {"diverse_groups": 2}, {"diversity_rate": 0.3}]
    requests = [
        system.search(
            rng.choice(SOURCES),
            beam=(beam := rng.choice([2, 4, 6])),
            nbest=beam,
            k=rng.choice([1, 5, 16]),
            prefix=rng.sample(range(3, 100), rng.randrange(3)),
            length_penalty=rng.uniform(0, 2),
            unk_penalty=rng.uniform(-2, 2),
            min_length=rng.randrange(4),
            max_length=rng.randrange(4, 8),
            no_repeat_ngram=rng.randrange(4),
            temperature=rng.uniform(0.5, 1.5),
            **rng.choice(variety),
        )
        for _ in range(12)
    ]
    assert_follows_the_rules(system, requests)


def assert_same(ours, theirs, engine):
    """To the last bit, but on a GPU, where those depend on which sentences share a batch."""
    tolerance = 1e-4 if engine.device == "cuda" else 0
    for own, other in zip(chain(*ours), chain(*theirs), strict=True):
        assert own.tokens == other.tokens
        np.testing.assert_allclose(own.token_scores, other.token_scores, 0, tolerance)


def test_a_weight_of_zero_is_the_model_alone(systems):
    store, model = systems["store"], systems["model"]
    mixed = store.engine.run(store.search(each, **USUAL, knn_weight=0) for each in SOURCES)
    alone = model.engine.run(model.search(each, **USUAL) for each in SOURCES)
    assert_same(mixed, alone, model.engine)


@pytest.mark.parametrize("k", [1, 6])
def test_a_weight_of_one_writes_only_stored_tokens(systems, k):
    system = systems["store"]
    settings = {"beam": 1 if k == 1 else 3, "exact": True, "min_length": 0, "k": k}
    requests = [system.search(source, **settings, knn_weight=1) for source in SOURCES]
    for (best,) in assert_follows_the_rules(system, requests):
        assert set(best.tokens) <= set(system.scorer.values.tolist())


def test_a_search_with_no_way_on_still_ends(systems):
    system = systems["store"]
    banned = system.scorer.values.unique().tolist()
    ((best,),) = system.engine.run([system.search(SOURCES[0], banned=banned, knn_weight=1)])
    assert best.tokens == [EOS] and best.score <= -1e4


@pytest.mark.parametrize("name", ["model", "store"])
def test_the_default_takes_the_documented_shortcuts(systems, name):
    system = systems[name]
    sources = [*SOURCES, *([first, 2 * first, EOS] for first in range(20, 28))]
    quick = assert_follows_the_rules(system, [system.search(each) for each in sources], True)
    exact = system.engine.run(system.search(each, exact=True) for each in sources)
    assert quick != list(exact)


@pytest.mark.parametrize(
    "settings", [{"nbest": 2}, {"diverse_groups": 2}, {"diversity_rate": 0.5}, {"sampling": True}]
)
def test_shortcuts_are_off_where_more_than_the_best_matters(systems, settings):
    system = systems["store"]
    default, exact = (
        list(system.engine.run(system.search(s, beam=4, exact=e, **settings) for s in SOURCES))
        for e in (False, True)
    )
    assert_same(default, exact, system.engine)


@pytest.mark.parametrize("name", ["model", "store", "ensemble", "ensemble-store"])
@pytest.mark.parametrize("settings", [{}, {"exact": True, "temperature": 0.7}])
def test_forced_scores(systems, name, settings):
    system = systems[name]
    search = system.search(SOURCES[2], **settings)
    target = [10, len(system.scorer.bias), 77, UNK, 12, EOS]
    request = Force(search.source, target, search.options, search.memory, scores=True)
    (trace,) = system.engine.run([request])
    expected = [
        system.scorer(search.source, [target[:place]], search.options)[0, token]
        for place, token in enumerate(target)
    ]
    np.testing.assert_allclose(trace.log_probs, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["model", "ensemble"])
def test_alignments_are_the_last_layers_attention(systems, name):
    system, target = systems[name], [10, 77, 12, EOS]
    traces = system.engine.run(Force(source, target, attention=True) for source in SOURCES)
    for source, trace in zip(SOURCES, traces, strict=True):
        inputs = {"input_ids": torch.tensor([source]), "labels": torch.tensor([target])}
        with torch.no_grad():
            outputs = [each(**inputs, output_attentions=True) for each in system.scorer.networks]
        expected = torch.cat([each.cross_attentions[-1] for each in outputs]).mean((0, 1))
        np.testing.assert_allclose(trace.attention, expected, atol=1e-4)


SAMPLING = {
    "plain": {"max_length": 1, "min_length": 0},
    "edited": {"max_length": 1, "temperature": 0.6, "unk_penalty": 1.0, "banned": [10]},
    "cold, with the best banned": {"max_length": 1, "temperature": 0.02, "knn_weight": 0},
    "top-k": {"max_length": 3, "top_k": 3},
    "top-k past the vocabulary": {"max_length": 1, "top_k": 5000},
    "top-p": {"max_length": 2, "top_p": 0.4},
    "top-p over top-k": {"max_length": 1, "top_p": 0.6, "top_k": 1},
    "prefix and n-gram ban": {"max_length": 3, "top_k": 4, "prefix": [UNK], "no_repeat_ngram": 1},
}


@pytest.mark.parametrize("name", ["model", "store"])
@pytest.mark.parametrize("case", SAMPLING)
@pytest.mark.heavy
def test_samples_follow_the_distribution(systems, name, case):
    system = systems[name]
    settings = {"sampling": True, "beam": 250, "nbest": 250, "length_penalty": 0} | SAMPLING[case]
    if "best banned" in case:
        first = system.search(SOURCES[0], **settings)
        settings["banned"] = system.scorer(SOURCES[0], [[]], first.options)[0].topk(3)[1].tolist()
    lines = 1 if system.emulated else 16
    requests = [system.search(SOURCES[0], stream=line, **settings) for line in range(lines)]
    samples = [each for found in system.engine.run(requests) for each in found]
    chances = sample_chances(system.scorer, requests[0])
    counts = Counter(tuple(each.tokens) for each in samples)
    assert len(samples) == 250 * lines and counts.keys() <= chances.keys()
    scores = [chances[tuple(each.tokens)][1] for each in samples]
    np.testing.assert_allclose([each.score for each in samples], scores, atol=1e-3)

    # Pearson's test, with the rare samples pooled, at five standard deviations.
    cells = np.array(
        [(counts[each], chance * 250 * lines) for each, (chance, _) in chances.items()]
    )
    rare = cells[:, 1] < 10
    seen, expected = np.vstack([cells[~rare], cells[rare].sum(0) + 1]).T
    assert ((seen - expected) ** 2 / expected).sum() < len(seen) + 5 * (2 * len(seen)) ** 0.5
    if name == "store" and case == "plain" and lines > 1:
        assert max(map(max, counts)) >= len(system.scorer.bias)


@pytest.mark.parametrize("settings", [{}, {"top_k": 8}, {"top_p": 0.8}])
def test_a_seed_gives_the_same_samples_in_any_batch(systems, settings):
    system = systems["store"]

    def search(source=SOURCES[0], **changes):
        return system.search(source, sampling=True, beam=4, nbest=4, **settings | changes)

    def tokens(*requests):
        return [[each.tokens for each in found] for found in system.engine.run(requests)]

    (alone,) = tokens(search())
    crowd = [search(SOURCES[2], k=16), systems["model"].search(SOURCES[1])]
    crowd *= 1 if system.emulated else 20
    assert tokens(*crowd, search(), *crowd)[len(crowd)] == alone
    assert alone not in tokens(search(seed=2), search(stream=1))
    assert len(set(map(tuple, alone))) > 1


@pytest.mark.parametrize(
    "settings",
    [
        {"nbest": 6},
        {"diverse_groups": 2},
        {"min_length": 5, "max_length": 4},
        {"top_k": 3},
        {"sampling": True, "diversity_rate": 0.5},
        {"temperature": float("nan")},
        {"unk_penalty": float("-inf")},
        {"diversity_rate": float("inf")},
    ],
)
def test_contradictory_options_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Options(**settings)


def test_the_search_page_lists_every_option_with_its_default():
    page = Path(__file__).parents[1].joinpath("docs", "search.md").read_text()
    listed = dict(re.findall(r"^\| `(\w+)` \| ([^|]+) \|", page, re.MULTILINE))
    assert listed.keys() == {option.name for option in fields(Options)}
    for option in fields(Options):
        if option.default is not None:
            assert listed[option.name] == (
                "off" if option.default is False else f"{option.default:g}"
            )
