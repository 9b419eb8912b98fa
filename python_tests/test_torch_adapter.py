"""Torch modules under the native search: against the native model, transformers and themselves."""

import gc
import random
import subprocess
import sys
import threading
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers as tf
from tiny_families import SIZES, T5_SIZES, t5_tokenizer

from knnmt import Datastore, InputError, ModelError, Options, StoreError, Translator
from knnmt.engine import Engine, Force, Search
from knnmt.torch_adapter import Adapter, Step, adapt, from_transformers, load_transformers

PAIRS = [("Open the file.", "Die Datei öffnen."), ("Print all pages?", "Alle Seiten drucken?")]
COPY = {"exact": True, "beam": 1, "k": 1, "knn_temperature": 10.0, "knn_weight": 0.99}


class Recurrent(Adapter):
    """No attention, no `force` and no transformers."""

    key_width = 16

    def __init__(self, vocabulary_size, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.vocabulary_size = vocabulary_size
        self.embed = torch.nn.Embedding(vocabulary_size, 16)
        self.cell, self.output = torch.nn.GRUCell(16, 16), torch.nn.Linear(16, vocabulary_size)
        self.after_step = lambda step: step

    def start(self, sources):
        return torch.stack([self.embed(torch.tensor(each)).sum(0) for each in sources])

    def step(self, state, parents, tokens):
        state = self.cell(self.embed(tokens), state[parents])
        return self.after_step(Step(state, state, 4 * self.output(state)))


def recurrent(tiny_model, seed=0):
    adapter = Recurrent(tiny_model.vocabulary_size, seed)
    return adapt(adapter, tiny_model.tokenizer, tiny_model.tokens, source="en", target="de")


@pytest.fixture(scope="module")
def wrapped_t5(tiny_t5):
    return load_transformers(str(tiny_t5), "en", "de")


def test_a_wrapped_model_searches_like_the_native_one(wrapped_t5, tiny_model):
    """More sentences than a batch holds, of unlike lengths, with forced passes among them."""
    rng, requests = random.Random(0), []
    for number in range(60):
        source = [*rng.choices(range(3, 150), k=rng.randint(1, 9)), 1]
        options = Options(beam=4, nbest=rng.choice([1, 4]), max_length=rng.choice([2, 3, 3, 12]))
        requests.append(Search(source, options, prefix=[500] * (number % 7 == 0)))
        if number % 25 == 24:
            wanted = {"keys": True, "scores": True, "attention": True}
            requests += [Force(source[n:], source[::-1], **wanted) for n in (0, 1)]
    native, wrapped = (
        list(Engine(model, device="cpu", precision="float32", threads=1).run(requests))
        for model in (tiny_model, wrapped_t5)
    )
    for request, expected, found in zip(requests, native, wrapped, strict=True):
        if isinstance(request, Force):
            for part in ("keys", "log_probs", "attention"):
                np.testing.assert_allclose(getattr(found, part), getattr(expected, part), atol=1e-3)
        else:
            assert [each.tokens for each in found] == [each.tokens for each in expected]
            assert found[0].score == pytest.approx(expected[0].score, abs=1e-3)


def test_sentences_join_a_model_that_is_under_way(tiny_model):
    model, positions = recurrent(tiny_model), []
    requests = [Search([token, 1], Options(min_length=9, max_length=9)) for token in (5, 6)]
    with closing(Engine(model)) as engine:
        alone = [engine.submit([each])[0].result()[0].tokens for each in requests]
        under_way, joined = threading.Event(), threading.Event()

        def pause(step):
            positions.append(len(positions))
            if len(positions) == 3:
                under_way.set()
                joined.wait(60)
            return step

        model.adapter.after_step = pause
        jobs = engine.submit(requests[:1])
        assert under_way.wait(60)
        jobs += engine.submit(requests[1:])
        joined.set()
        assert [job.result()[0].tokens for job in jobs] == alone


def test_the_wrapped_tokenizer_agrees_with_the_native_one(wrapped_t5, tiny_model):
    ours, native = wrapped_t5.tokenizer, tiny_model.tokenizer
    sources, targets = zip(*PAIRS, strict=True)
    assert ours.encode_sources(sources) == native.encode_sources(sources)
    assert ours.encode_targets(targets) == native.encode_targets(targets)
    ids = ours.encode_targets(targets)[0]
    assert ours.decode(ids) == "".join(ours.pieces(ids)) == targets[0]
    assert list(map(str.strip, ours.pieces(ids))) == list(map(str.strip, native.pieces(ids)))
    assert ours.lacks("Ä {a}.") == {"Ä", "{", "}"}
    assert ours.encode_sources(["a </s> b"])[0].count(tiny_model.tokens.eos) == 1


def bert_to_bert(**ids):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    sides = [tf.BertConfig(intermediate_size=40, **sizes, **ids) for _ in range(2)]
    config = tf.EncoderDecoderConfig.from_encoder_decoder_configs(*sides)
    config.update(ids)
    return config


CONFIGS = {
    "pegasus": lambda **ids: tf.PegasusConfig(**SIZES, **ids),
    "blenderbot": lambda **ids: tf.BlenderbotConfig(**SIZES, **ids, encoder_no_repeat_ngram_size=0),
    "led": lambda **ids: tf.LEDConfig(**SIZES, **ids, attention_window=4),
    "long_t5": lambda **ids: tf.LongT5Config(**T5_SIZES, **ids),
    "umt5": lambda **ids: tf.UMT5Config(**T5_SIZES, **ids),
    "switch": lambda **ids: tf.SwitchTransformersConfig(**T5_SIZES, **ids, num_decoder_layers=3),
    "bert_to_bert": bert_to_bert,
}


@pytest.mark.parametrize("family", CONFIGS)
def test_other_architectures_match_generate_and_take_a_store(family, tmp_path):
    tokenizer = t5_tokenizer(tmp_path)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    network = tf.AutoModelForSeq2SeqLM.from_config(
        CONFIGS[family](vocab_size=len(tokenizer), **ids)
    )
    for matrix in (each for each in network.parameters() if each.ndim == 2):
        matrix.data.normal_(0, 1.5 * matrix.shape[1] ** -0.5)  # so that the context matters
    model = from_transformers(network, tokenizer, source="en", target="de")
    store = Datastore.build(tmp_path / "store", PAIRS, model=model, threads=1)
    with Translator(model, store=store, threads=1) as translator:
        sources, targets = map(list, zip(*PAIRS, strict=True))
        assert translator.translate(sources, **COPY) == targets
        greedy = translator.results(sources, stores=[], exact=True, beam=1, max_length=8)
        for source, result in zip(sources, greedy, strict=True):
            inputs = tokenizer(source, return_tensors="pt")
            settings = {"max_new_tokens": 8, "min_new_tokens": 1, "suppress_tokens": [0]}
            expected = network.generate(**inputs, **settings)[0, 1:].tolist()
            assert result.sentences[0].hypotheses[0].tokens[:8] == expected


def test_a_module_of_ones_own_builds_uses_and_edits_a_store(tiny_model, tmp_path):
    model = recurrent(tiny_model)
    Datastore.build(tmp_path / "store", PAIRS[:1], model=model, threads=1)
    with Translator(model, store=tmp_path / "store", threads=1) as translator:
        translator.store.add([("Choose a folder", "Änderung wählen")])
        lines = ["Open the file.", "Choose a folder"]
        assert translator.translate(lines, **COPY) == ["Die Datei öffnen.", "Änderung wählen"]
        assert "{name}" in translator.translate(["Open {name} now."], max_length=6)[0]
        with pytest.raises(ModelError, match="no attention"):
            list(translator.trace(PAIRS, attention=True))
    with pytest.raises(StoreError, match="other weights"):
        Translator(recurrent(tiny_model, seed=1), store=tmp_path / "store")
    with pytest.raises(InputError, match="its own device, precision"):
        Translator(model, precision="int8")


def test_a_store_finds_a_wrapped_model_by_its_name(tiny_t5, tmp_path):
    languages = {"source": "en", "target": "de"}
    Datastore.build(tmp_path / "store", PAIRS, model=f"torch:{tiny_t5}", **languages, threads=1)
    with Translator(store=tmp_path / "store") as translator:
        assert translator.translate([PAIRS[0][0]], **COPY) == [PAIRS[0][1]]
        assert "<b>" in translator.translate(["Open <b>all</b> pages."], max_length=6)[0]


def test_a_model_whose_cache_does_not_follow_its_rows_is_refused(wrapped_t5, tiny_t5, monkeypatch):
    monkeypatch.setattr(tf.EncoderDecoderCache, "reorder_cache", lambda *_: None)
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny_t5)
    with pytest.raises(ModelError, match="steps disagree"):
        from_transformers(wrapped_t5.adapter.module, tokenizer, source="en", target="de")


