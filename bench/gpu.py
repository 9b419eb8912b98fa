"""The GPU benchmark: the dense kernel, and decoding against vanilla kNN-MT. See docs/cuda.md."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

import torch

from bench.gpu_decoding import compare
from bench.gpu_workload import SIZES, Workload
from bench.report import table
from bench.workspace import log
from knnmt import ops, reference
from knnmt.devices import cuda_module

ROWS, K = 1024, 64
VOCABULARIES = 32_000, 250_000


def gpu_seconds(work: Callable[[], object], calls: int = 10) -> float:
    """The median of several timings, each of `calls` calls in a row."""
    timings = []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / 1000 / calls)
    return statistics.median(timings[1:])


def check(name: str, value: float, bound: float | None = None) -> dict[str, Any]:
    row: dict[str, Any] = {"check": name, "value": value}
    if bound is not None:
        row |= {"target": f"at least {bound:g}", "met": "yes" if value >= bound else "NO"}
    log(str(row))
    return row


def dense_kernel(
    vocabulary: int, rows: int = ROWS, place: str = "cuda", seconds: Any = gpu_seconds
) -> Iterator[dict[str, Any]]:
    """Bandwidth counts each input and output once. Both are larger than the cache."""
    log_probs = (4 * torch.randn(rows, vocabulary, device=place)).log_softmax(-1)
    distances = 300 * torch.rand(rows, K, device=place)
    tokens = torch.randint(vocabulary, (rows, K), device=place)
    out = torch.empty_like(log_probs)
    copying = seconds(lambda: out.copy_(log_probs))
    yield check(f"{rows} x {vocabulary:,}: copy, GB/s", 2 * out.nbytes / copying / 1e9)

    def plain(normalized: bool) -> torch.Tensor:
        own = log_probs if normalized else log_probs.log_softmax(-1)
        return reference.mix(distances, tokens, own, 10, 0.5)

    for normalized in (True, False):
        name = f"{rows} x {vocabulary:,} {'log-probabilities' if normalized else 'logits'}"
        fused = partial(
            ops.mix, log_probs, distances, tokens, 10, 0.5, normalized=normalized, out=out
        )
        out.fill_(torch.nan)
        torch.testing.assert_close(fused(), plain(normalized), atol=1e-3, rtol=1e-4)
        ours, theirs = seconds(partial(fused, check=False)), seconds(partial(plain, normalized))
        yield check(f"{name}: times PyTorch", theirs / ours, 4)
        yield check(f"{name}: share of copy bandwidth", copying / ours, 0.6)
        yield check(f"{name}: times PyTorch, with range checks", theirs / seconds(fused))


def decoding(workload: Workload, ctranslate2: bool, profile: bool) -> Iterator[dict[str, Any]]:
    for name, value, bound in compare(workload, ctranslate2, profile):
        yield check(f"{workload.size}, {workload.entries:,} entries: {name}", value, bound)


def signature() -> str:
    import faiss

    package = ",".join(packages_distributions().get("faiss", ["not from a wheel"]))
    return (
        f"gpu:{cuda_module().inspect_gpu()[0]}|torch:{torch.__version__}|"
        f"faiss:{faiss.__version__} ({package})|"
        "random weights, clustered random keys, forced lengths"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--entries", nargs="*", type=int, default=[1_000_000, 50_000_000])
    parser.add_argument("--batches", nargs="+", type=int, default=Workload.batches)
    parser.add_argument("--ctranslate2", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="also list a step's kernels")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This needs a GPU and a CUDA build of torch.\n")
    checks = [row for vocabulary in VOCABULARIES for row in dense_kernel(vocabulary)]
    for entries in arguments.entries:
        for size in arguments.sizes:
            workload = Workload(size, entries, batches=tuple(arguments.batches))
            # CTranslate2 has no store, so it is timed once for each size.
            ctranslate2 = arguments.ctranslate2 and entries == arguments.entries[0]
            checks += decoding(workload, ctranslate2, arguments.profile)
    print(table(checks), signature(), sep="\n\n")
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"signature": signature(), "checks": checks}, indent=1)
        )


if __name__ == "__main__":
    main()
