import json
from dataclasses import replace

import numpy as np
import torch
from store_helpers import make_pairs

from knnmt import Datastore, Pair, _core
from knnmt.domain import Domain
from knnmt.engine import Engine, Force
from knnmt.memory import Memory
from knnmt.rule import Rule
from knnmt.store import calibration
from knnmt.store.calibration import cautious_rule
from knnmt.store.fitting import Examples, fit, loss_gradients


def examples(random, rows, remoteness):
    """Neighbours are right when they are close, and the closest most often."""
    features = random.normal(0, 0.3, (rows, _core.FEATURES + 1))
    features[:, 0], features[:, -1] = remoteness, 1
    gaps = np.sort(random.exponential(0.3, (rows, 8)))
    gaps -= gaps[:, :1]
    right = random.random((rows, 8)) < (features[:, :1] < 0) * np.exp(-8 * gaps)
    return Examples(features, gaps, right.astype(float), random.uniform(0.1, 0.6, rows))


def outputs(hidden, output, features):
    units = torch.relu(torch.tensor(features) @ hidden.T)
    return torch.sigmoid(units @ output[:, :-1].T + output[:, -1]).T


def test_gradients_match_autograd():
    random = np.random.default_rng(0)
    near, far = examples(random, 50, random.normal(size=50)), examples(random, 20, 2)
    shapes = Rule(8).hidden.shape, Rule(8).output.shape
    arrays = [random.normal(0, 0.3, shape) for shape in shapes]
    hidden, output = (torch.tensor(each, requires_grad=True) for each in arrays)
    weight, sharpness = outputs(hidden, output, near.features)
    votes = torch.softmax(-_core.SHARPEST * sharpness[:, None] * torch.tensor(near.gaps), 1)
    knn_probs = (votes * torch.tensor(near.right)).sum(1)
    loss = -torch.lerp(torch.tensor(near.model_probs), knn_probs, weight).log().mean()
    loss -= 3 * torch.log1p(-outputs(hidden, output, far.features)[0]).mean()
    loss.backward()
    for found, expected in zip(
        loss_gradients(*arrays, near, far, 3), (hidden, output), strict=True
    ):
        np.testing.assert_allclose(found, expected.grad, atol=1e-8)


def test_fit_trusts_close_neighbors_only_and_survives_saving():
    random = np.random.default_rng(1)
    near, far = examples(random, 3000, random.normal(size=3000)), examples(random, 500, 3)
    rule = Rule.from_json(fit(Rule(8), near, far, 8).to_json())
    network = [torch.tensor(each).double() for each in (rule.hidden, rule.output)]
    assert outputs(*network, examples(random, 100, -1).features)[0].min() > 0.9
    assert outputs(*network, examples(random, 100, 1).features)[0].max() < 0.05
    assert outputs(*network, far.features)[0].max() < 0.01


def test_the_cautious_rule_follows_its_doubts_over_the_features_whole_range():
    rule = cautious_rule(1.0)
    features = np.zeros((3, _core.FEATURES + 1))
    features[:, -1] = 1
    features[0, [0, 1, 11]] = np.log(0.05)  # every distance is zero
    features[1, [0, 1, 9, 11, 13]] = -1.2, 1.9, 0.98, -1.2, 0.7  # a lone pair's first word
    features[2, [0, 1, 11]] = 2
    assert (features @ rule.hidden[0] > 0).all()
    network = [torch.tensor(each).double() for each in (rule.hidden, rule.output)]
    same, lone, remote = outputs(*network, features)[0]
    assert same > 0.999 and lone < 0.4 and remote < 0.05


def sentences(random, low, high, count):
    """With a task prefix and eos, as every source has."""
    return [[2, *random.integers(low, high, 8).tolist(), 1] for _ in range(count)]


def test_a_domain_takes_its_own_kind_and_refuses_general_text():
    random = np.random.default_rng(0)
    domain = Domain.fit(sentences(random, 10, 200, 400), sentences(random, 100, 1000, 140))
    assert np.mean([each in domain for each in sentences(random, 10, 200, 500)]) > 0.95
    assert np.mean([each in domain for each in sentences(random, 100, 1000, 500)]) < 0.08
    assert not any(each in domain for each in sentences(random, 5000, 6000, 20))


def test_synthetic_pairs_get_a_softer_rule_with_no_boldness(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "_FEWEST_TOKENS", 10)
    monkeypatch.setattr(calibration, "fit", lambda rule, *_: Rule(rule.k))
    engine = Engine(tiny_model, device="cpu", threads=1)

    def biases(synthetic):
        pairs = [Pair(*both, synthetic=n < synthetic) for n, both in enumerate(make_pairs(20))]
        with Datastore.build(tmp_path / str(synthetic), pairs, model=engine) as store:
            rule = store.memory().rule
        return np.array([rule.output[:, -1], rule.within.output[:, -1]])

    real, half, synthetic = map(biases, (0, 10, 20))
    assert real.tolist() == [[0, 0], [1, 0]]
    assert synthetic.tolist() == [[0, -1.5], [0, -1.5]]
    np.testing.assert_allclose(half, (real + synthetic) / 2)


def test_each_sentence_of_a_batch_follows_the_rule_for_its_source(tiny_model, tmp_path):
    domain = Domain([5], [3.0], -1.0, 0.0)
    rule = replace(Rule.paper(4, 10, 0.1), domain=domain, within=Rule.paper(4, 10, 0.9))
    rule = Rule.from_json(json.loads(json.dumps(rule.to_json())))
    engine = Engine(tiny_model, device="cpu", threads=1)
    with Datastore.build(tmp_path / "store", [("Save it.", "Sichern.")], model=engine) as store:
        memory = Memory(store.generation().shards, rule)
        sources = [5, 1], [6, 1], [5, 6, 1]
        traces = engine.run(Force(each, [7, 1], memory=memory, scores=True) for each in sources)
        np.testing.assert_allclose([each.knn_weight[0] for each in traces], [0.9, 0.1, 0.9], 1e-6)
