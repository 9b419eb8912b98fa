"""`python -m bench.experiments` on the tiny model, and its adaptive kNN-MT baseline."""

import re

import numpy as np
import pytest
import torch
from store_helpers import make_pairs, use_quick_calibration
from tiny_models import make_multilingual_t5

from bench.experiments import adaptive, studies
from bench.experiments.__main__ import main
from bench.experiments.lab import Lab, Limits
from knnmt import Datastore, Pair, Translator
from knnmt.tuning import Neighbors


def test_meta_k_mixes_as_its_paper_says():
    rng = np.random.default_rng(0)
    distances = np.sort(rng.uniform(0, 30, (4, adaptive.K)).astype(np.float32))
    tokens = rng.integers(9, size=distances.shape, dtype=np.int32)
    distances[0, 20:], tokens[0, 20:] = np.inf, -1
    model = rng.dirichlet(np.ones(9), 4).astype(np.float32)
    network = adaptive.MetaK(temperature=10)
    mixed = np.exp(network.mix(distances, tokens, np.log(model)))
    for row in range(4):
        near, values = distances[row], tokens[row]
        distinct = [len(set(values[: rank + 1]) - {-1}) for rank in range(adaptive.K)]
        inputs = [*np.minimum(near, near[values >= 0].max()), *distinct]
        weights = network(torch.tensor([inputs], dtype=torch.float32))[0].tolist()
        expected = weights[0] * model[row]
        for weight, k in zip(weights[1:], (1, 2, 4, 8, 16, 32), strict=True):
            votes = np.exp(-near[:k] / 10)
            expected += weight * np.bincount(np.maximum(values[:k], 0), votes, 9) / votes.sum()
        np.testing.assert_allclose(mixed[row], expected, rtol=1e-4)


def test_meta_k_learns_to_trust_only_close_neighbours(monkeypatch):
    monkeypatch.setattr(adaptive, "UPDATES", 300)
    close = np.arange(200) < 100
    distances = np.where(close, 100, 900)[:, None] + np.arange(adaptive.K)
    tokens = np.ones(distances.shape, np.int32)
    right = np.broadcast_to(close[:, None], tokens.shape)
    model_probs = np.where(close, 0.05, 0.5).astype(np.float32)
    found = Neighbors(distances.astype(np.float32), tokens, right, model_probs)
    network = adaptive.train(found, 2, [10])
    mixed = np.exp(network.mix(found.distances, tokens, np.log(np.float32([[0.99, 0.01]] * 200))))
    assert mixed[0, 1] > 0.9 and mixed[-1, 1] < 0.3


def test_a_share_of_the_pairs_is_misaligned():
    pairs = [Pair(str(number), str(number)) for number in range(50)]
    noisy = studies.misaligned(pairs, 0.2)
    assert sum(pair.source != pair.target for pair in noisy) == 10
    assert sorted(pair.target for pair in noisy) == sorted(pair.target for pair in pairs)


def test_copies_of_the_store_equal_what_the_commands_make(tiny_t5, tmp_path, monkeypatch):
    use_quick_calibration(monkeypatch)
    with Translator(tiny_t5, source="en", target="de", threads=1) as translator:
        lab = Lab(translator, tmp_path / "toy", tmp_path, Limits())
        lab.train = [Pair(*pair) for pair in make_pairs(30)]
        noisy = studies.misaligned(lab.train, 0.2)[:20]
        edited, built = lab.edited(noisy), lab.store(noisy)
        assert {pair[:2] for pair in edited.pairs()} == {pair[:2] for pair in noisy}
        assert edited.info()["entries"] == built.info()["entries"]

        thinned = lab.thinned(0.5)
        lab.default.compact("50%")
        for name in ("pairs", "positions"):
            kept = (each.generation().columns[0][name] for each in (thinned, lab.default))
            np.testing.assert_array_equal(*kept)


def test_every_study_is_written_and_a_second_run_computes_nothing(tmp_path, monkeypatch):
    use_quick_calibration(monkeypatch)
    monkeypatch.setattr(adaptive, "UPDATES", 5)
    monkeypatch.setattr(studies, "KS", (1, 4))
    train = make_pairs(12)
    splits = {"toy-de/train": train, "toy-de/dev": make_pairs(20, 1), "toy-de/test": train[:3]}
    for stem, pairs in {**splits, "newstest/newstest2019.en-de": make_pairs(2, 2)}.items():
        (tmp_path / stem).parent.mkdir(exist_ok=True)
        for language, side in {"en": 0, "fr": 0, "de": 1}.items():
            (tmp_path / f"{stem}.{language}").write_text("".join(f"{p[side]}\n" for p in pairs))
    model, page = make_multilingual_t5(tmp_path / "model"), tmp_path / "out" / "page.md"
    arguments = (
        f"--model {model} --cross-model {model} --data {tmp_path} --corpora toy-de --threads 1 "
        f"--cross-corpus toy-de --cross-languages fr en de --cache {tmp_path}/cache "
        f"--other-corpora toy-de --output {page} --device cpu"
    ).split()
    main(arguments)
    text = page.read_text()
    assert text.count("\n## ") == 9
    scores = re.search(r"\| toy-de \| (.+)", text)[1].split(" | ")
    assert float(scores[0]) < 5 and float(scores[3]) == 100  # the test lines are stored ones
    assert re.search(r"\| toy-de \| 12 \| \d+ \| 3 \(3\) \| 20, 20 \|", text)
    assert "| 10 of its pairs | newstest2019 | 2 |" in text
    assert "--cross-languages fr en de --device cpu\n" in text and "--cache" not in text
    pictures = re.findall(r"\]\((.+\.svg)\)", text)
    assert len(pictures) == 3 and all((page.parent / name).exists() for name in pictures)

    for owner, name in [(Translator, "translate"), (Datastore, "build"), (Datastore, "backup")]:
        monkeypatch.setattr(owner, name, None)
    main(arguments)
    assert page.read_text() == text


def test_a_missing_corpus_is_named_at_once(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["domains", "--data", str(tmp_path), "--corpora", "law-de"])
    assert "has no law-de" in capsys.readouterr().err
