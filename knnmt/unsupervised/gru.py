"""torch.nn.GRU's function, with a faster backward pass on the CPU.

PyTorch's own differentiates each step apart there. This one takes only the state's gradient step
by step, and the weights' in one product at the end.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence


class _Recurrence(torch.autograd.Function):
    """One layer in one direction, over inputs that are already multiplied by their weights."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor, sizes: list[int]
    ) -> Tensor:
        width = state.shape[1]
        gates = torch.empty_like(inputs)  # reset, update, and the state's share of the proposal
        proposals, states = inputs.new_empty(2, len(inputs), width)
        before, transposed = [], weight.T
        parts = (each.split(sizes) for each in (inputs, gates, proposals, states))
        for given, gate, proposal, after in zip(*parts, strict=True):
            before.append(state[: len(given)])
            torch.addmm(bias, before[-1], transposed, out=gate)
            gate[:, : 2 * width].add_(given[:, : 2 * width]).sigmoid_()
            reset, update, share = gate.chunk(3, 1)
            torch.addcmul(given[:, 2 * width :], reset, share, out=proposal).tanh_()
            state = torch.lerp(proposal, before[-1], update, out=after)
        if any(context.needs_input_grad):
            context.sizes = sizes
            context.save_for_backward(gates, proposals, torch.cat(before), weight)
        return states

    @staticmethod
    def backward(context: Any, outer: Tensor) -> Any:
        gates, proposals, before, weight = context.saved_tensors
        reset, update, share = gates.chunk(3, 1)
        through = (1 - update).mul_(1 - proposals.square())
        by_share = through * reset
        by_reset = (1 - reset).mul_(share).mul_(by_share)
        by_update = (before - proposals).mul_(update).mul_(1 - update)
        # Each gate's gradient is the state's times its slope, and replaces the slope.
        slopes, total = torch.stack([by_reset, by_update, by_share], 1), outer.clone()
        carried = total[:0]
        parts = (reversed(each.split(context.sizes)) for each in (total, slopes, update))
        for state, slope, kept in zip(*parts, strict=True):
            state[: len(carried)] += carried
            carried = (state * kept).addmm_(slope.mul_(state[:, None]).flatten(1), weight)
        of_weight, of_bias = slopes.flatten(1).T @ before, slopes.sum(0).flatten()
        torch.mul(through, total, out=slopes[:, 2])
        return slopes.flatten(1), carried, of_weight, of_bias, None


def run_gru(
    gru: nn.GRU, inputs: Tensor, rows: Tensor, sizes: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs and final states. `inputs[rows]` and `sizes` make a `PackedSequence`.

    So a word that occurs many times is multiplied by the input weights once.
    """
    if inputs.device.type != "cpu":
        packed, final = gru(PackedSequence(inputs[rows], sizes), state)
        return packed.data, final
    steps, starts = sizes.tolist(), sizes.cumsum(0) - sizes
    sentences = torch.arange(steps[0])
    lengths = (sizes > sentences[:, None]).sum(1)
    last = starts[lengths - 1] + sentences
    if gru.bidirectional:
        step = torch.repeat_interleave(sizes)
        sentence = torch.arange(len(rows)) - starts[step]
        mirrored = starts[lengths[sentence] - 1 - step] + sentence
    weights, finals = iter(gru.all_weights), list[Tensor]()
    for layer in range(gru.num_layers):
        inputs = functional.dropout(inputs, gru.dropout, gru.training and layer > 0)
        outputs = []
        for backwards in range(1 + gru.bidirectional):
            input_weight, weight, input_bias, bias = next(weights)
            given = functional.linear(inputs, input_weight, input_bias)
            given = given.index_select(0, rows[mirrored] if backwards else rows)
            start = (
                given.new_zeros(steps[0], gru.hidden_size) if state is None else state[len(finals)]
            )
            states = _Recurrence.apply(given, start, weight, bias, steps)
            finals.append(states.index_select(0, last))
            outputs.append(states.index_select(0, mirrored) if backwards else states)
        inputs = torch.cat(outputs, 1) if gru.bidirectional else outputs[0]
        rows = torch.arange(len(inputs))
    return inputs, torch.stack(finals)
