import io
import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from store_helpers import assert_entries_match_pairs, make_pairs, use_quick_calibration
from tiny_models import make_multilingual_t5

from knnmt import BackTranslator, Datastore, InputError, ModelError, Pair, Translator
from knnmt.cli import _run
from knnmt.corpus import read_pairs
from knnmt.models import load_model
from knnmt.pending import Translation
from knnmt.store import steadying

LINES = ["Die Datei öffnen", "Drucken Sie %s und <b>alle</b> Seiten", "Alle Seiten kopieren"]
MANY = [f"{target} {number}" for number, (_, target) in enumerate(make_pairs(300))]
LANGUAGES = {"source": "fr", "target": "de", "threads": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_multilingual_t5(tmp_path_factory.mktemp("both-ways"))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KNNMT_CACHE", str(tmp_path / "cache"))
    use_quick_calibration(monkeypatch)
    Path("help.de").write_text("\n".join(LINES))


@pytest.fixture
def knnmt(folder):
    def run(command):
        model = "--model {0} --from fr --to de" * command.startswith("build")
        _run([word.format(folder) for word in f"{command} --store s {model}".split()])

    return run


@pytest.fixture
def reverse(monkeypatch):
    """Makes the reverse model answer by a function, and lists what it was asked."""

    def install(answer):
        def results(self, lines, **options):
            for line in lines:
                asked.append(line)
                yield Translation([answer(line)], [0.0])

        asked = []
        monkeypatch.setattr(Translator, "results", results)
        return asked

    return install


def back_translate(folder, lines, **settings):
    with BackTranslator(folder, **LANGUAGES, **settings) as back:
        return list(back.pairs(lines)), back.report


def saved_bytes():
    return b"".join(path.read_bytes() for path in Path("cache/back-translations").iterdir())


def test_a_store_from_text_and_real_pairs(knnmt, folder, capsys):
    Path("real.tsv").write_text("Fermer\tSchließen\n")
    knnmt("build real.tsv --monolingual help.de --reverse-model {} --reverse-beam 2")
    assert "Read 1 pair.\nBack-translated 3 lines.\nBuilt s: 4 pairs" in capsys.readouterr().err

    with Translator(folder, source="de", target="fr", threads=1) as translator:
        sources = translator.translate(LINES, beam=2)
    assert all(code in sources[1] for code in ("%s", "<b>", "</b>"))
    expected = [Pair("Fermer", "Schließen", origin="real.tsv")]
    for both in zip(sources, LINES, strict=True):
        expected.append(Pair(*both, origin="help.de", synthetic=True))
    store = Datastore("s")
    assert list(store.pairs()) == expected
    assert_entries_match_pairs(store, store.load_model())
    assert store.lookup(["Fermer", *sources]) == ["Schließen", None, None, None]
    assert sources[0].encode() not in saved_bytes()

    knnmt("info")
    assert "4 (3 synthetic)" in capsys.readouterr().out
    for name in ("out.tmx", "out.tsv", "out.csv", "out.jsonl"):
        knnmt(f"export {name}")
        assert list(read_pairs(name, "fr", "de")) == expected


def test_steadying_halves_the_noise_in_synthetic_keys_and_spares_real_ones(monkeypatch):
    monkeypatch.setattr(steadying, "BLOCK_ENTRIES", 5000)
    random = np.random.default_rng(0)
    right, noise = random.standard_normal((2, 1000, 10, 8), np.float32)
    copying = right @ np.linalg.qr(random.standard_normal((8, 8)))[0].astype(np.float32) + 3
    real = np.arange(1000) % 7 == 0
    sentences = [
        steadying.Keyed(pair, 0, [], right[pair] + noise[pair], None if real[pair] else keys)
        for pair, keys in enumerate(copying)
    ]

    steadied = list(steadying.steadied(sentences))

    assert [each.pair for each in steadied] == list(range(1000))
    keys = np.array([each.keys for each in steadied])
    np.testing.assert_array_equal(keys[real], (right + noise)[real])
    assert (keys - right)[~real].std() == pytest.approx(0.5, abs=0.02)


def test_a_build_steadies_only_the_keys_of_synthetic_pairs(folder, monkeypatch):
    monkeypatch.setattr(steadying, "FEWEST_ENTRIES", 100)

    def columns(name, synthetic):
        pairs = [Pair(*both, synthetic=n in synthetic) for n, both in enumerate(make_pairs(60))]
        with Datastore.build(name, pairs, model=folder, key_dtype="float32", **LANGUAGES) as store:
            return store.generation().columns[0]

    plain, mixed = columns("plain", ()), columns("mixed", range(1, 60, 2))

    for name in ("values", "pairs", "positions"):
        np.testing.assert_array_equal(mixed[name], plain[name])
    moved = (mixed["keys"] != plain["keys"]).any(axis=1)
    np.testing.assert_array_equal(moved, plain["pairs"] % 2 == 1)


def test_explain_marks_synthetic_pairs(knnmt, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    knnmt("build --monolingual help.de --reverse-model {}")
    knnmt("explain Ouvrir --knn-weight 1")
    assert "(help.de, synthetic)" in capsys.readouterr().out
    knnmt("explain Ouvrir --knn-weight 1 --json")
    (sentence,) = json.loads(capsys.readouterr().out)["sentences"]
    assert sentence["tokens"][0]["neighbors"][0]["synthetic"] is True


def test_added_text_corrects_nothing_and_is_added_once(knnmt, reverse, capsys):
    Path("real.tsv").write_text("Ouvrir\tDas Fenster öffnen\n")
    knnmt("build real.tsv")
    reverse(lambda line: "Ouvrir")
    for said in ("Added 3 pairs.", "Added 0 pairs; 3 already there."):
        knnmt("add --monolingual help.de --reverse-model {}")
        assert said in capsys.readouterr().err
    store = Datastore("s")
    assert store.lookup(["Ouvrir"]) == ["Das Fenster öffnen"]
    assert (store.info()["pairs"], store.info()["replaced_pairs"]) == (4, 0)
    assert store.generation().manifest.emphasized == []


def test_blank_repeated_and_unchanged_lines_are_left_out(folder, reverse):
    asked = reverse({"Datei": "fichier", "OK.": "ok", "42": "42", "Ja": ""}.get)
    pairs, report = back_translate(folder, ["Datei", " ", "OK.", "\ufeffDatei ", "42", "Ja"])
    assert pairs == [Pair("fichier", "Datei", synthetic=True)]
    assert len(asked) == 4
    assert str(report) == (
        "Back-translated 1 line; skipped 4 "
        "(2 unchanged by the model, 1 repeated, 1 with an empty translation)."
    )


def test_an_empty_translation_makes_no_pair(folder):
    model = load_model(folder, "de", "fr")
    silent = replace(model, defaults={"min_length": 0, "max_length": 0})
    assert back_translate(silent, LINES)[0] == []


def test_a_capital_that_the_model_lacks_is_read_in_lower_case(folder, reverse):
    asked = reverse(lambda line: "Ouvrir")
    assert back_translate(folder, ["Datei Öffnen Ω"])[0][0].target == "Datei Öffnen Ω"
    assert asked == ["Datei öffnen Ω"]


def test_an_interrupted_run_loses_no_line(folder, reverse):
    def interrupt(stage, done, total):
        assert total == len(MANY)
        if done == 250:
            raise KeyboardInterrupt

    asked = reverse(lambda line: line[::-1])
    with pytest.raises(KeyboardInterrupt):
        back_translate(folder, MANY, progress=interrupt)
    assert asked[0][::-1].encode() in saved_bytes()
    pairs, report = back_translate(folder, ["Neu dabei", *MANY])
    assert [pair[:2] for pair in pairs] == [(line[::-1], line) for line in ["Neu dabei", *MANY]]
    assert (report.resumed, len(asked)) == (250, len(MANY) + 1)
    assert asked[0][::-1].encode() not in saved_bytes()


def test_work_is_saved_as_it_goes_and_another_run_may_share_the_file(folder, reverse, monkeypatch):
    monkeypatch.setattr("knnmt.monolingual._SAVE_SECONDS", 0)
    monkeypatch.setattr("knnmt.monolingual._READ_AT_ONCE", 4)
    reverse(lambda line: line[::-1])
    resumed = []

    def meanwhile(stage, done, total):
        if done == 5:
            resumed.append(back_translate(folder, MANY[:10])[1].resumed)

    pairs, _ = back_translate(folder, MANY[:10], progress=meanwhile)
    assert [pair.source for pair in pairs] == [line[::-1] for line in MANY[:10]]
    assert resumed == [5]


def test_work_outlasts_a_failed_build(knnmt, reverse, monkeypatch):
    asked = reverse(lambda line: line[::-1])
    with monkeypatch.context() as patch:
        patch.setattr("knnmt.store.build.publish", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            knnmt("build --monolingual help.de --reverse-model {}")
    knnmt("build --monolingual help.de --reverse-model {}")
    assert len(asked) == Datastore("s").info()["pairs"] == 3


def test_kept_work_serves_only_the_same_model_and_beam(folder, reverse, tmp_path):
    reverse(lambda line: line[::-1])
    other = make_multilingual_t5(tmp_path / "other", seed=1)
    runs = [(folder, 1), (folder, 1), (folder, 2), (other, 1)]
    reports = [back_translate(model, LINES, beam=beam, keep="work")[1] for model, beam in runs]
    assert [report.resumed for report in reports] == [0, 3, 0, 0]


def test_abandoned_work_is_erased_after_a_month(folder, reverse):
    reverse(lambda line: line[::-1])
    back_translate(folder, [])
    path = Path("cache/back-translations/saved.sqlite")
    back_translate(folder, ["Alter Text"], keep=path)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE saved SET time = time - 31 * 24 * 3600")
    back_translate(folder, ["Neuer Text"], keep=path)
    back_translate(folder, [])
    assert b"txeT reueN" in saved_bytes()
    assert b"txeT retlA" not in saved_bytes()


def test_a_model_that_copies_is_stopped_early(folder, reverse):
    asked = reverse(lambda line: line)
    for _ in range(2):
        with pytest.raises(InputError, match=r"left 200 of 200 lines unchanged.* is in de"):
            back_translate(folder, MANY)
    assert len(asked) == 200


def test_a_model_of_the_wrong_direction_is_refused(folder, tiny_t5):
    for model in (tiny_t5, load_model(folder, "fr", "de")):
        with pytest.raises(ModelError, match="must translate from de to fr"):
            BackTranslator(model, **LANGUAGES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give files of pairs"),
        ("--monolingual help.de", "needs --reverse-model"),
        ("real.tsv --reverse-model {}", "needs text"),
        *(
            (f"--monolingual help.de --reverse-model {{}} {more}", message)
            for more, message in [
                ("--monolingual help.fr", "named as fr"),
                ("--monolingual real.tsv", "file of pairs"),
                ("--monolingual help.docx", "plain text"),
                ("--monolingual absent.txt", "Cannot read absent.txt"),
                ("--monolingual latin.txt", "line 2: not UTF-8"),
                ("--monolingual long.txt", "Line 1 of long.txt"),
                ("real.tsv", "expected a source and a target"),
                ("--key-dtype int4", "key_dtype"),
            ]
        ),
    ],
)
def test_mistakes_cost_no_translating(knnmt, reverse, arguments, message):
    asked = reverse(str.upper)
    files = {"help.fr": b"Oui", "real.tsv": b"one cell", "latin.txt": b"a\n\xe4"}
    for name, content in (files | {"long.txt": b"a " * 60_000}).items():
        Path(name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        knnmt(f"build {arguments}")
    assert asked == []
    assert not Path("s").exists()


def test_a_damaged_file_of_saved_work_is_named(folder):
    Path("work").write_text("not a database")
    with pytest.raises(InputError, match=r'"work".*delete the file'):
        back_translate(folder, LINES, keep="work")


def test_the_progress_bar_follows_both_kinds_of_input(knnmt, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    Path("real.tsv").write_text("Fermer\tSchließen\n")
    knnmt("build real.tsv --monolingual help.de --reverse-model {}")
    assert "Back-translating" in terminal.getvalue()
    assert "Built s: 4 pairs" in terminal.getvalue()
