"""knnmt against a real fairseq, where KNNMT_FAIRSEQ_PYTHON names a Python that has it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from fairseq_oracle.cases import SEARCHES, kept_lines
from fairseq_oracle.compare import assert_same_lines, assert_same_values

import knnmt
from knnmt.cli import generate as commands

HERE = Path(__file__).parent
FAIRSEQ = os.environ.get("KNNMT_FAIRSEQ_PYTHON")
pytestmark = pytest.mark.skipif(not FAIRSEQ, reason="set KNNMT_FAIRSEQ_PYTHON; see docs/fairseq.md")


def run_with_fairseq(*arguments):
    ours = {"PYTHONPATH": str(Path(knnmt.__file__).parents[1])}
    environment = os.environ | ours | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    done = subprocess.run(
        [FAIRSEQ, "-m", *arguments], cwd=HERE, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
    return done.stdout


def by_sentence(output):
    """torch's sort leaves equally long sentences in no fixed order within a large batch."""
    return sorted(kept_lines(output, "STHDPAG"), key=lambda line: line.split()[0][2:])


def test_the_recording_is_what_fairseq_does(tmp_path):
    run_with_fairseq("fairseq_oracle.record", tmp_path / "now.json")
    now = json.loads((tmp_path / "now.json").read_text())
    recorded = json.loads((HERE / "fairseq_oracle" / "recorded.json").read_text())
    assert now.keys() == recorded.keys()
    for name in now:
        same = assert_same_values if name.startswith("python ") else assert_same_lines
        same(recorded[name], now[name])


def test_loaded_modules_generate_as_in_fairseq(tmp_path):
    assert "old_names" in run_with_fairseq("fairseq_oracle.modules", tmp_path)


@pytest.fixture(scope="module")
def trained(shared_data, tmp_path_factory):
    """KNNMT_FAIRSEQ_MODELS names a folder that keeps the models between runs."""
    folder = Path(os.environ.get("KNNMT_FAIRSEQ_MODELS") or tmp_path_factory.mktemp("trained"))
    if not (folder / "b" / "checkpoint_last.pt").exists():
        script = HERE / "fairseq_oracle" / "train.sh"
        subprocess.run([script, FAIRSEQ, shared_data / "multi30k", folder], check=True)
    return folder.resolve()


@pytest.mark.parametrize(
    ("models", "flags"),
    [
        *(("a", search) for search in SEARCHES),
        ("b", SEARCHES[1]),
        ("b", "--beam 5 --nbest 5 --prefix-size 2 --unkpen -2 --temperature 1.3 --min-len 9"),
        ("ab", SEARCHES[2]),
        ("ab", "--score-reference --print-alignment"),
        (
            "a",
            "--beam 4 --lenpen 0.6 --max-len-a 1.2 --max-len-b 10 --tokenizer moses --remove-bpe",
        ),
    ],
)
def test_trained_models_generate_as_in_fairseq(trained, models, flags, capsys):
    path = ":".join(str(trained / name / "checkpoint_last.pt") for name in models)
    # Every fifth batch: 200 of the 1,000 test sentences.
    batches = "--batch-size 20 --distributed-world-size 5 --required-batch-size-multiple 1"
    argv = [str(trained / "bin"), "--path", path, *f"-s de -t en --cpu {batches} {flags}".split()]
    theirs = by_sentence(run_with_fairseq("fairseq_cli.generate", *argv))
    commands.generate([*argv, "--threads", "1"])
    assert sum(line.startswith("S-") for line in theirs) == 200
    assert_same_lines(by_sentence(capsys.readouterr().out), theirs)
