"""The benchmark's own logic, on a tiny model. No test here judges a speed."""

import argparse
import json
import lzma
import math
import shutil
import sys
from dataclasses import replace

import pytest
from tiny_models import SENTENCES, make_t5

from bench import monolingual, ours, processes, quality, serving, settings, speed, vanilla
from bench.report import Report
from bench.systems import Setting, System, isolated, measure, prepare
from bench.timing import Timer
from bench.workspace import Workspace, publishing, spread
from knnmt import Translator
from knnmt.options import Options

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")

ENGLISH, GERMAN = " ".join(SENTENCES[1:4]).split(), " ".join(SENTENCES[4:7]).split()
CT2, TRANSFORMERS = System("ctranslate2"), System("transformers")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, tiny_t5):
    from transformers import AutoTokenizer

    root = tmp_path_factory.mktemp("bench")
    model = shutil.copytree(tiny_t5, root / "model")
    AutoTokenizer.from_pretrained(model).save_pretrained(model)
    workspace = Workspace(str(model), "tiny-de", root / "data", root / "cache")
    (root / "data/tiny-de").mkdir(parents=True)
    for split, length in [("train", 5), ("dev", 2), ("test", 3)]:
        for path, words in zip(workspace.files(split), (ENGLISH, GERMAN), strict=True):
            lines = [" ".join(words[i : i + length]) + "\n" for i in range(24)]
            path.write_bytes(lzma.compress("".join(lines).encode()))
    return workspace


def arguments(workspace, json_path):
    names = ("model", "corpus", "data", "cache")
    return [f"--{name}={getattr(workspace, name)}" for name in names] + [f"--json={json_path}"]


def test_a_sample_covers_the_whole_range():
    assert spread(list(range(100)), 5) == [10, 30, 50, 70, 90]
    assert spread([1, 2], 5) == spread([1, 2], None) == [1, 2]


