"""The CUDA back end against NumPy and the CPU: on the GPU, or else on the emulator."""

import logging
import lzma
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import cycle

import emulated_gpu
import numpy as np
import pytest
from random_transformer import forward, random_ids, random_model
from test_kernels import MODELS

from knnmt import DeviceError, InputError, ModelError, _core, devices, self_check
from knnmt.devices import _gpu_is_trusted, cuda_module
from knnmt.engine import Engine, Force, Search
from knnmt.memory import Memory, Segment, Shard, quantize_keys
from knnmt.options import Options
from knnmt.rule import Rule


def run(model, requests, device, precision="float32", **settings):
    with closing(
        Engine(model, device=device, precision=precision, threads=1, **settings)
    ) as engine:
        return list(engine.run(requests))


def sentences(model, count, longest=9):
    random = np.random.default_rng(count)
    return [random_ids(random, model, random.integers(1, longest + 1)) for _ in range(count)]


def memory_of(model, pairs):
    """With a rule whose network matters, and some tokens that only the store can write."""
    targets = sentences(model, pairs, longest=30)
    traces = run(model, [Force(each[:5], each, keys=True) for each in targets], "cpu")
    random = np.random.default_rng(0)
    keys = np.concatenate([trace.keys for trace in traces])
    keys += random.normal(0, 0.2, keys.shape).astype(np.float32)
    values = np.concatenate(targets).astype(np.int32)
    values[::7] += model.vocabulary_size
    shapes = (_core.HIDDEN_UNITS, _core.FEATURES + 1), (2, _core.HIDDEN_UNITS + 1)
    hidden, output = (random.normal(0, 0.3, shape).astype(np.float32) for shape in shapes)
    rule = Rule(8, scale=model.key_width, hidden=hidden, output=output)
    return Memory([Shard([Segment(*quantize_keys(keys), values, values)])], rule)


def agreement(ours, theirs):
    """How many searches gave the same hypotheses. Those must have the same scores too."""
    same = 0
    for own, other in zip(ours, theirs, strict=True):
        if [each.tokens for each in own] == [each.tokens for each in other]:
            same += 1
            for a, b in zip(own, other, strict=True):
                np.testing.assert_allclose(a.token_scores, b.token_scores, atol=1e-3, rtol=1e-5)
    return same


@pytest.fixture(scope="module")
def model():
    return random_model(width=32, heads=2, head_width=16)


@pytest.fixture(scope="module")
def memory(model):
    return memory_of(model, 100)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("bfloat16", 0.25)])
def test_transformer_matches_numpy(cuda, name, precision, error):
    model = random_model(**MODELS[name])
    random = np.random.default_rng(1)
    pairs = [[random_ids(random, model, n) for n in both] for both in [(1, 1), (9, 3), (33, 70)]]
    requests = [Force(*pair, keys=True, scores=True, attention=True) for pair in pairs]
    for key in ("ffn_input", "layer_output"):
        traces = run(model, requests, cuda, precision, key=key)
        for (source, target), trace in zip(pairs, traces, strict=True):
            expected = forward(model, source, target)
            size = np.sqrt((expected[key] ** 2).mean())
            assert np.abs(trace.keys - expected[key]).mean() < error * size / 8
            np.testing.assert_allclose(trace.attention, expected["attention"], atol=error / 5)
            scores = expected["log_probs"][range(len(target)), target]
            np.testing.assert_allclose(trace.log_probs, scores, atol=error)


@pytest.mark.parametrize("beam", [3, 11, 19])  # one tile of our own kernel, two, and cuBLASLt
@pytest.mark.parametrize(
    "shape",
    [
        {"width": 64, "heads": 2, "head_width": 64, "inner": 2120, "t5": True},
        {"width": 40, "heads": 1, "head_width": 136, "inner": 72},
        {"width": 1064, "heads": 1, "head_width": 8, "inner": 64},
        {"width": 32, "heads": 2, "head_width": 8, "inner": 48, "t5": True, "activation": "silu"},
    ],
    ids=["deep", "biased", "wide", "gated"],
)
def test_a_search_in_bfloat16_has_numpy_s_scores(cuda, shape, beam):
    model = random_model(**shape)
    source = random_ids(np.random.default_rng(0), model, beam)
    options = Options(beam=beam, nbest=beam, exact=True, min_length=3, max_length=3)
    (found,) = run(model, [Search(source, options)], cuda, "bfloat16")
    assert len(found) == beam
    for tokens, _, scores in found:
        expected = forward(model, source, tokens)["log_probs"][range(4), tokens]
        np.testing.assert_allclose(scores, expected, atol=0.15)


