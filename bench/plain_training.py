"""The unsupervised model's training as one would first write it in PyTorch.

It is the baseline of `bench.training_speed`, and the tests' oracle for the network's mathematics.
It uses a `Network`'s parameters, and none of its code.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from knnmt.unsupervised.network import Network
from knnmt.unsupervised.vocabulary import EOS, PAD, SPECIALS, START, UNK


class PlainPass:
    """The encoder's pass over a batch, from which the other side's or its own decoder goes on."""

    def __init__(self, network: Network, source_side: int, sources: Tensor, side: int) -> None:
        self.decoder, self.shape = network.decoders[side], network.shape
        own = network.vectors.split(list(network.sizes))[source_side]
        self.vectors = functional.embedding(sources, torch.cat([network.specials, own[SPECIALS:]]))
        self.padding = sources == PAD
        packed = pack_padded_sequence(self.vectors, (~self.padding).sum(1), True, False)
        packed, final = network.gru(packed)
        self.states, _ = pad_packed_sequence(packed, True, total_length=sources.shape[1])
        self.hidden = torch.cat([final[0::2], final[1::2]], 2)
        self.output = torch.zeros(len(sources), self.decoder.output_width)

    def logits(self, ids: Tensor) -> Tensor:
        """[sentences, steps, vocabulary]: all steps at once, unless input feeding forbids it."""
        decoder, outputs = self.decoder, []
        for part in ids.split(1, 1) if self.shape.input_feeding else [ids]:
            inputs = decoder.embedding(part)
            if self.shape.input_feeding:
                inputs = torch.cat([inputs, self.output[:, None]], 2)
            tops, self.hidden = decoder.gru(inputs.transpose(0, 1), self.hidden)
            tops = tops.transpose(0, 1)
            scores = decoder.query(tops) @ self.states.mT
            weights = scores.masked_fill(self.padding[:, None], -torch.inf).softmax(2)
            output = torch.tanh(decoder.combine(torch.cat([weights @ self.states, tops], 2)))
            output = functional.dropout(output, self.shape.dropout, decoder.training)
            if self.shape.lexical:
                output = output + decoder.shortcut(weights @ self.vectors)
            outputs.append(output)
            self.output = output[:, -1]
        return functional.linear(torch.cat(outputs, 1), decoder.weight, decoder.bias)


def loss(network: Network, source_side: int, sources: Tensor, side: int, targets: Tensor) -> Tensor:
    inputs = torch.cat([torch.full((len(targets), 1), START), targets[:, :-1]], 1)
    logits = PlainPass(network, source_side, sources, side).logits(inputs)
    return functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=PAD, reduction="sum"
    )


@torch.no_grad()
def translate(network: Network, side: int, sources: Tensor) -> Tensor:
    was_training = network.training
    decoding = PlainPass(network.eval(), side, sources, 1 - side)
    limits = 2 * ((sources != PAD).sum(1) - 1).clamp(min=1)
    columns, done = (
        [torch.full((len(sources),), START)],
        torch.zeros(len(sources), dtype=torch.bool),
    )
    while not done.all():
        logits = decoding.logits(columns[-1][:, None])[:, 0]
        logits[:, [PAD, START, UNK] + [EOS] * (len(columns) == 1)] = -torch.inf
        ids = torch.where(limits < len(columns), EOS, logits.argmax(1))
        columns.append(torch.where(done, PAD, ids))
        done |= ids == EOS
    network.train(was_training)
    return torch.stack(columns[1:], 1)
