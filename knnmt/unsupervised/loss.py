"""An output layer and its cross-entropy as one function, which never holds all the logits."""

from typing import Any

import torch
from torch import Tensor

# Logits in one block: on the CPU they stay in the cache between the three products that use them.
_BLOCK = {"cpu": 1 << 19, "cuda": 1 << 28}
_FEWEST_ROWS = 128


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
        rows = max(_BLOCK[states.device.type] // len(weight), _FEWEST_ROWS)
        of_states, of_weight, of_bias = map(torch.zeros_like, (states, weight, bias))
        blocks = states.new_empty(2, min(rows, len(states)), len(weight))
        loss = states.new_zeros(())
        parts = (each.split(rows) for each in (states, of_states, ids[:, None]))
        for state, of_state, right in zip(*parts, strict=True):
            logits, errors = blocks[:, : len(state)]
            torch.softmax(torch.addmm(bias, state, weight.T, out=logits), 1, out=errors)
            chances = errors.gather(1, right)
            loss -= chances.clamp(min=1e-30).log().sum()
            errors.scatter_(1, right, chances - 1)
            torch.mm(errors, weight, out=of_state)
            of_weight.addmm_(errors.T, state)
            of_bias += errors.sum(0)
        context.save_for_backward(of_states, of_weight, of_bias)
        return loss

    @staticmethod
    def backward(context: Any, outer: Tensor) -> Any:
        return *(each * outer for each in context.saved_tensors), None


def output_loss(states: Tensor, weight: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    """The summed cross-entropy of `states @ weight.T + bias` against `ids`."""
    return _OutputLoss.apply(states, weight, bias, ids)