def test_the_choice_of_key_is_part_of_the_identity(wrapped_t5, tiny_t5):
    given = wrapped_t5.adapter.module, tf.AutoTokenizer.from_pretrained(tiny_t5)
    models = [from_transformers(*given, source="en", target="de", key=k) for k in (None, "lm_head")]
    assert models[0].fingerprint != models[1].fingerprint
    for key, message in [("nothing", "no submodule"), ("encoder", "does not call")]:
        with pytest.raises(ModelError, match=message):
            from_transformers(*given, source="en", target="de", key=key)


class Picky(Exception):
    def __init__(self, *, reason):
        super().__init__(reason)


def raising(error):
    def after_step(_):
        raise error

    return after_step


@pytest.mark.parametrize(
    ("after_step", "kind", "message"),
    [
        (lambda _: 1 / 0, ZeroDivisionError, "division"),
        (raising(Picky(reason="no copies")), Picky, "no copies"),
        (raising(SystemExit("leave")), SystemExit, "leave"),
        (lambda step: step._replace(keys=step.keys[..., 1:]), ModelError, "keys as a tensor"),
        (lambda step: step._replace(logits=None), ModelError, "logits as a tensor"),
        (lambda step: step._replace(logits=step.logits.log()), ModelError, "NaN"),
    ],
)
def test_a_failure_reaches_every_caller_and_the_engine_goes_on(
    tiny_model, after_step, kind, message
):
    model = recurrent(tiny_model)
    requests = [Search([5, 1]), Search([6, 1]), Force([5, 1], [7, 1], scores=True)]
    with closing(Engine(model)) as engine:
        before = list(engine.run(requests[:2]))
        model.adapter.after_step = after_step
        for job in engine.submit(requests):
            with pytest.raises(kind, match=message):
                job.result()
        model.adapter.after_step = lambda step: step
        assert list(engine.run(requests[:2])) == before


