import numpy as np
import torch

from knnmt import _core
from knnmt.rule import Rule
from knnmt.store import fitting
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
    loss -= fitting._FAR_WEIGHT * torch.log1p(-outputs(hidden, output, far.features)[0]).mean()
    loss.backward()
    for found, expected in zip(loss_gradients(*arrays, near, far), (hidden, output), strict=True):
        np.testing.assert_allclose(found, expected.grad, atol=1e-8)


def test_fit_trusts_close_neighbors_only_and_survives_saving():
    random = np.random.default_rng(1)
    near, far = examples(random, 3000, random.normal(size=3000)), examples(random, 500, 3)
    rule = Rule.from_json(fit(Rule(8), near, far).to_json())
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
