"""A mixing rule written in Python, and the logits processor for transformers' generate."""

import re
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import faiss
import numpy as np
import pytest
import torch
import transformers as tf

from knnmt import Datastore, InputError, Options, StoreError, Translator, reference
from knnmt.engine import Search
from knnmt.memory import Memory, Segment, Shard
from knnmt.rule import Rule
from knnmt.torch_adapter import KnnLogitsProcessor

PAIRS = [
    ("Open the file.", "Die Datei öffnen."),
    ("Print all pages?", "Alle Seiten drucken?"),
    ("Save the document.", "Speichern Sie das Dokument."),
]
LINES = ["Open the document.", "Print", "Save all pages, then close the window."]
SEARCH = {"beam": 3, "nbest": 3, "max_length": 8, "exact": True}
RULE = {"knn_temperature": 20.0, "knn_weight": 0.4}


def paper(distances, tokens, log_probs):
    given = torch.tensor(distances), torch.tensor(tokens).long(), torch.tensor(log_probs)
    return reference.mix(*given, *RULE.values())


@pytest.fixture(scope="module")
def translator(tiny_model, tmp_path_factory, device):
    settings = {"device": device, "precision": "float32", "threads": 1}
    path = tmp_path_factory.mktemp("own-rules") / "store"
    store = Datastore.build(path, PAIRS, model=tiny_model, key_dtype="float32", **settings)
    with Translator(store=store, **settings) as translator:
        yield translator


@pytest.fixture(scope="module")
def network(tiny_t5):
    return tf.AutoModelForSeq2SeqLM.from_pretrained(tiny_t5).eval()


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert [each.tokens for each in ours] == [each.tokens for each in theirs]
        assert [each.score for each in ours] == pytest.approx([e.score for e in theirs], abs=1e-4)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.6}, {"exact": False, "nbest": 1}, {"sampling": True}]
)
def test_the_papers_rule_as_a_mixer_is_the_built_in_one(translator, settings):
    ours, built_in = (
        [each.sentences[0].hypotheses for each in translator.results(LINES, **rule, **common)]
        for common in [SEARCH | settings]
        for rule in ({"mixer": paper}, RULE)
    )
    assert_same(ours, built_in)
    pairs = [(line, "Die Seiten drucken.") for line in LINES]
    scores = translator.score(pairs, mixer=paper, **SEARCH | settings)
    assert scores == pytest.approx(translator.score(pairs, **RULE, **SEARCH | settings), abs=1e-4)


def test_mixers_share_a_batch_with_other_requests(translator):
    """Each sees only its own rows and its own k, and one's failure is its own."""
    memory, shapes = translator.store.memory(), set()

    def untouched(distances, tokens, log_probs):
        shapes.add((distances.shape[1], tokens.shape[1], len(log_probs) <= 3))
        np.testing.assert_allclose(np.exp(log_probs).sum(1), 1, atol=1e-4)
        return log_probs + 5

    def search(k, mixer=None, **rule):
        return Search([17, 44, 1], Options(k=k, **SEARCH, **rule), memory, mixer=mixer)

    requests = [search(2, untouched), search(3, paper), search(16, **RULE)]
    *jobs, failing = translator.engine.submit([*requests, search(4, lambda *_: {}["missing"])])
    expected = [replace(search(2), memory=None), search(3, **RULE), search(16, **RULE)]
    assert_same([job.result() for job in jobs], translator.engine.run(expected))
    assert shapes == {(2, 2, True)}
    with pytest.raises(KeyError, match="missing"):
        failing.result()


def two_entries(width, values):
    keys = np.array([[0] * width, [100] * width], np.float32)
    segment = Segment(keys, None, np.array(values, np.int32), np.zeros(2, np.int32))
    return Memory([Shard([segment])], Rule(3))


