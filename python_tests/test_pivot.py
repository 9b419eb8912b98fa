import json
import subprocess
import sys
from queue import Queue

import pytest
from tiny_models import make_multilingual_t5

from knnmt import Datastore, InputError, ModelError, Pair, Pivot, Translator
from knnmt.cli import _run

LINES = ["Save the document.", "", "Open %s, then <b>close</b> it.", "Print all pages?"]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Other weights than `tiny_t5`, and French to German too."""
    return make_multilingual_t5(tmp_path_factory.mktemp("many"), seed=1)


def leg(model, source, target, **settings):
    return Translator(model, source=source, target=target, threads=1, **settings)


@pytest.fixture(scope="module")
def pivot(tiny_t5, many):
    with Pivot(leg(tiny_t5, "en", "fr"), leg(many, "fr", "de")) as chain:
        yield chain


@pytest.fixture
def translate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, lines=LINES):
        (tmp_path / "in.txt").write_text("".join(f"{line}\n" for line in lines))
        _run(["translate", "in.txt", "-o", "out.txt", "--threads", "1", *map(str, arguments)])
        return (tmp_path / "out.txt").read_text().splitlines()

    return run


def test_a_chain_is_one_leg_after_the_other(pivot):
    expected = pivot.second.translate(pivot.first.translate(LINES, beam=2), beam=2)
    assert pivot.translate(LINES, beam=2) == list(pivot.stream(iter(LINES), beam=2)) == expected
    assert expected[1] == ""
    assert all(code in expected[2] for code in ("%s", "<b>", "</b>"))


def test_nbest_and_lengths_belong_to_the_second_leg(pivot):
    (middle,) = pivot.first.translate(LINES[:1], beam=3)
    (expected,) = pivot.second.results([middle], beam=3, nbest=3, max_length=4)
    (found,) = pivot.results(LINES[:1], beam=3, nbest=3, max_length=4)
    assert (found.texts, found.scores) == (expected.texts, expected.scores)
    assert " ".join(sentence.text for sentence in found.sentences) == middle


def test_a_line_comes_out_before_the_next_goes_in(pivot):
    source = Queue()
    translations = pivot.stream(iter(source.get, None), beam=1)
    for line in LINES:
        source.put(line)
        assert [next(translations)] == pivot.translate([line], beam=1)
    source.put(None)
    assert list(translations) == []


def test_a_fault_in_the_first_leg_reaches_the_reader(pivot):
    with pytest.raises(InputError, match="Line 2"):
        list(pivot.stream(["Save", 5]))
    with pytest.raises(InputError, match="one string"):
        pivot.translate("Save")


def test_legs_must_meet(pivot):
    with pytest.raises(ModelError, match=r"do not meet.* to de, .* from en"):
        Pivot(pivot.second, pivot.first)


def test_the_command_takes_two_models_or_one(translate, pivot, tiny_t5, many):
    languages = "--from", "en", "--via", "fr", "--to", "de", "--beam", 1
    two = translate("--model", tiny_t5, "--second-model", many, *languages)
    assert two == pivot.translate(LINES, beam=1)
    with leg(many, "en", "fr") as first:
        expected = pivot.second.translate(first.translate(LINES, beam=1), beam=1)
    assert translate("--model", many, *languages) == expected != two


def test_each_leg_uses_its_own_store_and_the_context(translate, tiny_t5, many, tmp_path):
    into = [Pair("Open", "Ouvrir", "verb"), Pair("Open", "Ouvert", "state")]
    onward = [Pair("Ouvrir", "Öffnen", "verb"), Pair("Ouvrir", "Los"), Pair("Ouvert", "Offen")]
    Datastore.build("a", into, model=tiny_t5, source="en", target="fr", threads=1)
    Datastore.build("b", onward, model=many, source="fr", target="de", threads=1)
    stores = ["--store", "a", "--via", "fr", "--second-store", "b"]
    assert translate(*stores, lines=["Open"]) == ["Offen"]

    (tmp_path / "in.po").write_text('msgctxt "verb"\nmsgid "Open"\nmsgstr ""\n')
    _run(["translate", "in.po", "-o", "out.po", "--threads", "1", *stores])
    assert 'msgstr "Öffnen"' in (tmp_path / "out.po").read_text()

    (tmp_path / "m.jsonl").write_text(json.dumps(["Ouvert", "Auf"]))
    second = "--second-model", many, "--second-memory", "m.jsonl"
    assert translate(*stores[:4], *second, lines=["Open"]) == ["Auf"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ("--second-model x", InputError, "needs the pivot language"),
        ("--via org/model", InputError, "--via takes a language"),
        ("--via de-DE", InputError, "must differ"),
        ("--via ro", ModelError, "First leg, to ro: .* does not translate from en to ro"),
        ("--via fr", ModelError, "Second leg, from fr, with no --second-model: .* fr to de"),
    ],
)
def test_mistakes_name_the_leg(translate, tiny_t5, arguments, error, message):
    with pytest.raises(error, match=message):
        translate("--model", tiny_t5, "--from", "en", "--to", "de", *arguments.split())


def test_a_reader_may_leave_while_both_legs_are_at_work(many, tmp_path):
    (tmp_path / "in.txt").write_text("Save the document.\n" * 20_000)
    arguments = ["--model", many, "--from", "en", "--via", "fr", "--to", "de", "--threads", "1"]
    command = [sys.executable, "-m", "knnmt", "translate", tmp_path / "in.txt", "--beam", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, *arguments], **pipes) as process:
        assert process.stdout.readline().strip()
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode > 0, errors  # not ended by a signal
    assert "Traceback" not in errors
