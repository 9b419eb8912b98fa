"""Reruns the paper's experiments, and writes their tables and plots as one Markdown page.

Every store and translation is cached, so a run that is stopped goes on where it was.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path

from bench.experiments import studies
from bench.experiments.lab import Lab, Limits
from bench.experiments.page import escape
from bench.workspace import ROOT, log
from knnmt import KnnmtError, Translator, __version__

STUDIES = ["domains", "safety", "settings", "size", "example", "cross-source"]
CORPORA = [
    *(f"{name}-de" for name in ("lohelp", "debian", "koran", "medical", "law", "it", "subtitles")),
    *("lohelp-fr", "debian-fr", "debian-ro"),
]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.experiments", description=__doc__)
    add = parser.add_argument
    add("studies", nargs="*", help=f"any of: {', '.join(STUDIES)} (default: all)")
    add("--model", default="google-t5/t5-small", help="any model that knnmt loads")
    add("--from", dest="source", default="en", help="the source language")
    add("--to", dest="target", help="the target language (default: the end of a corpus's name)")
    add("--data", type=Path, default=ROOT.parent / "shared/data", help="holds the corpora")
    add("--corpora", nargs="+", default=CORPORA, help="the first serves the one-corpus studies")
    add("--cross-model", default="google/flan-t5-base", help="a multilingual model")
    add("--cross-corpus", default="multi30k", help="a corpus in all of --cross-languages")
    add("--cross-languages", nargs=3, default=["de", "fr", "en"], metavar=("FROM", "STORE", "TO"))
    for split in ("train", "dev", "test"):
        add(f"--{split}-lines", type=int, help="lines spread over the split (default: all)")
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--threads", type=int, help="default: every core")
    add("--cache", type=Path, default=ROOT / "build/bench/experiments")
    add("--output", type=Path, default=ROOT / "build/experiments.md", help="plots go beside it")
    args = parser.parse_args(argv)
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"no study {', '.join(sorted(unknown))}; choose among {', '.join(STUDIES)}")
    args.studies = [name for name in STUDIES if name in args.studies or not args.studies]
    needed = [args.cross_corpus] * ("cross-source" in args.studies)
    needed += args.corpora * (args.studies != ["cross-source"])
    if missing := [name for name in needed if not (args.data / name).is_dir()]:
        parser.error(f"{args.data} has no {', '.join(missing)}; give --data and --corpora")
    return args


def run(args: argparse.Namespace) -> None:
    limits = Limits(args.train_lines, args.dev_lines, args.test_lines)

    @cache
    def translator(model: str, source: str, target: str) -> Translator:
        settings = {"device": args.device, "threads": args.threads}
        return Translator(model, source=source, target=target, **settings)

    @cache
    def lab(corpus: str) -> Lab:
        target = args.target or corpus.rpartition("-")[2]
        made = translator(args.model, args.source, target)
        return Lab(made, args.data / corpus, args.cache, limits)

    def cross_source() -> Iterator[str]:
        *sources, target = args.cross_languages
        translators = (translator(args.cross_model, source, target) for source in sources)
        corpus = args.data / args.cross_corpus
        return studies.cross_source(
            *(Lab(each, corpus, args.cache, limits) for each in translators)
        )

    def picture(name: str) -> Path:
        return args.output.with_name(f"{args.output.stem}-{name}.svg")

    first = args.corpora[0]
    sections: dict[str, Callable[[], Iterator[str]]] = {
        "domains": lambda: studies.domains(list(map(lab, args.corpora))),
        "safety": lambda: studies.safety(list(map(lab, args.corpora)), args.data),
        "settings": lambda: studies.settings(lab(first), picture("settings")),
        "size": lambda: studies.size(lab(first), picture("size")),
        "example": lambda: studies.example(lab(first)),
        "cross-source": cross_source,
    }
    lines = f"at most {args.test_lines:,}" if args.test_lines else "all"
    blocks = [
        "# The paper's experiments",
        f"Written by `python -m bench.experiments`: {escape(args.model)}, beam 5, {lines} lines of "
        f"each test set, knnmt {__version__}, BLEU by sacreBLEU {version('sacrebleu')}.",
    ]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for name in args.studies:
        blocks += sections[name]()
        args.output.write_text("\n\n".join([*blocks, studies.PUBLISHED]) + "\n", "utf-8")
        log(f"{name}: written to {args.output}")


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse(argv))
    except KnnmtError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