def test_a_failure_shows_where_it_arose_and_leaks_nothing(tiny_model):
    def fail():
        model = recurrent(tiny_model)
        model.adapter.after_step = lambda _: 1 / 0
        engine = Engine(model)
        with pytest.raises(ZeroDivisionError) as raised:
            list(engine.run([Search([5, 1])] * 2))
        assert "<lambda>" in [entry.name for entry in raised.traceback]
        return weakref.ref(engine)

    engine = fail()
    gc.collect()
    assert engine() is None


ENDINGS = """
import gc, os, sys, threading, time
from knnmt import Options
from knnmt.engine import Engine, Search
from knnmt.memory import Memory
from knnmt.models import load_model
from knnmt.rule import Rule

model, called, dropped = load_model(sys.argv[1], "en", "de"), threading.Event(), threading.Event()

def start(inside=lambda: time.sleep(0.01)):
    def mixer(distances, tokens, log_probs):
        called.set()
        inside()
        return log_probs
    called.clear()
    engine = Engine(model, threads=2)
    long = Options(beam=1, min_length=500, max_length=500)
    jobs = engine.submit([Search([5, 1], long, Memory([], Rule(4)), mixer=mixer)] * 2)
    called.wait()
    return [engine, jobs]

engine, jobs = start()
engine.close()  # while a callback runs

def collect():
    dropped.wait()
    if held:
        held.pop().clear()  # as the garbage collector might, on the engine's own thread
held = []
held.append(start(collect))
dropped.set()
while held:
    time.sleep(0.01)

running = start()
if (child := os.fork()) == 0:
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
print("exits with a callback under way")
"""


def test_no_way_of_ending_hangs_or_crashes(tiny_t5):
    """Mixers and adapters call Python in the same way, and a mixer spares importing torch."""
    command = [sys.executable, "-W", "ignore", "-c", ENDINGS, tiny_t5]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "exits with a callback under way\n"
