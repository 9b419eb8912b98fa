"""knnmt against the recorded output of real fairseq; fairseq_oracle/record.py renews it."""

import json
from functools import partial
from pathlib import Path

import pytest
from fairseq_oracle.cases import CASES, argv_of, call_api, kept_lines, make_folders, name_of
from fairseq_oracle.compare import assert_same_lines, assert_same_values

from knnmt.cli import generate as commands
from knnmt.fairseq import SequenceGenerator, TransformerModel, search

RECORDED = json.loads((Path(__file__).parent / "fairseq_oracle" / "recorded.json").read_text())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_folders(tmp_path_factory.mktemp("fairseq"))


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_commands_print_what_fairseq_prints(case, root, device, capsys):
    getattr(commands, case.command)([*argv_of(case, root), "--device", device, "--threads", "1"])
    assert_same_lines(kept_lines(capsys.readouterr().out, case.kept), RECORDED[name_of(case)])


@pytest.fixture(scope="module")
def api_results(root, device):
    placed = {"device": device, "threads": 1}
    from_pretrained = partial(TransformerModel.from_pretrained, **placed)
    return call_api(root, from_pretrained, partial(SequenceGenerator, **placed), search)


@pytest.mark.parametrize("name", [name for name in RECORDED if name.startswith("python ")])
def test_classes_return_what_fairseq_returns(name, api_results):
    assert_same_values(api_results[name.removeprefix("python ")], RECORDED[name])
