"""Artetxe et al.'s model: one encoder over frozen cross-lingual vectors, and a decoder a language.

A side is 0 or 1, for the first or the second language. Sentences are rows of ids that end in EOS,
padded on the right.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from knnmt.unsupervised.gru import run_gru
from knnmt.unsupervised.loss import output_loss
from knnmt.unsupervised.settings import Shape
from knnmt.unsupervised.vocabulary import EOS, PAD, SPECIALS, START, UNK

# With `Shape.lexical`: the lengths that vectors start with, which set how sure the first guess is.
_INPUT_LENGTH, _OUTPUT_LENGTH, _SHORTCUT_LENGTH = 6.0, 3.0, 3.0
_REPACKED = 0.8  # finished sentences leave a batch once it is only this full


class Source(NamedTuple):
    states: Tensor  # [sentences, longest, width]
    vectors: Tensor  # [sentences, longest, vector width]
    padding: Tensor  # [sentences, 1, longest]: 0, or -inf on padding

    def rows(self, places: Tensor) -> Source:
        return Source(*(each.index_select(0, places) for each in self))


class State(NamedTuple):
    layers: Tensor  # [layers, sentences, width]
    output: Tensor  # [sentences, output width]: the last step's, for input feeding

    def rows(self, places: Tensor) -> State:
        return State(self.layers.index_select(1, places), self.output.index_select(0, places))


class Decoded(NamedTuple):
    state: State
    outputs: Tensor  # [sentences, steps, output width]: the logits are an affine map of these
    attention: Tensor  # [sentences, steps, longest source]


class Decoder(nn.Module):
    def __init__(self, shape: Shape, words: int) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.output_width = shape.vector_width if shape.lexical else width
        self.embedding = nn.Embedding(words, shape.vector_width)
        self.gru = _gru(shape, shape.vector_width + self.output_width * shape.input_feeding, False)
        self.query = nn.Linear(width, width, bias=False)
        self.combine = nn.Linear(2 * width, self.output_width, bias=False)
        self.bias = nn.Parameter(torch.zeros(words))
        if shape.lexical:
            self.shortcut = nn.Linear(shape.vector_width, shape.vector_width, bias=False)
        else:
            self.untied = nn.Parameter(torch.zeros(words, width))

    @property
    def weight(self) -> Tensor:
        return self.embedding.weight if self.shape.lexical else self.untied

    def forward(self, source: Source, state: State, ids: Tensor) -> Decoded:
        if not self.shape.input_feeding:
            words, rows = ids.T.unique(return_inverse=True)
            return self._steps(source, state, self.embedding(words), rows)
        steps, rows = [], torch.arange(len(ids), device=ids.device)[None]
        for vector in self.embedding(ids.T):
            steps.append(self._steps(source, state, torch.cat([vector, state.output], 1), rows))
            state = steps[-1].state
        _, outputs, attention = zip(*steps, strict=True)
        return Decoded(state, torch.cat(outputs, 1), torch.cat(attention, 1))

    def logits(self, outputs: Tensor) -> Tensor:
        logits = functional.linear(outputs, self.weight, self.bias)
        logits[..., [PAD, START, UNK]] = -1e4
        return logits

    def _steps(self, source: Source, state: State, inputs: Tensor, rows: Tensor) -> Decoded:
        steps, sentences = rows.shape
        sizes = torch.full([steps], sentences)
        tops, layers = run_gru(self.gru, inputs, rows.flatten(), sizes, state.layers)
        tops = tops.view(steps, sentences, -1).transpose(0, 1).contiguous()
        attention = torch.baddbmm(source.padding, self.query(tops), source.states.mT).softmax(2)
        outputs = self.combine(torch.cat([attention @ source.states, tops], 2)).tanh()
        outputs = functional.dropout(outputs, self.shape.dropout, self.training)
        if self.shape.lexical:
            outputs = outputs + self.shortcut(attention @ source.vectors)
        return Decoded(State(layers, outputs[:, -1]), outputs, attention)


class Network(nn.Module):
    def __init__(self, shape: Shape, sizes: Sequence[int]) -> None:
        super().__init__()
        self.shape, self.sizes = shape, sizes
        self.vectors: Tensor  # the first language's words, then the second's
        self.register_buffer("vectors", torch.zeros(sum(sizes), shape.vector_width))
        self.specials = nn.Parameter(torch.zeros(SPECIALS, shape.vector_width))
        self.gru = _gru(shape, shape.vector_width, True)
        self.decoders: Sequence[Decoder] = nn.ModuleList(Decoder(shape, size) for size in sizes)  # type: ignore[assignment]

    @torch.no_grad()
    def initialize(self, vectors: Sequence[Tensor], counts: Sequence[Tensor]) -> None:
        """Takes each language's mapped vectors and counts, by id."""
        for parameter in self.parameters():
            parameter.uniform_(-0.1, 0.1)
        self.vectors.copy_(torch.cat(list(vectors)))
        if not self.shape.lexical:
            return
        specials = functional.normalize(self.specials)
        self.specials.copy_(specials * _INPUT_LENGTH)
        self.vectors *= _INPUT_LENGTH
        for decoder, table, count in zip(self.decoders, vectors, counts, strict=True):
            decoder.weight.copy_(torch.cat([specials, table[SPECIALS:]]) * _OUTPUT_LENGTH)
            decoder.bias.copy_((count + 1).log() / 2)
            nn.init.eye_(decoder.shortcut.weight).mul_(_SHORTCUT_LENGTH / _INPUT_LENGTH)

    def encode(self, side: int, ids: Tensor) -> tuple[Source, State]:
        words, rows = ids.unique(return_inverse=True)
        special = words < SPECIALS
        trained = functional.embedding(words * special, self.specials)
        frozen = functional.embedding(words + side * self.sizes[0], self.vectors)
        vectors = torch.where(special[..., None], trained, frozen)
        # Packing the tokens' numbers gives the way into the packed form and back.
        numbers = torch.arange(ids.numel(), device=ids.device).view_as(ids)
        lengths = (ids != PAD).sum(1).cpu()
        order: Any = pack_padded_sequence(numbers, lengths, True, False)
        places, sizes, _, unsorted = order
        packed, finals = run_gru(self.gru, vectors, rows.flatten()[places], sizes)
        states = packed.new_zeros(ids.numel(), self.shape.width).index_copy_(0, places, packed)
        padding = torch.where(ids == PAD, -torch.inf, 0.0)[:, None]
        layers = torch.cat([finals[0::2], finals[1::2]], 2).index_select(1, unsorted)
        start = State(layers, layers.new_zeros(len(ids), self.decoders[0].output_width))
        return Source(
            states.view(*ids.shape, -1), functional.embedding(rows, vectors), padding
        ), start

    def loss(
        self, source_side: int, sources: Tensor, side: int, targets: Tensor, hidden: float = 0
    ) -> Tensor:
        """Cross-entropy, summed over tokens. The decoder reads a share `hidden` of them as UNK."""
        decoder, real = self.decoders[side], (targets != PAD).flatten().nonzero()[:, 0]
        inputs = targets[:, :-1]
        inputs = inputs.masked_fill(torch.rand(inputs.shape, device=inputs.device) < hidden, UNK)
        inputs = functional.pad(inputs, (1, 0), value=START)
        outputs = decoder(*self.encode(source_side, sources), inputs).outputs
        states = outputs.flatten(0, 1).index_select(0, real)
        return output_loss(states, decoder.weight, decoder.bias, targets.flatten()[real])

    @torch.no_grad()
    def translate(self, side: int, sources: Tensor) -> Tensor:
        """Greedily, without dropout, into at least one word and at most twice the source's."""
        was_training = self.training
        self.eval()
        decoder, (source, state) = self.decoders[1 - side], self.encode(side, sources)
        limits = 2 * ((sources != PAD).sum(1) - 1).clamp(min=1)
        targets = sources.new_full((len(sources), int(limits.max()) + 1), PAD)
        rows = torch.arange(len(sources), device=sources.device)
        ids, going = torch.full_like(rows, START), torch.ones_like(rows, dtype=torch.bool)
        for step in range(targets.shape[1]):
            state, outputs, _ = decoder(source, state, ids[:, None])
            logits = decoder.logits(outputs[:, 0])
            if step == 0:
                logits[:, EOS] = -torch.inf
            ids = _best(logits).masked_fill_(limits[rows] == step, EOS)
            targets[rows, step] = ids.where(going, PAD)
            going &= ids != EOS
            if not len(live := going.nonzero()[:, 0]):
                break
            if len(live) < _REPACKED * len(rows):
                rows, ids, going = rows[live], ids[live], going[live]
                source, state = source.rows(live), state.rows(live)
        self.train(was_training)
        return targets[:, : step + 1]


def _best(logits: Tensor) -> Tensor:
    # On the CPU, NumPy's is vectorised and PyTorch's is not.
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _gru(shape: Shape, inputs: int, both_ways: bool) -> nn.GRU:
    dropout = shape.dropout if shape.layers > 1 else 0.0
    width = shape.width // (1 + both_ways)
    return nn.GRU(inputs, width, shape.layers, dropout=dropout, bidirectional=both_ways)