@pytest.mark.parametrize(("heads", "head_width", "t5"), [(5, 64, True), (4, 24, False)])
def test_rows_that_share_entries_have_numpy_s_scores(cuda, heads, head_width, t5):
    """Enough rows to fill the GPU, in tiles that span sentences, searched and then forced."""
    model = random_model(width=16, heads=heads, head_width=head_width, inner=16, t5=t5)
    random, copies = np.random.default_rng(2), 1 if emulated_gpu.is_installed() else 60
    sources = [random_ids(random, model, n) for n in (1, 70, 17, 32, 5, 33)]
    options = Options(beam=7, nbest=7, exact=True, min_length=3, max_length=3)
    found = run(model, [Search(each, options) for each in sources] * copies, cuda, "bfloat16")
    scored = [
        (source, tokens, scores)
        for source, hypotheses in zip(cycle(sources), found)
        for tokens, _, scores in hypotheses
    ]
    pairs = [(source, random_ids(random, model, 71 - len(source))) for source in sources] * copies
    traces = run(model, [Force(*pair, scores=True) for pair in pairs], cuda, "bfloat16")
    scored += [(*pair, trace.log_probs) for pair, trace in zip(pairs, traces, strict=True)]
    expected = cache(lambda *pair: forward(model, *map(list, pair))["log_probs"])
    for source, tokens, scores in scored:
        log_probs = expected(tuple(source), tuple(tokens))
        np.testing.assert_allclose(scores, log_probs[range(len(tokens)), tokens], atol=0.15)


def test_a_hundred_searches_match_the_cpu_s_as_sentences_come_and_go(
    cuda, model, memory, monkeypatch
):
    monkeypatch.setenv("KNNMT_CUDA_ROWS", "24")
    kinds = [{"exact": True}, {}, {"beam": 1}, {"exact": True, "k": 3, "knn_weight": 1.0}]
    requests = [
        Search(source, Options(**{"beam": 3, "max_length": i % 9 + 1} | kinds[i % 4]), own)
        for i, source in enumerate(sentences(model, 100))
        for own in [memory if i % 5 else None]
    ]
    assert agreement(run(model, requests, cuda), run(model, requests, "cpu")) >= 99


def test_real_weights_give_the_cpu_s_tokens(shared_data, request):
    if "cuda" not in devices.available_devices() or emulated_gpu.is_installed():
        pytest.skip("needs a GPU")
    model = request.getfixturevalue("t5_small")
    lines = lzma.decompress((shared_data / "lohelp-de/dev.en.xz").read_bytes()).decode().split("\n")
    sources = model.tokenizer.encode_sources(lines[:100])
    requests = [Search(source, Options(exact=True)) for source in sources]
    assert agreement(run(model, requests, "cuda"), run(model, requests, "cpu")) >= 99


@pytest.mark.parametrize(
    ("vocabulary", "settings"),
    [
        (260_000, {"beam": 2}),
        (4099, {"beam": 256, "nbest": 5, "max_length": 1}),
        (4099, {"beam": 2, "k": 1024}),
        (4099, {"beam": 2, "k": 1, "knn_weight": 0.0}),
        (4099, {"beam": 2, "nbest": 2, "sampling": True, "top_k": 2000}),
        (4099, {"beam": 2, "nbest": 2, "sampling": True, "top_p": 0.6, "temperature": 2.0}),
    ],
)
def test_the_largest_sizes_match_the_cpu(cuda, vocabulary, settings):
    model = random_model(width=16, heads=1, head_width=16, vocabulary=vocabulary)
    options = Options(**{"exact": True, "max_length": 2} | settings)
    requests = [Search([5, 6, 2], options, memory_of(model, 100), banned=range(10, 2000))]
    assert agreement(run(model, requests, cuda), run(model, requests, "cpu")) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "unk_penalty": -2.0, "no_repeat_ngram": 1},
        {"temperature": 0.02, "knn_weight": 0.0},
        {"top_k": 5, "k": 64},
        {"top_k": 5000, "knn_weight": 0.9},
        {"top_p": 0.7, "top_k": 1},
    ],
    ids=str,
)
def test_a_seed_draws_what_it_does_on_the_cpu(cuda, model, memory, settings):
    options = Options(sampling=True, beam=6, nbest=6, max_length=3, **settings)
    requests = [
        Search(source, options, memory, banned=range(10, 40), stream=line)
        for line, source in enumerate(sentences(model, 4))
    ]
    assert agreement(run(model, requests, cuda), run(model, requests, "cpu")) == 4


