"""Adaptive kNN-MT (Zheng et al., 2021): a small network weighs k = 0, 1, 2, 4 ... K at each token.

The network and its training follow the authors' recipe. Only its inputs differ: they are
standardised, because the recipe's initialisation presumes the WMT19 model's distances.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from knnmt.mixer import within_vocabulary
from knnmt.models.spec import Floats
from knnmt.tuning import Neighbors

K = 32
UPDATES = 4000
_HIDDEN_UNITS = 32
_BATCH_TOKENS = 1024  # about the recipe's 32 sentences
_MISSING = 1e9  # the distance of a missing neighbour, whose vote is then zero


def features(distances: Tensor, tokens: Tensor) -> Tensor:
    """The K distances, and how many distinct tokens there are up to each rank: [rows, 2K]."""
    repeats = (tokens[:, :, None] == tokens[:, None, :]).tril(-1).any(dim=2)
    farthest = distances.nan_to_num(posinf=0).amax(dim=1, keepdim=True)
    distinct = (~repeats & (tokens >= 0)).cumsum(dim=1)
    return torch.cat([torch.minimum(distances, farthest), distinct], dim=1)


class MetaK(nn.Module):
    """Call it as a knnmt mixer through `mix`."""

    mean: Tensor
    deviation: Tensor
    temperature: Tensor

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.sizes = [2**power for power in range(K.bit_length())]
        self.network = nn.Sequential(
            nn.Linear(2 * K, _HIDDEN_UNITS),
            nn.Tanh(),
            nn.Linear(_HIDDEN_UNITS, 1 + len(self.sizes)),
            nn.Softmax(dim=1),
        )
        self.register_buffer("mean", torch.zeros(2 * K))
        self.register_buffer("deviation", torch.ones(2 * K))
        self.register_buffer("temperature", torch.tensor(float(temperature)))

    def forward(self, inputs: Tensor) -> Tensor:
        """The weights of the model alone and of each k, [rows, 1 + sizes]."""
        return self.network((inputs - self.mean) / self.deviation)

    def votes(self, distances: Tensor) -> Tensor:
        """Each neighbour's share of p_knn under each k, [rows, sizes, K]."""
        beyond = torch.arange(K) >= torch.tensor(self.sizes)[:, None]
        logits = -distances.clamp(max=_MISSING)[:, None] / self.temperature
        return logits.masked_fill(beyond, -torch.inf).softmax(dim=2)

    @torch.no_grad()
    def mix(self, distances: Floats, tokens: NDArray[np.int32], log_probs: Floats) -> Floats:
        near = torch.tensor(distances)
        weights = self(features(near, torch.tensor(tokens)))
        votes = (weights[:, 1:, None] * self.votes(near)).sum(dim=1)  # [rows, K]
        log_probs += weights[:, :1].clamp(min=1e-30).log().numpy()
        rows, ranks = np.nonzero(tokens >= 0)
        np.logaddexp.at(log_probs, (rows, tokens[rows, ranks]), votes.log().numpy()[rows, ranks])
        return log_probs


def train(found: Neighbors, vocabulary: int, temperatures: Sequence[float]) -> MetaK:
    """Trains a network for each temperature, and returns the likeliest."""
    targets = np.where(found.right, found.tokens, -2).max(axis=1, keepdims=True)
    distances, tokens = map(
        torch.tensor, within_vocabulary(found.distances, found.tokens, vocabulary)
    )
    inputs, right = features(distances, tokens), tokens == torch.tensor(targets)

    def fitted(temperature: float) -> tuple[float, MetaK]:
        torch.manual_seed(0)
        network = MetaK(temperature)
        network.mean, network.deviation = inputs.mean(dim=0), inputs.std(dim=0).clamp(min=1e-3)
        knn_probs = (network.votes(distances) * right[:, None]).sum(dim=2)
        probs = torch.cat([torch.tensor(found.model_probs)[:, None], knn_probs], dim=1)

        def loss(rows: Tensor | slice) -> Tensor:
            return -(network(inputs[rows]) * probs[rows]).sum(dim=1).log().mean()

        optimizer = torch.optim.Adam(network.parameters(), lr=3e-4, betas=(0.9, 0.98))
        for _ in range(UPDATES):
            optimizer.zero_grad()
            loss(torch.randint(len(inputs), (_BATCH_TOKENS,))).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        return loss(slice(None)).item(), network

    return min(map(fitted, temperatures), key=lambda each: each[0])[1]
