"""`Translator` and `knnmt translate`, on the tiny model."""

import signal
import subprocess
import sys
from dataclasses import fields
from queue import Queue

import numpy as np
import pytest

from knnmt import Datastore, InputError, Options, Pair, StoreError, Translator

LINES = [
    "Save the document.",
    "",
    "Open the file.",
    "   ",
    "Print all pages?",
    "Save the document.",
]
SHORT = {"max_length": 6}


@pytest.fixture(scope="module")
def translator(tiny_model):
    with Translator(tiny_model, device="cpu") as made:
        yield made


@pytest.fixture
def command(tiny_t5):
    model = "--model", str(tiny_t5), "--from", "en", "--to", "de"
    return [sys.executable, "-m", "knnmt", "translate", *model, "--device", "cpu"]


def run(command, text=""):
    return subprocess.run(command, input=text.encode(), capture_output=True)


@pytest.mark.parametrize("exact", [False, True])
def test_lines_come_out_in_order_and_blank_ones_as_they_were(translator, exact):
    alone = [translator.translate([line], exact=exact, **SHORT)[0] for line in LINES]
    assert (alone[1], alone[3]) == ("", "   ")
    assert len(set(alone)) == 5
    assert translator.translate(LINES * 150, exact=exact, **SHORT) == alone * 150
    assert list(translator.stream(iter(LINES * 150), exact=exact, **SHORT)) == alone * 150
    assert translator.translate([]) == []


def test_a_stream_answers_before_its_next_line_and_passes_on_its_error(translator):
    lines = Queue()

    def source():
        yield from iter(lines.get, None)
        raise OSError("the disk is gone")

    stream = translator.stream(source(), **SHORT)
    for line in LINES:
        lines.put(line)
        assert [next(stream)] == translator.translate([line], **SHORT)
    lines.put(LINES[0])
    lines.put(None)
    assert [next(stream)] == translator.translate(LINES[:1], **SHORT)
    with pytest.raises(OSError, match="disk"):
        next(stream)


def test_nbest_is_ranked_and_samples_depend_on_seed_and_line(translator):
    (found,) = translator.results(LINES[:1], nbest=4, **SHORT)
    assert len(found.texts) == 4
    assert found.scores == sorted(found.scores, reverse=True)
    samples = [
        translator.translate(LINES[:1] * 8, sampling=True, beam=1, seed=seed, **SHORT)
        for seed in (1, 1, 2)
    ]
    assert samples[0] == samples[1] != samples[2]
    assert len(set(samples[0])) > 1


def test_a_sentence_that_loops_is_searched_again(translator, tmp_path, caplog):
    def loop(distances, tokens, log_probs):
        stuck = np.full_like(log_probs, -30)
        stuck[:, [20, translator.model.tokens.eos]] = 0, -10
        return stuck

    store = Datastore.build(tmp_path / "store", [("Open", "Offen")], model=translator.engine)

    def tokens(**options):
        (found,) = translator.results(["Save"], stores=[store], mixer=loop, beam=1, **options)
        return found.sentences[0].hypotheses[0].tokens[:-1]

    assert tokens() == [20] * 4
    assert not caplog.records
    assert len(tokens(exact=True)) > 20
    assert "ran to the limit" in caplog.text


def test_stored_translations_are_reused_by_store_and_context(translator, tmp_path):
    def build(name, *pairs):
        return Datastore.build(tmp_path / name, pairs, model=translator.engine)

    general = build("general", ("Open", "Offen"), ("Close", "Zu"))
    own = build("own", Pair("Open", "Öffnen", "menu"), Pair("Open", "Geöffnet", "state"))
    found = translator.translate(
        ["Open", "Open", "Close"], contexts=["menu", "state", None], stores=[own, general]
    )
    assert found == ["Öffnen", "Geöffnet", "Zu"]
    assert translator.translate(["Open"], stores=[general, own]) == ["Offen"]
    for options in ({"exact": True}, {"sampling": True}):
        (result,) = translator.results(["Open"], stores=[general], **options, **SHORT)
        assert not result.reused


def test_any_number_of_sources_is_looked_up_at_once(translator, tmp_path):
    stored = {"Open": "Offen", "Close": "Zu"} | {f"Line {i}": f"Zeile {i}" for i in range(30)}
    store = Datastore.build(tmp_path / "store", stored.items(), model=translator.engine)
    sources = ["Open", *(f"Line {i}" for i in range(40_000)), "Close", "Open"]
    assert store.lookup(sources) == list(map(stored.get, sources))
    assert store.lookup([]) == []


def test_a_store_of_another_language_is_refused(translator, tiny_t5, tmp_path):
    store = Datastore.build(tmp_path / "store", [("Open", "Offen")], model=translator.engine)
    with pytest.raises(StoreError, match=r"en to de.*en to fr"):
        Translator(store=store, target="fr")


@pytest.mark.parametrize(
    ("lines", "options", "cause"),
    [
        ("Save.", {}, "list of lines"),
        (["Save.", 3], {}, "Line 2: expected text"),
        (["\ud800"], {}, "Line 1 is not valid Unicode"),
        (["Save. " * 2000], {"exact": True}, "tokens, and the model takes"),
        (["Save."], {"beem": 2}, "Unknown option: beem"),
        (["Save."], {"beam": 0}, "beam: expected 1 to 256"),
        (["Save."], {"beam": 2.5}, "beam: expected int"),
        (["Save."], {"knn_weight": float("nan")}, "knn_weight: expected 0 to 1"),
        (["Save."], {"nbest": 6}, "cannot exceed beam"),
        (["Save."], {"top_k": 6}, "only with sampling"),
    ],
)
def test_mistakes_are_named(translator, lines, options, cause):
    with pytest.raises(InputError, match=cause):
        translator.translate(lines, **options)


def test_the_command_gives_what_python_gives(translator, command, tmp_path):
    expected = "".join(f"{line}\n" for line in translator.translate(LINES, beam=2, **SHORT))
    command += ["--beam", "2", "--max-length", "6"]
    assert run(command, "\n".join(LINES)).stdout.decode() == expected
    path = tmp_path / "text.en"
    path.write_text("\ufeff" + "\r\n".join(LINES) + "\r\n", "utf-8")
    assert run([*command, str(path), "-o", str(path)]).returncode == 0
    assert path.read_text("utf-8") == expected


def test_the_command_has_every_option_and_imports_no_torch(command):
    shown = run([*command, "--help"]).stdout.decode()
    assert all(f"--{each.name.replace('_', '-')}" in shown for each in fields(Options))
    imports = run([sys.executable, "-X", "importtime", *command[1:]], "Save.\n").stderr.decode()
    assert "numpy" in imports
    assert "torch" not in imports
    assert "transformers" not in imports


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--beam", "many"], "--beam"),
        (["--beam", "0"], "beam"),
        (["--to", "ja"], "ja"),
        (["--store", "absent.store"], "absent.store"),
        (["absent.txt"], "absent.txt"),
        (["--precision", "int3"], "int3"),
    ],
)
def test_a_mistake_on_the_command_line_is_one_line(command, arguments, cause):
    result = run([*command, *arguments])
    assert result.returncode in (1, 2)
    (line,) = result.stderr.decode().splitlines()
    assert cause in line
    assert not result.stdout


def test_the_command_answers_an_open_pipe_and_stops_quietly_on_ctrl_c(command):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*command, "--max-length", "6"], **pipes) as process:
        process.stdin.write(b"Save the document.\n")
        process.stdin.flush()
        assert process.stdout.readline().strip()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 130
        assert not process.stderr.read().strip()
