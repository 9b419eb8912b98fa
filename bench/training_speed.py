"""Times iterations of unsupervised training against a plain PyTorch loop over the same model.

An iteration is the paper's four updates. Every loop starts from the same trained weights, so that
back-translations have their usual lengths, and the loops take turns.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from bench import plain_training
from bench.unsupervised import Experiment
from bench.workspace import ROOT, cores
from knnmt.corpus import read_lines
from knnmt.models.repository import open_repository
from knnmt.unsupervised import folder
from knnmt.unsupervised.batches import Batches, drop_words, swap_neighbors
from knnmt.unsupervised.corpus import Corpus
from knnmt.unsupervised.network import Network
from knnmt.unsupervised.preparing import make_sides
from knnmt.unsupervised.settings import Settings
from knnmt.unsupervised.trainer import Side, Trainer
from knnmt.unsupervised.training import use_fast_products

Loop = Callable[[range], object]


def plain_loop(network: Network, sides: Sequence[Side], settings: Settings, buckets: bool) -> Loop:
    optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate)
    random = np.random.default_rng(0)
    batches = [
        Batches(side.trained, side.text.lengths * buckets, settings.batch, [0]) for side in sides
    ]

    def iterate(numbers: range) -> None:
        for number, (side, source_side) in product(numbers, [(0, 0), (0, 1), (1, 1), (1, 0)]):
            rows = sides[side].text.padded(batches[side][2 * number + source_side])
            targets = torch.from_numpy(rows)
            if source_side != side:
                rows = plain_training.translate(network, side, targets).numpy()
            rows = swap_neighbors(
                drop_words(rows, settings.word_dropout, random), settings.swaps, random
            )
            optimizer.zero_grad()
            loss = plain_training.loss(network, source_side, torch.from_numpy(rows), side, targets)
            (loss / len(targets)).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 10.0)
            optimizer.step()

    return iterate


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.training_speed", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="an English-French model from bench.unsupervised")
    add("--turns", type=int, default=6, help="of eight iterations for each loop")
    add("--data", type=Path, default=ROOT.parent / "shared/data", help="holds multi30k")
    args = parser.parse_args(argv)
    torch.set_num_threads(cores())
    torch.set_flush_denormal(True)
    repository = open_repository(str(args.model), None)
    vocabularies = folder.read_vocabularies(repository)
    network = folder.read_network(repository, vocabularies)
    settings = replace(
        Settings(), denoising=math.inf, warm_start=0, anchored=0, hidden_words=0, learning_rate=1e-4
    )
    experiment = Experiment(args.data, args.model.parent, "fr", 1, 0)
    encoded = [
        (words, Corpus.of(map(words.encode, read_lines(experiment.half(words.language, side)))))
        for side, words in enumerate(vocabularies)
    ]
    sides = make_sides(encoded, (), settings)
    trainer = Trainer(copy.deepcopy(network), sides, folder.read_lexicons(repository)[0], settings)
    loops: dict[str, Loop] = {
        "plain": plain_loop(copy.deepcopy(network), sides, settings, buckets=False),
        "plain, with length buckets": plain_loop(network, sides, settings, buckets=True),
        "knnmt": lambda numbers: trainer.iterate(numbers, 0.5),
    }
    seconds = dict.fromkeys(loops, 0.0)
    for turn in range(args.turns + 1):
        for name, loop in loops.items():
            torch.set_float32_matmul_precision("highest")
            if name == "knnmt":
                use_fast_products(on_gpu=False)
            started = time.perf_counter()
            loop(range(settings.stride * turn, settings.stride * (turn + 1)))
            seconds[name] += (time.perf_counter() - started) * (turn > 0)  # the first warms up
    for name, spent in seconds.items():
        ratio = spent / seconds["knnmt"]
        rate = settings.stride * args.turns / spent
        print(f"{name}: {rate:.2f} iterations/s; knnmt is {ratio:.2f}x")


if __name__ == "__main__":
    main()