@pytest.mark.parametrize("graphs_fail", [False, True])
def test_a_step_is_one_graph_and_one_wait(cuda, model, memory, graphs_fail):
    steps = 30
    options = Options(beam=2, exact=True, min_length=steps, max_length=steps)
    requests = [Search([5, 6, 2], options, memory)]
    expected = run(model, requests, "cpu")
    before = cuda_module().counters()
    if graphs_fail:
        with emulated_gpu.setting("graphs_fail", 1):
            found = run(model, requests, cuda)
    else:
        found = run(model, requests, cuda)
    used = {name: count - before[name] for name, count in cuda_module().counters().items()}
    assert agreement(found, expected) == 1
    assert used["waits"] <= steps + 5 and used["host_searches"] == 0
    # The rest come while the caches still grow.
    assert used["graph_launches"] == 0 if graphs_fail else used["graph_launches"] >= steps // 2


def test_every_run_gives_the_same_bits(cuda, model, memory):
    requests = [Search([5, 6, 7, 2], Options(nbest=3, max_length=6, exact=True), memory)]
    with closing(Engine(model, device=cuda)) as engine:
        assert engine.precision == "bfloat16"
        first, *others = (list(engine.run(requests)) for _ in range(3))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (("generation", 0), "no CUDA-capable device.*use the device cpu"),
        (("generation", 7), "compute capability 7.0.*Use the device cpu"),
        (("memory", 0), "out of memory.*use the device cpu"),
    ],
)
def test_an_unusable_gpu_is_an_error_and_auto_avoids_it(cuda, model, setting, message):
    with emulated_gpu.setting(*setting):
        with pytest.raises(DeviceError, match=message):
            Engine(model, device=cuda)
        assert not _gpu_is_trusted.__wrapped__()


def test_auto_trusts_only_a_gpu_that_agrees_with_the_cpu(cuda, monkeypatch, caplog):
    assert _gpu_is_trusted.__wrapped__()

    def faulty(model, device, **settings):
        spec = model.members[0]
        if device == "cuda":
            spec = replace(spec, decoder=replace(spec.decoder, activation="silu"))
        return Engine(replace(model, members=[spec]), device=device, **settings)

    monkeypatch.setattr(self_check, "Engine", faulty)
    with caplog.at_level(logging.WARNING):
        assert not _gpu_is_trusted.__wrapped__()
    assert "Using the CPU" in caplog.text and "differ" in caplog.text


def test_the_self_check_notices_a_fault_of_full_batches_alone(cuda, monkeypatch):
    class Faulty(Engine):
        def run(self, requests):
            requests = list(requests)
            full = sum(len(request.source) for request in requests) > self.window / 2
            if full and self.device == "cuda":
                requests[-1] = replace(requests[-1], source=requests[-1].source[:20])
            return super().run(requests)

    monkeypatch.setattr(self_check, "Engine", Faulty)
    with pytest.raises(DeviceError, match="bfloat16 scores differ"):
        self_check.check_gpu()


def test_mistaken_settings(cuda, model, monkeypatch):
    with pytest.raises(InputError, match="bfloat16 or float32, not int8"):
        Engine(model, device=cuda, precision="int8")
    with pytest.raises(InputError, match="int8 or float32, not bfloat16"):
        Engine(model, device="cpu", precision="bfloat16")
    with pytest.raises(DeviceError, match="heads may be up to 512"):
        run(random_model(heads=1, head_width=520), [Search([2])], cuda)
    broken = random_model()
    broken.members[0].output.weight[3, 4] = np.nan
    with pytest.raises(ModelError, match="finite"):
        Engine(broken, device=cuda)
    monkeypatch.setenv("KNNMT_CUDA_ROWS", "many")
    with pytest.raises(InputError, match="KNNMT_CUDA_ROWS"):
        Engine(model, device=cuda)
