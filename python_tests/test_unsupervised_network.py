import copy
from collections import Counter

import numpy as np
import pytest
import torch

from bench import plain_training
from knnmt.unsupervised.batches import Batches, drop_words, swap_neighbors
from knnmt.unsupervised.corpus import Corpus
from knnmt.unsupervised.lexicon import Lexicon
from knnmt.unsupervised.network import Network
from knnmt.unsupervised.settings import PAPER, Settings, Shape, choose_settings
from knnmt.unsupervised.trainer import Side, Trainer
from knnmt.unsupervised.vocabulary import EOS, PAD, RARE

SIZES = [30, 5000]  # the second makes the loss take several blocks
SHAPES = [Shape(8, 12, dropout=0), Shape(8, 12, 2, 0, input_feeding=True, lexical=False)]


def corpus(seed, count=40):
    random = np.random.default_rng(seed)
    return Corpus.of(random.integers(RARE, 30, random.integers(1, 10)) for _ in range(count))


def rows(seed, count=40):
    return corpus(seed, count).padded(np.arange(count))


def network(shape):
    torch.manual_seed(0)
    made = Network(shape, SIZES)
    vectors = [torch.nn.functional.normalize(torch.randn(size, 8)) for size in SIZES]
    made.initialize(vectors, [torch.rand(size) for size in SIZES])
    for parameter in made.parameters():
        parameter.data += torch.randn_like(parameter) / 3
    return made


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sides", [(0, 0), (0, 1), (1, 0)])
def test_loss_and_gradients_are_those_of_plain_pytorch(shape, sides):
    ours, plain = network(shape), network(shape)
    batch = sides[0], torch.from_numpy(rows(1)), sides[1], torch.from_numpy(rows(2))
    losses = ours.loss(*batch), plain_training.loss(plain, *batch)
    torch.testing.assert_close(*losses, rtol=1e-5, atol=0)
    for loss in losses:
        (loss / 40).backward()
    gradients = [
        {name: each.grad for name, each in net.named_parameters()} for net in (ours, plain)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_back_translation_is_plain_greedy_search_without_dropout(shape):
    made = network(Shape(**vars(shape) | {"dropout": 0.5})).train()
    made.decoders[0].bias.data[EOS] += 2
    sources = torch.from_numpy(rows(3))
    targets = made.translate(1, sources)
    assert targets.tolist() == plain_training.translate(made, 1, sources).tolist()
    lengths = (targets != PAD).sum(1) - 1
    assert made.training and lengths.min() >= 1 and len(set(lengths.tolist())) > 3
    assert (lengths <= 2 * ((sources != PAD).sum(1) - 1)).all()


def test_the_paper_does_four_updates_that_spare_the_vectors_and_the_idle_decoder():
    made = network(SHAPES[1])
    sides = [Side(corpus(seed), np.arange(40), None, Corpus.of([])) for seed in (1, 2)]
    trainer, moved = Trainer(made, sides, (), PAPER), []
    trainer.iterate(range(1), 0)  # gives Adam its momentum
    before = copy.deepcopy(made.state_dict())

    def note(*_):
        now = copy.deepcopy(made.state_dict())
        changed = {name for name in now if not torch.equal(now[name], before[name])}
        moved.append({name[:10] if "decoders" in name else name.split(".")[0] for name in changed})
        before.update(now)

    trainer.optimizer.register_step_post_hook(note)
    trainer.iterate(range(1, 2), 0)
    assert moved == [{"gru", "specials", f"decoders.{side}"} for side in (0, 0, 1, 1)]
    assert trainer.optimizer.param_groups[0]["lr"] == 2e-4


@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.parametrize("decays", [False, True])
def test_real_pairs_get_noise_only_when_asked(noisy, decays, monkeypatch):
    settings = Settings(method="supervised", batch=40, swaps=1, noisy_pairs=noisy, decays=decays)
    sides = [Side(corpus(seed), np.arange(40), None, corpus(seed)) for seed in (1, 2)]
    trainer, sources = Trainer(network(SHAPES[0]), sides, (), settings), []
    monkeypatch.setattr(trainer, "_update", lambda *args: sources.append(args[1]) or torch.ones(()))
    trainer.iterate(range(1), 0)
    assert (sorted(sources[0].tolist()) != sorted(rows(2).tolist())) == noisy


def test_the_papers_preset():
    settings = choose_settings("paper", False, 10)
    assert (settings.batch, settings.iterations, settings.minutes) == (50, 300_000, None)
    assert settings.shape == Shape(300, 600, 2, 0.3, True, False)


def test_the_default_grows_with_time_and_text():
    short, long = (choose_settings("default", False, 10**6, minutes=each) for each in (20, 600))
    assert short.words < long.words and short.shape.width < long.shape.width
    assert choose_settings("default", False, 10**4, minutes=600).shape.width == Settings.shape.width


@pytest.mark.parametrize("seed", range(5))
def test_noise_keeps_sentences_whole_and_ended(seed):
    random, clean = np.random.default_rng(seed), rows(seed, 400)
    swapped, dropped = swap_neighbors(clean, 0.5, random), drop_words(clean, 0.3, random)
    assert (swapped != clean).any(1).mean() > 0.5
    assert 0.65 < (dropped > EOS).sum() / (clean > EOS).sum() < 0.78
    for row, shuffled, thinned in zip(
        *(each.tolist() for each in (clean, swapped, dropped)), strict=True
    ):
        assert Counter(shuffled) == Counter(row) and shuffled.index(EOS) == row.index(EOS)
        end, words = thinned.index(EOS), iter(row)
        assert (
            end > 0 and all(word in words for word in thinned[:end]) and not any(thinned[end + 1 :])
        )


def test_a_pass_shows_each_sentence_once_among_those_of_its_length():
    lengths, places = np.random.default_rng(0).integers(1, 20, 1000), np.arange(5, 1000)
    batches = Batches(places, lengths, 32, [1])
    first, second = ([batches[n] for n in range(start, start + 32)] for start in (0, 32))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(places)
    assert max(np.ptp(lengths[batch]) for batch in first) <= 1
    assert not np.array_equal(first[0], second[0])
    assert np.array_equal(Batches(places, lengths, 32, [1])[40], second[8])


def test_word_by_word_draws_each_candidate_by_its_chance():
    lexicon = Lexicon(None, torch.tensor([[7, 8, 9]]), torch.tensor([[0.6, 0.3, 0.1]]))
    drawn = lexicon.translate(np.zeros((100, 100), int), np.random.default_rng(0))
    assert np.bincount(drawn.ravel())[7:] / 1e4 == pytest.approx([0.6, 0.3, 0.1], abs=0.02)
