import json
import shutil
import sys
from pathlib import Path

import pytest
import toy_languages
from sacrebleu import corpus_bleu

from knnmt import Datastore, InputError, ModelError, Translator, cli
from knnmt.evaluation import evaluate
from knnmt.unsupervised import Shape, distill, run, train, word_by_word
from knnmt.unsupervised.judging import Judgement

TEXTS = toy_languages.texts()
TEST = toy_languages.pairs(60, 3)
QUICK = {"source": "eo", "target": "la", "shape": Shape(16, 32), "threads": 1, "device": "cpu"}
QUICK |= {"learning_rate": 0.02, "dictionary": list(toy_languages.DICTIONARY.items())[::2]}
KEPT = Path(__file__).parent / "stores/unsupervised-format-1"


def bleu(outputs, side=1):
    return corpus_bleu(list(outputs), [[pair[side] for pair in TEST]]).score


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("unsupervised") / "toy.model"
    train(path, *TEXTS, iterations=300, **QUICK)
    return path


@pytest.fixture
def command(monkeypatch, capfd):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["knnmt", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert ended.value.code == status
        return capfd.readouterr()

    return call


@pytest.mark.parametrize("side", [0, 1])
def test_it_learns_the_words_and_their_order_without_pairs(model, side):
    lines, target = [pair[1 - side] for pair in TEST], ("eo", "la")[side]
    with Translator(model, target=target) as translator:
        ours = bleu(translator.translate(lines), side)
    baseline = bleu(word_by_word(model, lines, target=target), side)
    assert ours > 85 and 40 < baseline < ours - 15


def test_the_report_names_the_best_round_trip(model):
    report = json.loads((model / "report.json").read_text())
    assert report["best"] == max(report["history"][4:], key=lambda each: each["round_trip_bleu"])
    assert report["best"]["copy_rate"] == 0 and len(report["history"]) == 20
    assert ["has only" in each for each in report["warnings"]] == [True, True]


def test_it_is_a_model_like_any_other(model, tmp_path):
    source, target = TEST[0]
    renamed = target.replace(target.split()[1], "Zoë")
    store = Datastore.build(tmp_path / "store", [(source, renamed)], model=model, target="la")
    with Translator(store=store.path) as translator:
        paper = {"k": 1, "knn_weight": 1.0, "knn_temperature": 1.0, "exact": True}
        assert translator.translate([source], **paper) == [renamed]
        assert evaluate(translator, TEST[1:]).parts["all"].scores["alone"]["BLEU"].value > 85
        line = TEST[1][0].replace(" ", " Quux 42 <b>%s</b> ", 1)
        (output,) = translator.translate([line], stores=[])
        assert all(output.count(each) == 1 for each in ("Quux", "42", "<b>%s</b>"))
        (explained,) = translator.explain([TEST[1][0].replace(" ", " Quux ", 1)])
        assert "".join(t.text for t in explained.sentences[0].tokens) == explained.translation


def test_a_stopped_run_goes_on_to_the_same_bits(tmp_path, monkeypatch):
    def stop(status):
        if status.iteration == 14:
            raise KeyboardInterrupt

    monkeypatch.setattr(run, "_JUDGEMENTS", 4)
    settings = QUICK | {
        "iterations": 20,
        "stride": 2,
        "parallel": TEST,
        "subwords": 150,
        "warm_start": 0.3,
    }
    train(tmp_path / "whole", *TEXTS, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "parts", *TEXTS, progress=stop, **settings)
    with pytest.raises(ModelError, match="unfinished run with other text or settings"):
        train(tmp_path / "parts", *TEXTS, seed=2, **settings)
    seen = []
    report = train(tmp_path / "parts", *TEXTS, progress=seen.append, **settings)
    assert [status.iteration for status in seen] == list(range(12, 21, 2))
    assert report["best"]["iteration"] > 14
    whole, parts = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "parts")
    )
    assert whole == parts and not (tmp_path / "parts/checkpoint.safetensors").exists()


