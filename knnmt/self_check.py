"""A quick check that the GPU computes what the CPU does, on a tiny model with random weights."""

from contextlib import closing
from functools import cache
from typing import Any

import numpy as np

from knnmt.engine import Engine, Force, Search
from knnmt.errors import DeviceError
from knnmt.memory import Memory, Segment, Shard, quantize_keys
from knnmt.models.model import Model, SpecialTokens
from knnmt.models.spec import Attention, FeedForward, Layer, Linear, Norm, Stack, TransformerSpec
from knnmt.options import Options
from knnmt.rule import Rule

_STEPS = 10  # enough for a step to become a CUDA graph and be replayed
_TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}


def random_model(
    width: int, heads: int, inner: int, layers: int, vocabulary: int, longest: int = 256
) -> Model:
    """A plain pre-norm Transformer with no tokeniser. Its eos is 2."""
    random = np.random.default_rng(0)

    def table(*shape: int) -> Any:
        return random.standard_normal(shape, np.float32)

    def linear(outputs: int = width, inputs: int = width, scale: float = 1) -> Linear:
        return Linear(table(outputs, inputs) * (scale / inputs**0.5), table(outputs) / 10)

    def attention() -> Attention:
        return Attention(norm, linear(scale=(heads / width) ** 0.5), linear(), linear(), linear())

    def layer(decodes: bool) -> Layer:
        block = FeedForward(norm, linear(inner), linear(width, inner))
        return Layer(attention(), block, attention() if decodes else None)

    def stack(decodes: bool) -> Stack:
        own = [layer(decodes) for _ in range(layers)]
        positions = table(longest, width)
        return Stack(embeddings, own, heads, "relu", True, positions=positions, final_norm=norm)

    norm, embeddings = Norm(np.ones(width, np.float32)), table(vocabulary, width)
    spec = TransformerSpec(stack(False), stack(True), linear(vocabulary))
    no_tokenizer: Any = None
    tokens = SpecialTokens(start=2, eos=2, pad=1, unk=3)
    return Model("random", None, "", "", [spec], no_tokenizer, tokens, "", longest, longest)


def check_gpu() -> None:
    """Searches on the GPU, and has the CPU score the results. Raises DeviceError if they differ."""
    model = random_model(width=64, heads=4, inner=128, layers=1, vocabulary=301)
    random = np.random.default_rng(0)
    sources = [random.integers(4, 301, length).tolist() for length in (3, 40)]
    target = random.integers(4, 301, 30).tolist()
    # All 30 entries are neighbours, so that rounding cannot change which of them vote.
    options = Options(beam=3, exact=True, min_length=_STEPS, max_length=_STEPS)
    rule = Rule.paper(k=len(target), temperature=30, weight=0.5)
    with closing(Engine(model, device="cpu", precision="float32", threads=1)) as cpu:
        (trace,) = cpu.run([Force(sources[0], target, keys=True)])
        values = np.array(target, np.int32)
        memory = Memory([Shard([Segment(*quantize_keys(trace.keys), values, values)])], rule)

        @cache
        def expected(source: tuple[int, ...], tokens: tuple[int, ...], own: Memory | None) -> Any:
            (trace,) = cpu.run([Force(list(source), list(tokens), options, own, scores=True)])
            return trace.log_probs

        for precision, tolerance in _TOLERANCES.items():
            with closing(Engine(model, device="cuda", precision=precision, threads=1)) as gpu:
                requests = [Search(source, options, memory) for source in sources]
                results = list(gpu.run(requests))
                if precision == "bfloat16":
                    # Rows that fill the card take other kernels, whose faults votes would hide.
                    copies = gpu.window // sum(map(len, sources))
                    requests += [Search(source, options) for source in sources] * copies
                    results += gpu.run(requests[len(sources) :])
            for request, (best,) in zip(requests, results, strict=True):
                scores = expected(tuple(request.source), tuple(best.tokens), request.memory)
                error = np.abs(scores - best.token_scores).max()
                if len(best.tokens) != _STEPS + 1 or not error < tolerance:
                    raise DeviceError(
                        f"Its {precision} scores differ from the CPU's by {error:.2g}."
                    )
