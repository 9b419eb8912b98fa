"""What a benchmark runs on: a model, a corpus, and a cache for whatever is slow to make."""

import argparse
import json
import lzma
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

LANGUAGES = {"de": "German", "fr": "French", "ro": "Romanian"}
ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Workspace:
    model: str
    corpus: str  # a folder of `data`, named for its target language: lohelp-de
    data: Path
    cache: Path
    store: Path | None = None  # a knnmt store to use instead of the corpus's own

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add = parser.add_argument
        add("--model", default="google-t5/t5-small", help="a T5 model, on the hub or in a folder")
        add("--corpus", default="lohelp-de", help="a folder of DATA with {train,dev,test}.LANG.xz")
        add("--data", type=Path, default=ROOT.parent / "shared/data", help="the corpora")
        add("--cache", type=Path, default=ROOT / "build/bench", help="keeps stores and settings")
        add("--store", type=Path, help="a knnmt store to use instead of the corpus's own")
        add("--cores", type=int, help="hold every system to this many cores (default: all)")

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> Workspace:
        if not (args.data / args.corpus).is_dir():
            sys.exit(f"No corpus at {args.data / args.corpus}. Give --data and --corpus.")
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])  # children inherit
        if args.store and not args.store.is_dir():
            sys.exit(f"No store at {args.store}. Leave --store out to have one built.")
        store = args.store and args.store.resolve()
        return cls(args.model, args.corpus, args.data.resolve(), args.cache.resolve(), store)

    @property
    def target(self) -> str:
        return self.corpus.rpartition("-")[2]

    @property
    def prefix(self) -> str:
        return f"translate English to {LANGUAGES[self.target]}: "

    @property
    def tokenizer(self) -> Tokenizer:
        return _load_tokenizer(self.model)

    def count_tokens(self, texts: list[str]) -> int:
        """Target tokens, eos included: from the text, so that all systems are counted alike."""
        return sum(map(len, self.tokenizer.encode_batch(texts)))

    def by_length(self, lines: list[str]) -> list[str]:
        return sorted(lines, key=lambda line: len(self.tokenizer.encode(line)))

    def path(self, name: str) -> Path:
        """A place in the cache, apart for each model and corpus."""
        folder = self.cache / re.sub(r"[^\w.-]", "_", self.model) / self.corpus
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name

    @property
    def our_store(self) -> Path:
        return self.store or self.path("knnmt.store")

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        """The cached JSON value of this name, computed first if need be."""
        path = self.path(f"{name}.json")
        if not path.exists():
            with publishing(path) as draft:
                draft.write_text(json.dumps(compute(), indent=1))
        return json.loads(path.read_text())

    def files(self, split: str) -> list[Path]:
        """Source and target of train, dev, test or a newstest such as newstest2019."""
        news = split.startswith("newstest")
        stem = f"newstest/{split}.en-{self.target}" if news else f"{self.corpus}/{split}"
        return [self.data / f"{stem}.{language}.xz" for language in ("en", self.target)]

    def pairs(self, split: str, count: int | None = None) -> tuple[list[str], list[str]]:
        """Sources and references: the whole split, or `count` lines spread evenly over it."""
        sources, references = (spread(read_lines(path), count) for path in self.files(split))
        return sources, references


def read_lines(path: Path) -> list[str]:
    return lzma.decompress(path.read_bytes()).decode().split("\n")[:-1]


@cache
def _load_tokenizer(model: str) -> Tokenizer:
    if Path(model).is_dir():
        return Tokenizer.from_file(str(Path(model, "tokenizer.json")))
    return Tokenizer.from_pretrained(model)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def length_cap(source_tokens: int) -> int:
    """knnmt's default, given to every system."""
    return 3 * source_tokens + 20


def sorted_batches(rows: Sequence[Sized], size: int) -> list[list[int]]:
    """Row numbers in batches of like length, longest first so that workers finish together."""
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def spread[T](lines: list[T], count: int | None) -> list[T]:
    if count is None or count >= len(lines):
        return lines
    return [lines[(2 * i + 1) * len(lines) // (2 * count)] for i in range(count)]


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """A draft that becomes `path` once written, so an interrupted run caches nothing partial."""
    draft = path.with_name(f"draft.{path.name}")
    yield draft
    draft.replace(path)


def score(outputs: list[str], references: list[str]) -> dict[str, float]:
    from sacrebleu.metrics import BLEU  # not at the top, so that no timed process holds it

    bleu = BLEU().corpus_score(outputs, [references])
    return {"bleu": bleu.score, "length_ratio": bleu.ratio}


def log(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)