def test_a_student_learns_from_its_teacher(model, tmp_path):
    def respelled(text):
        return text.replace("a", "y")

    pairs = [(respelled(text), text) for text in TEXTS[0]]
    settings = {key: QUICK[key] for key in ("shape", "threads", "device", "learning_rate")}
    with Translator(model, target="la") as teacher:
        distill(tmp_path / "student", pairs, teacher, source="io", iterations=120, **settings)
    with Translator(tmp_path / "student", target="la") as student:
        assert bleu(student.translate(respelled(source) for source, _ in TEST)) > 80


def test_copying_is_a_collapse_and_loses_to_any_translation():
    copying, repeating, working = Judgement(99, 0.9, 1), Judgement(5, 0, 0.1), Judgement(20, 0.1, 1)
    assert working.merit > copying.merit and working.collapse is None
    assert "copies 90%" in copying.collapse and "only 10%" in repeating.collapse


def test_a_model_that_only_copies_is_reported(tmp_path, caplog):
    report = train(
        tmp_path / "model", TEXTS[0], TEXTS[0][::-1], iterations=20, **QUICK | {"dictionary": ()}
    )
    assert "collapsed: it copies" in report["warnings"][-1] and "collapsed" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "EO"}, "two different languages"),
        ({"method": "supervised"}, "needs pairs"),
        ({"method": "magic"}, "expected one of back-translation"),
        ({"minutes": float("nan")}, "positive number"),
        ({"epochs": 3}, "no training setting epochs"),
        ({"mapped": True}, "already share a space"),
        ({"longest": 3}, "too small: it has 0 lines"),
        ({"dictionary": [("no", "such")]}, "No pair of the dictionary"),
    ],
)
def test_mistakes_are_named_and_leave_the_folder_free(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "model", *TEXTS, **QUICK | change)
    assert not list(tmp_path.glob("model/*"))


def test_nothing_is_overwritten(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, holds in [
        (model, "finished model"),
        (tmp_path, "something else"),
        (tmp_path / "notes.txt", "something else"),
    ]:
        with pytest.raises(ModelError, match=holds):
            train(path, *TEXTS, iterations=1, **QUICK)


def test_a_damaged_or_newer_model_is_refused(model, tmp_path):
    path = shutil.copytree(model, tmp_path / "model")
    (path / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"Cannot read .*model\.safetensors"):
        Translator(path, target="la")
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"format": 99}))
    with pytest.raises(ModelError, match="Upgrade knnmt"):
        Translator(path, target="la")


def test_a_model_of_format_1_still_translates():
    with Translator(KEPT, target="la") as translator:
        assert bleu(translator.translate(source for source, _ in TEST)) > 85


def test_the_stages_alone_lead_to_a_model(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, lines in zip(("eo", "la"), TEXTS, strict=True):
        Path(language).write_text("\r\n\r\n".join(lines))
        command("unsupervised", "embed", language, f"{language}.vec", "--threads", 1)
    assert command("unsupervised", "tokenize", "eo").out.startswith(
        TEXTS[0][0].lower()[:-1] + " ￭.\n\n"
    )
    Path("gold").write_text("".join(f"{a} {b}\n" for a, b in toy_languages.DICTIONARY.items()))
    command("unsupervised", "map", "eo.vec", "la.vec", "a.vec", "b.vec", "--dictionary", "gold")
    assert (
        "on the 56 of 56"
        in command("unsupervised", "dictionary", "a.vec", "b.vec", "--against", "gold").out
    )
    flags = "--from eo --to la --output m --minutes 0.03 --threads 1 --vectors a.vec b.vec --mapped"
    told = command("unsupervised", "train", "eo", "la", *flags.split()).err
    assert "left  round trip" in told and 'Saved "m"' in told
    Path("test").write_text("\n".join(source for source, _ in TEST))
    output = command("unsupervised", "word-by-word", "--model", "m", "--to", "la", "test").out
    assert bleu(output.splitlines()) > 40
    assert (
        "already holds"
        in command("unsupervised", "train", "eo", "la", *flags.split(), status=1).err
    )
