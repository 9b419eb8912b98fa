"""One iteration of training: denoising, back-translation and real pairs, in each direction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from knnmt.unsupervised.batches import Batches, drop_words, swap_neighbors
from knnmt.unsupervised.corpus import Corpus, Ints
from knnmt.unsupervised.lexicon import Lexicon
from knnmt.unsupervised.network import Network
from knnmt.unsupervised.settings import Settings
from knnmt.unsupervised.vocabulary import PAD

_WARM_UP = 30  # iterations
_DECAYING = 0.8  # the last share of the run, over which the learning rate falls to zero
_CLIP = 10.0  # the norm of the gradient of a sentence's loss


@dataclass(frozen=True)
class Side:
    """One language's part of the training data."""

    text: Corpus
    trained: Ints  # the sentences that are neither held out nor too long
    held_out: Ints
    pairs: Corpus  # its half of the real pairs, if any


class Trainer:
    """What it does depends only on the iterations' numbers, the progress and the saved state."""

    def __init__(
        self,
        network: Network,
        sides: Sequence[Side],
        lexicons: Sequence[Lexicon],
        settings: Settings,
    ) -> None:
        self.network, self._sides, self._lexicons = network, sides, lexicons
        self._settings = settings
        self.optimizer = torch.optim.AdamW(
            network.parameters(), weight_decay=settings.weight_decay, fused=True
        )
        self._batches: dict[tuple[str, int], Batches] = {}
        for side, each in enumerate(sides):
            for task, name in enumerate(("denoise", "back-translate", "pairs")):
                text = each.pairs if name == "pairs" else each.text
                places = np.arange(len(text)) if name == "pairs" else each.trained
                seed = [settings.seed, side, task]
                self._batches[name, side] = Batches(places, text.lengths, settings.batch, seed)

    def iterate(self, numbers: range, progress: float) -> float:
        """Gives the mean loss of a token. `progress` runs from 0 to 1.

        These iterations' batches are back-translated together, which is twice as fast.
        """
        random = np.random.default_rng([self._settings.seed, numbers.start])
        torch.manual_seed(int(random.integers(2**62)))
        settings, losses = self._settings, []
        # Lazy, so that one iteration alone translates with the weights of that moment.
        back = [self._back_translate(side, numbers, progress, random) for side in (0, 1)]
        self.network.train()
        for number in numbers:
            share = (
                min((number + 1) / _WARM_UP, 1, (1 - progress) / _DECAYING)
                if settings.decays
                else 1
            )
            self.optimizer.param_groups[0]["lr"] = settings.learning_rate * share
            for side, own in enumerate(self._sides):
                if random.random() < self._denoising_chance(progress):
                    targets = own.text.padded(self._batches["denoise", side][number])
                    losses.append(self._update(side, self._noised(targets, random), side, targets))
                if settings.method == "back-translation":
                    sources, targets = next(back[side])
                    losses.append(
                        self._update(1 - side, self._noised(sources, random), side, targets)
                    )
                if len(own.pairs) and random.random() < self._pairs_chance(own):
                    places = self._batches["pairs", side][number]
                    sources = self._sides[1 - side].pairs.padded(places)
                    if settings.noisy_pairs:
                        sources = self._noised(sources, random)
                    losses.append(self._update(1 - side, sources, side, own.pairs.padded(places)))
        return float(torch.stack(losses).mean())

    def _back_translate(
        self, side: int, numbers: range, progress: float, random: np.random.Generator
    ) -> Iterator[tuple[Ints, Ints]]:
        """Each iteration's made-up sources and real targets."""
        batches = [self._batches["back-translate", side][number] for number in numbers]
        targets = self._sides[side].text.padded(np.concatenate(batches))
        share = 1 if progress < self._settings.warm_start else self._settings.anchored
        literal = random.random(len(targets)) < share
        sources = np.full((len(targets), 2 * targets.shape[1] + 1), PAD)
        if literal.any():
            sources[literal, : targets.shape[1]] = self._lexicons[side].translate(
                targets[literal], random
            )
        if not literal.all():
            made = self.network.translate(side, self._tensor(targets[~literal])).cpu().numpy()
            sources[~literal, : made.shape[1]] = made
        ends = np.cumsum([len(batch) for batch in batches])[:-1]
        yield from zip(np.split(sources, ends), np.split(targets, ends), strict=True)

    def _denoising_chance(self, progress: float) -> float:
        alone = {"denoising": 1.0, "supervised": 0.0}
        return alone.get(self._settings.method, 1 - progress / self._settings.denoising)

    def _pairs_chance(self, own: Side) -> float:
        """A few pairs in every iteration would be learned by heart."""
        if self._settings.method == "supervised":
            return 1.0
        return self._settings.parallel_passes * len(own.pairs) / len(own.trained)

    def _noised(self, rows: Ints, random: np.random.Generator) -> Ints:
        rows = drop_words(rows, self._settings.word_dropout, random)
        return swap_neighbors(rows, self._settings.swaps, random)

    def _update(self, source_side: int, sources: Ints, side: int, targets: Ints) -> Tensor:
        # The idle decoder's gradients are None, not zero, so Adam's momentum leaves it alone.
        self.optimizer.zero_grad(set_to_none=True)
        loss = self.network.loss(
            source_side,
            self._tensor(sources),
            side,
            self._tensor(targets),
            self._settings.hidden_words,
        )
        (loss / len(targets)).backward()
        if self._settings.decays:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), _CLIP, foreach=True)
        self.optimizer.step()
        return loss.detach() / int((targets != PAD).sum())

    def _tensor(self, rows: Ints) -> Tensor:
        return torch.from_numpy(rows[:, (rows != PAD).any(0)]).to(self.network.vectors.device)