def test_a_token_beyond_the_vocabulary_comes_last_as_a_missing_neighbour(translator):
    def check(distances, tokens, log_probs):
        assert (tokens == [7, -1, -1]).all()
        assert (np.isinf(distances) == (tokens < 0)).all()
        return np.where(np.arange(log_probs.shape[1]) == tokens[:, :1], 0, -np.inf)

    memory = two_entries(translator.model.key_width, [translator.model.vocabulary_size + 196, 7])
    ((best,),) = translator.engine.run([Search([5, 1], Options(max_length=3), memory, mixer=check)])
    assert best.tokens == [7, 7, 7, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixer": lambda d, t, log_probs: log_probs[:, 1:]}, "expected it to return"),
        ({"mixer": lambda d, t, log_probs: None}, "expected it to return"),
        ({"mixer": lambda d, t, log_probs: log_probs * np.nan}, "NaN"),
        ({"mixer": lambda d, t, log_probs: log_probs - np.inf}, "row of -inf"),
        ({"mixer": 3}, "expected a function"),
        ({"mixer": paper, "stores": []}, "Give a store"),
        ({"mixer": paper, "knn_weight": 0.5}, "replaces knn_weight"),
    ],
)
def test_a_bad_mixer_is_named(translator, settings, message):
    with pytest.raises(InputError, match=message):
        translator.translate(LINES, **settings)
    with pytest.raises(InputError, match=message):
        translator.score(PAIRS, **settings)


def test_a_mixer_cannot_wait_for_its_own_engine(translator):
    with pytest.raises(InputError, match="inside one of this engine's callbacks"):
        translator.translate(LINES, mixer=lambda *_: translator.translate(LINES))


def test_a_trace_holds_each_tokens_key_and_neighbours(translator, network):
    tokenizer, (source, target) = translator.model.tokenizer, PAIRS[1]
    (trace,) = translator.trace([(source, target)], k=4)
    ids = tokenizer.encode_targets([target])
    keys, _ = reference.force(network, tokenizer.encode_sources([source]), ids)
    np.testing.assert_allclose(trace.keys, keys, atol=1e-3)
    assert trace.tokens.shape == (len(keys), 4) and trace.tokens[:, 0].tolist() == ids[0]
    np.testing.assert_allclose(trace.distances[:, 0], 0, atol=1e-3)


@pytest.mark.parametrize("settings", [{"num_beams": 1}, {"num_beams": 3}, {"use_cache": False}])
def test_the_processor_matches_the_reference(translator, network, settings):
    tokenizer, settings = translator.model.tokenizer, settings | {"max_new_tokens": 8}
    stored = tokenizer.encode_sources([s for s, _ in PAIRS])
    targets = tokenizer.encode_targets([t for _, t in PAIRS])
    index = faiss.IndexFlatL2(translator.model.key_width)
    index.add(reference.force(network, stored, targets)[0].numpy())
    values = torch.tensor([token for target in targets for token in target])
    retrieval = reference.Retrieval(index, values, 4, 20.0, 0.7)
    for source in tokenizer.encode_sources(LINES):
        (expected,) = reference.generate(network, [source], retrieval, **settings)
        assert [expected] != reference.generate(network, [source], **settings)
        with KnnLogitsProcessor(
            network, translator.store, k=4, **RULE | {"knn_weight": 0.7}
        ) as knn:
            found = network.generate(torch.tensor([source]), logits_processor=[knn], **settings)
        assert found[0, 1:].tolist() == expected


def test_the_processor_keeps_bans_and_leaves_no_hook(network):
    memory = two_entries(network.config.d_model, [7, 10_000])
    knn = KnnLogitsProcessor(network, memory, knn_weight=0.99)

    def generate(**settings):
        inputs = torch.tensor([[5, 1]])
        rows = network.generate(inputs, logits_processor=[knn], max_new_tokens=3, **settings)
        return rows[0, 1:].tolist()

    with knn:
        assert generate() == [7, 7, 7]
        assert 7 not in generate(suppress_tokens=[7])
    assert not any(module._forward_pre_hooks for module in network.modules())
    with pytest.raises(InputError, match="with processor"):
        generate()
    knn = KnnLogitsProcessor(network, two_entries(8, [7, 8]), knn_weight=0.5)
    with knn, pytest.raises(StoreError, match="width"):
        generate()


def test_the_examples_of_the_research_page_run(tiny_t5, tmp_path, capsys):
    page = Path(__file__).parents[1].joinpath("docs", "research.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    with chdir(tmp_path):
        exec(code.replace("google-t5/t5-small", str(tiny_t5)), {})
    assert "Open the file." in capsys.readouterr().out
