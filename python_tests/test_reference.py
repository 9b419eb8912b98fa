"""The oracle's own checks: against the formula in plain Python, and transformers' own outputs."""

import math

import faiss
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from knnmt import reference

VOCAB, WIDTH, EOS = 23, 16, 1
SOURCES = [[5, 9, 4, 12, 7, EOS], [8, EOS], [3, 3, 20, EOS]]
TARGETS = [[6, 14, EOS], [11, 6, 21, 9, 17, EOS], [22, EOS]]


@pytest.fixture(scope="module", params=["t5", "bart"])
def model(request):
    torch.manual_seed(0)
    shared = {"vocab_size": VOCAB, "d_model": WIDTH, "decoder_start_token_id": 0}
    shared |= {"pad_token_id": 0, "eos_token_id": EOS}
    if request.param == "t5":
        config = transformers.T5Config(d_kv=4, d_ff=32, num_layers=2, num_heads=4, **shared)
    else:
        sizes = {"layers": 2, "ffn_dim": 32, "attention_heads": 4}
        shared |= {f"{side}_{n}": v for side in ("encoder", "decoder") for n, v in sizes.items()}
        config = transformers.BartConfig(init_std=0.3, forced_eos_token_id=None, **shared)
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()


def retrieval_of(model, k, weight):
    index = faiss.IndexFlatL2(WIDTH)
    index.add(reference.force(model, SOURCES, TARGETS)[0].numpy())
    values = torch.tensor([token for target in TARGETS for token in target])
    return reference.Retrieval(index, values, k, temperature=1e-3, weight=weight)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    neighbors=st.lists(st.tuples(st.floats(0, 300), st.integers(-1, 4)), min_size=1, max_size=6),
    temperature=st.floats(1, 100),
    weight=st.floats(0, 1),
)
def test_mix_is_the_papers_formula(neighbors, temperature, weight):
    model_probs = [0.1, 0.4, 0.05, 0.25, 0.2]
    found = [(math.exp(-d / temperature), token) for d, token in neighbors if token >= 0]
    expected = model_probs
    if found:
        total = sum(w for w, _ in found)
        knn = [sum(w for w, token in found if token == y) / total for y in range(5)]
        expected = [weight * a + (1 - weight) * b for a, b in zip(knn, model_probs, strict=True)]

    distances, tokens = zip(*neighbors, strict=True)
    log_probs = torch.tensor([model_probs]).log()
    mixed = reference.mix(
        torch.tensor([distances]), torch.tensor([tokens]), log_probs, temperature, weight
    )

    assert mixed.exp()[0].tolist() == pytest.approx(expected, abs=1e-4)


def test_keys_are_what_the_last_feed_forward_block_reads(model):
    decoder, normed = model.get_decoder(), []
    is_t5 = model.config.model_type == "t5"
    last = decoder.block[-1].layer[-1] if is_t5 else decoder.layers[-1]
    norm = last.layer_norm if is_t5 else last.encoder_attn_layer_norm
    with norm.register_forward_hook(lambda _, __, output: normed.append(output[0])):
        losses = [
            model(input_ids=torch.tensor([source]), labels=torch.tensor([target])).loss
            for source, target in zip(SOURCES, TARGETS, strict=True)
        ]

    keys, log_probs = reference.force(model, SOURCES, TARGETS, scores=True)

    torch.testing.assert_close(keys, torch.cat(normed), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(reference.force(model, SOURCES, TARGETS)[0], keys)
    rows = log_probs.split([len(target) for target in TARGETS])
    for row, target, loss in zip(rows, TARGETS, losses, strict=True):
        assert -row[range(len(target)), target].mean().item() == pytest.approx(loss.item(), 1e-4)


def test_a_store_smaller_than_k_marks_the_missing(model):
    retrieval = retrieval_of(model, k=15, weight=0.5)

    _, tokens = retrieval.search(torch.zeros(1, WIDTH))

    assert sorted(tokens[0].tolist()) == [-1] * 4 + sorted(retrieval.values.tolist())


@pytest.mark.parametrize("beam", [1, 3])
def test_generate_follows_the_store_or_the_model_as_weighted(model, beam):
    def generate(retrieval):
        return reference.generate(model, SOURCES, retrieval, num_beams=beam, max_new_tokens=8)

    assert generate(retrieval_of(model, k=15, weight=0.99)) == TARGETS
    assert generate(retrieval_of(model, k=15, weight=0.0)) == generate(None) != TARGETS
