"""`evaluate` and `knnmt evaluate`, against sacreBLEU's own scores and test."""

import json
import random
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import sacrebleu
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest
from store_helpers import GERMAN, make_pairs

from knnmt import Datastore, InputError, Pair, Translator
from knnmt.evaluation import bleu_metric, evaluate, paired_bootstrap

STORED, NEW = make_pairs(20), make_pairs(7, seed=1)
SHORT = {"max_length": 12}


@pytest.fixture(scope="module")
def translator(tiny_t5, tmp_path_factory):
    path = tmp_path_factory.mktemp("evaluation") / "store"
    Datastore.build(path, STORED, model=tiny_t5, source="en", target="de", threads=1)
    with Translator(store=path, threads=1) as made:
        yield made


def bootstrap(metric, systems, references):
    counts = [metric._extract_corpus_statistics(each, [references]) for each in systems]
    return paired_bootstrap(metric, np.array(counts))


@pytest.mark.parametrize("metric", [BLEU(), CHRF()], ids=["BLEU", "chrF"])
def test_the_bootstrap_is_sacrebleus(metric):
    rng = random.Random(0)
    words = [rng.choices(GERMAN, k=12) for _ in range(60)]
    references = [" ".join(line) for line in words]
    systems = [
        [" ".join("x" if rng.random() < noise else word for word in line) for line in words]
        for noise in (0.3, 0.27)
    ]
    test = PairedTest(list(zip("ab", systems, strict=True)), {"m": metric}, [references], "bs")
    _, expected = test()[1].popitem()
    assert 0.01 < expected[1].p_value < 0.9
    for ours, theirs in zip(bootstrap(metric, systems, references), expected, strict=True):
        assert (ours.value, ours.margin) == pytest.approx((theirs.score, theirs.ci), abs=1e-3)
        assert ours.p_value == pytest.approx(theirs.p_value, abs=0.002)
    assert bootstrap(metric, [systems[0]] * 2, references)[1].p_value == 1


def test_stored_sources_are_scored_apart(translator):
    test = [*NEW[:3], *STORED[:4], ("", "Leer"), *NEW[3:]]
    options = {"knn_weight": 0.9, **SHORT}
    result = evaluate(translator, iter(test), **options)
    assert result.stored_sources == 4
    for name, pairs in {"all": NEW + STORED[:4], "new": NEW, "stored": STORED[:4]}.items():
        sources, references = zip(*pairs, strict=True)
        assert result.parts[name].lines == len(pairs)
        for system, stores in {"alone": [], "store": None}.items():
            outputs = translator.translate(sources, stores=stores, **options)
            scores = result.parts[name].scores[system]
            assert scores["BLEU"].value == sacrebleu.corpus_bleu(outputs, [references]).score
            assert scores["chrF"].value == sacrebleu.corpus_chrf(outputs, [references]).score
    assert result.parts["stored"].scores["store"]["BLEU"].value == pytest.approx(100)
    assert "tok:13a" in result.signatures["BLEU"]
    assert "beam:5|knn_weight:0.9" in result.signatures["knnmt"]


def test_reused_translations_do_not_count_as_speed(translator):
    result = evaluate(translator, [Pair(*pair) for pair in STORED[:3]], **SHORT)
    assert list(result.parts) == ["all"]
    assert result.tokens_per_second["store"] == 0 < result.tokens_per_second["alone"]


@pytest.mark.parametrize(
    ("language", "name"),
    [("de", "13a"), ("zh", "zh"), ("zho_Hant", "zh"), ("zh_CN", "zh"), ("tha_Thai", "char")],
)
def test_the_tokeniser_suits_the_language(language, name):
    assert bleu_metric(language).tokenizer_signature == name
    assert bleu_metric(language, "intl").tokenizer_signature == "intl"


@pytest.mark.skipif(bool(find_spec("MeCab")), reason="MeCab is installed")
def test_japanese_says_what_to_install():
    with pytest.raises(InputError, match=r"sacrebleu\[ja\]"):
        bleu_metric("jpn_Jpan")


def test_mistakes(translator):
    with pytest.raises(InputError, match="no pair"):
        evaluate(translator, [("Save.", " ")])
    with pytest.raises(InputError, match="tokenize"):
        evaluate(translator, NEW, tokenize="moses")
    with pytest.raises(InputError, match="Expected a Pair"):
        evaluate(translator, ["Save."])


def test_the_command(translator, tiny_t5, tmp_path):
    test = tmp_path / "test.tsv"
    test.write_text("".join(f"{source}\t{target}\n" for source, target in NEW + STORED[:2]))

    def run(*flags):
        command = [sys.executable, "-m", "knnmt", "evaluate", test, "--max-length", "12", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    expected = evaluate(translator, NEW + STORED[:2], **SHORT)
    lines = run("--store", translator.store.path).splitlines()
    assert lines[6].startswith("in the store") and "100.0 ± 0.0" in lines[6]
    assert f"{expected.parts['new'].scores['store']['chrF'].value:.1f} ±" in lines[4]
    alone = json.loads(run("--model", tiny_t5, "--from", "en", "--to", "de", "--json"))
    scores = expected.to_json()["parts"]["all"]["scores"]["alone"]
    assert alone["parts"] == {"all": {"lines": 9, "scores": {"alone": scores}}}
