"""`knnmt.tuning` and `knnmt tune`. The grid's oracle is the engine, run once for each setting."""

import subprocess
import sys

import numpy as np
import pytest
import sacrebleu
from store_helpers import make_pairs

from knnmt import Datastore, InputError, Translator
from knnmt.rule import Rule
from knnmt.tuning import DevSet, refit, search_grid

STORED, DEV = make_pairs(100), make_pairs(240, seed=1)
SHORT = {"max_length": 20}


@pytest.fixture(scope="module")
def translator(tiny_t5, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuning") / "store"
    Datastore.build(path, STORED, model=tiny_t5, source="en", target="de", threads=1, raw_text=True)
    with Translator(store=path, threads=1) as made:
        yield made


@pytest.fixture
def copy(translator, tmp_path):
    translator.store.backup(tmp_path / "copy")
    return Datastore(tmp_path / "copy")


def tune(store, pairs, *flags):
    files = [store.path.with_name("dev.tsv")] if pairs else []
    for file in files:
        file.write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    command = [sys.executable, "-m", "knnmt", "tune", "--store", store.path, "--threads", "1"]
    return subprocess.run([*command, *files, *flags], capture_output=True, text=True)


def test_one_retrieval_gives_the_loss_of_every_setting(translator):
    dev = DEV[:20]
    axes = {"ks": [8, 1], "temperatures": [0.5, 20], "weights": [0.1, 0.5, 0.9]}
    grid = search_grid(translator, dev + STORED[:5], **axes, trials=2, **SHORT)
    assert grid.pairs == 20
    for row, column, place in np.ndindex(2, 2, 3):
        fixed = {"knn_temperature": grid.temperatures[column], "knn_weight": grid.weights[place]}
        traces = translator.trace(dev, k=grid.ks[row], **fixed)
        expected = -np.concatenate([trace.log_probs for trace in traces]).mean()
        assert grid.losses[row, column, place] == pytest.approx(expected, rel=2e-3)

    sources, references = zip(*dev, strict=True)
    assert len(grid.trials) >= 2
    assert min(trial.loss for trial in grid.trials) == grid.losses.min()
    for k, temperature, weight, _, bleu in grid.trials:
        fixed = {"k": k, "knn_temperature": temperature, "knn_weight": weight}
        outputs = translator.translate(sources, **fixed, **SHORT)
        assert bleu == sacrebleu.corpus_bleu(outputs, [references]).score
    best = max(grid.trials, key=lambda trial: (trial.bleu, -trial.loss))
    assert (grid.rule.k, grid.rule.temperature, grid.rule.weight) == best[:3]


@pytest.mark.parametrize("best", [0.05, 0.5, 0.95])
def test_the_search_goes_on_until_the_best_weight_has_worse_ones_beside_it(
    translator, monkeypatch, best
):
    references = dict(DEV)

    def translate(sources, knn_weight, **_):
        right = round(len(sources) * (1 - abs(knn_weight - best)))
        return [references[each] for each in sources[:right]] + [""] * (len(sources) - right)

    monkeypatch.setattr(translator, "translate", translate)
    grid = search_grid(translator, DEV[:40], compare=False)
    assert grid.rule.weight == best and grid.current_bleu is None


def test_stored_sources_count_only_for_a_search_that_does_not_reuse_them(translator):
    pairs = DEV[:20] + STORED[:5]
    counts = [len(DevSet(translator, pairs, exact=exact).pairs) for exact in (False, True)]
    assert counts == [20, 25]


def test_refitting_improves_on_a_bad_rule_and_saves_nothing(copy):
    copy.save_rule(Rule.paper(1, 1.0, 0.001))
    with Translator(store=copy, threads=1) as translator:
        result = refit(translator, DEV)
        assert (result.pairs, result.judging_pairs) == (240, 60)
        assert result.is_better and result.loss < result.model_loss - 1
        assert copy.memory().rule.weight == 0.001
        before = np.mean(translator.score(make_pairs(30, seed=2)))
        copy.save_rule(result.rule)
        assert np.mean(translator.score(make_pairs(30, seed=2))) > before + 0.5


def test_mistakes(translator, tiny_model):
    with pytest.raises(InputError, match="not in the store, and there are 3 of 103"):
        refit(translator, STORED + DEV[:3])
    with pytest.raises(InputError, match="knn_weight: expected 0 to 1"):
        search_grid(translator, DEV, weights=[2])
    with pytest.raises(InputError, match="values to try"):
        search_grid(translator, DEV, k=4)
    with Translator(tiny_model) as alone, pytest.raises(InputError, match="one store, got 0"):
        refit(alone, DEV)


def test_the_command_saves_the_papers_rule_refits_and_resets(copy):
    own = copy.info()["rule"]
    fixed = "--paper", "--k", "2", "--knn-temperature", "3", "--knn-weight", "0.001"
    assert "chosen" in tune(copy, DEV[:20], *fixed, "--dry-run").stdout
    assert copy.info()["rule"] == own
    assert "harms" in tune(copy, DEV[:20], *fixed).stderr
    rule = copy.memory().rule
    assert (rule.k, rule.temperature, rule.weight) == (2, 3, 0.001)

    assert "Saved" in tune(copy, DEV).stderr
    saved = copy.info()
    assert (saved["rule_state"], saved["rule"]["weight"]) == ("saved", None)
    assert "it stays" in tune(copy, DEV).stderr
    assert copy.info()["generation"] == saved["generation"]

    assert tune(copy, None, "--reset").returncode == 0
    assert (copy.info()["rule_state"], copy.info()["rule"]) == ("calibrated", own)


@pytest.mark.parametrize(("pairs", "flags"), [(None, []), (DEV, ["--reset"]), (DEV, ["--k", "4"])])
def test_flags_that_do_not_go_together(copy, pairs, flags):
    result = tune(copy, pairs, *flags)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