def test_an_interrupted_write_caches_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), publishing(tmp_path / "keys") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert not (tmp_path / "keys").exists()


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("batch", [1, 8, 32])
def test_the_search_finds_the_fastest_setting(workers, batch):
    environments = [{"CT2_USE_MKL": "0"}, {"CT2_USE_MKL": "1"}]

    def speed_of(setting):
        misses = (setting.workers != workers) + (setting.env != environments[1])
        return -misses - abs(math.log2(setting.batch / batch))

    found = settings.climb(speed_of, CT2, 128, 4, environments)

    assert found == Setting(4 // workers, workers, batch, environments[1])


def test_slow_systems_get_whole_batches_of_the_sorted_text(workspace):
    timer = Timer(workspace, argparse.Namespace(split="test", slow_lines=8))
    timer.settings[TRANSFORMERS] = Setting(1, batch=4)
    ordered = workspace.by_length(workspace.pairs("test")[0])

    assert timer.lines(TRANSFORMERS) == ordered[4:8] + ordered[16:20]


def test_peak_memory_is_the_measured_process_alone():
    _, small = isolated("random:randbytes", 1)
    _, large = isolated("random:randbytes", 50_000_000)

    assert small + 50 < large
    assert small < 200  # this process holds PyTorch, and must not be counted


def test_the_pipe_notices_a_command_that_waits_for_all_input(monkeypatch):
    def streams(code):
        outputs, *_, streamed = processes.through_pipe([sys.executable, "-uc", code], ["a", "b"])
        assert outputs == ["a", "b"]
        return streamed

    assert streams("import sys\nfor line in sys.stdin: print(line, end='')")
    monkeypatch.setattr(processes, "PATIENCE", 0.2)
    assert not streams("import sys; print(sys.stdin.read(), end='')")


def test_a_missed_target_is_reported(workspace):
    report = Report(workspace)

    quality.check_bleu(report, "test", {"default": 50, "vanilla": 48.5, "exact": 50.2, "alone": 9})

    assert [(check["check"], check["met"]) for check in report.checks] == [
        ("test: BLEU, default minus exact", "yes"),
        ("test: BLEU, default minus vanilla", "NO"),
    ]


def test_vanilla_recalls_its_store_in_input_order(workspace, monkeypatch):
    monkeypatch.setattr(vanilla, "INDEX", "IVF2,Flat")
    monkeypatch.setattr(vanilla, "TEMPERATURES", (0.01, 10))
    monkeypatch.setattr(vanilla, "WEIGHTS", (0.01, 0.99))
    train = workspace.files("train")
    monkeypatch.setattr(Workspace, "files", lambda *_: train)
    sources, targets = workspace.pairs("train", 6)
    system = vanilla.Vanilla(workspace, threads=1)

    system.open_store()

    # Dev is the store's own text here, so the tuning must choose to trust it.
    assert (system.retrieval.weight, system.retrieval.temperature) == (0.99, 0.01)
    assert system.retrieval.index.ntotal == workspace.count_tokens(workspace.pairs("train")[1])
    assert system.translate(sources, beam=2, batch=4) == targets


def test_ctranslate2_keeps_the_input_order(workspace):
    lines, _ = workspace.pairs("test", 5)
    greedy = replace(CT2, beam=1)
    prepare(workspace, greedy)

    bulk = measure(workspace, greedy, Setting(1, workers=2, batch=1), lines)
    singly = measure(workspace, replace(greedy, one_at_a_time=True), Setting(1, batch=1), lines)

    assert bulk.outputs == singly.outputs
    assert len(set(bulk.outputs)) == len(singly.calls) == 5


def test_speed_compares_both_sides_on_the_same_lines(workspace, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(settings, "_search", lambda *_: Setting(1, batch=4))
    sizes = ["--lines=4", "--pipe-lines=10", "--repeats=1"]

    speed.main(["ctranslate2", "pipe", *sizes, *arguments(workspace, tmp_path / "speed.json")])

    results = json.loads((tmp_path / "speed.json").read_text())
    theirs, own, *piped = results["rows"]
    assert [row["lines"] for row in (theirs, own, *piped)] == [4, 4, 1, 10]
    assert results["checks"][0]["value"] == own["tokens_per_second"] / theirs["tokens_per_second"]
    assert all(0 < row["private_mb"] < row["peak_mb"] for row in piped)
    assert results["checks"][-1]["met"] == "yes"  # the command streams
    assert results["signature"] in capsys.readouterr().out


def test_quality_finds_parity_with_transformers(workspace, tmp_path):
    quality.main(
        ["parity", "--lines=3", "--splits=test", *arguments(workspace, tmp_path / "q.json")]
    )

    (check,) = json.loads((tmp_path / "q.json").read_text())["checks"]
    assert check["value"] == 100


def test_the_shortcuts_are_set_against_the_same_text_handling(workspace, monkeypatch):
    asked = []
    monkeypatch.setattr(Translator, "translate", lambda _, lines, **given: asked.append(given))
    for name in ("default", "no-shortcuts"):
        ours.load(workspace, replace(quality.SYSTEMS[name], store=False), Setting(1))([])
    default, without = (Options(**given) for given in asked)
    assert default.takes_shortcuts and not (without.takes_shortcuts or without.exact)


def test_the_large_store_has_every_corpus_and_no_held_out_line(workspace, tmp_path):
    both = replace(workspace, data=shutil.copytree(workspace.data, tmp_path / "data"))
    (both.data / "other-de").mkdir()
    leaked = both.pairs("test")[0][0]
    texts = f"New.\n{leaked}\n", "Neu.\nAlt.\n"
    for path, text in zip(replace(both, corpus="other-de").files("train"), texts, strict=True):
        path.write_bytes(lzma.compress(text.encode()))

    pairs = list(ours.all_corpora(both))

    assert pairs[0] == ("New.", "Neu.")
    assert next(zip(*both.pairs("train"), strict=True)) == pairs[1]
    assert leaked not in dict(pairs)


def test_a_larger_sample_of_lines_holds_the_smaller():
    small, large = (monolingual.nested_spread(1000, count) for count in (100, 300))
    assert set(small) < set(large)
    assert {number // 20 for number in small} == set(range(50))


def test_the_monolingual_benchmark_reads_no_source_side(workspace, tmp_path):
    config = make_t5(tmp_path / "reverse") / "config.json"
    config.write_text(config.read_text().replace("en_to_de", "de_to_en"))
    alone = replace(workspace, data=shutil.copytree(workspace.data, tmp_path / "data"))
    alone.files("train")[0].unlink()
    sizes = ["--train-lines=4", "--lines=2", f"--reverse-model={config.parent}"]

    monolingual.main([*sizes, *arguments(alone, tmp_path / "m.json")])

    results = json.loads((tmp_path / "m.json").read_text())
    without, with_store = results["rows"]
    assert results["checks"][0]["value"] == with_store["bleu"] - without["bleu"]


def test_the_serving_benchmark_finds_no_error_or_lost_write(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "OVERLOAD_SECONDS", 0.05)
    serving.main([*arguments(workspace, tmp_path / "out.json"), "--lines=4", "--soak-seconds=1"])
    checks = json.loads((tmp_path / "out.json").read_text())["checks"]
    must_be_none = [check["value"] for check in checks if check.get("target") == "at most 0"]
    assert must_be_none == [0] * 5
    assert next(check["value"] for check in checks if check["check"].endswith("additions"))
