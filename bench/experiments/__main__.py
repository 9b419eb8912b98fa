"""Reruns the paper's experiments, and writes their tables and plots as one Markdown page.

Every store and translation is cached, so a run that is stopped goes on where it was.
"""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from bench.experiments import studies
from bench.experiments.lab import Lab, Limits
from bench.experiments.page import escape, page
from bench.workspace import ROOT, log
from knnmt import KnnmtError, Translator, __version__

# The lines that each study takes, unless told otherwise.
STUDIES = {
    "domains": Limits(dev=300, test=500, adaptive=1000),
    "languages": Limits(train=3000, dev=150, test=250, adaptive=500),
    "safety": Limits(test=500),  # of news, with the stores of the two above
    "settings": Limits(dev=300, test=150),
    "size": Limits(test=500),
    "thinning": Limits(test=500),
    "example": Limits(dev=300, test=500),
    "cross-source": Limits(train=1000, dev=100, test=200),
}
CORPORA = [
    f"{name}-de" for name in ("lohelp", "debian", "koran", "medical", "law", "it", "subtitles")
]
OTHER_CORPORA = ["lohelp-fr", "debian-fr", "debian-ro"]
_LOCAL = ("data", "threads", "cache", "output")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.experiments", description=__doc__)
    add = parser.add_argument
    add("studies", nargs="*", help=f"any of: {', '.join(STUDIES)} (default: all)")
    add("--model", default="google-t5/t5-small", help="any model that knnmt loads")
    add("--from", dest="source", default="en", help="the source language")
    add("--to", dest="target", help="the target language (default: the end of a corpus's name)")
    add("--data", type=Path, default=ROOT.parent / "shared/data", help="holds the corpora")
    add("--corpora", nargs="+", default=CORPORA, help="the first serves the one-corpus studies")
    add("--other-corpora", nargs="*", default=OTHER_CORPORA, help="those of the languages study")
    add("--cross-model", default="google/flan-t5-base", help="a multilingual model")
    add("--cross-corpus", default="multi30k", help="a corpus in all of --cross-languages")
    add("--cross-languages", nargs=3, default=["de", "fr", "en"], metavar=("FROM", "STORE", "TO"))
    add("--full", action="store_true", help="take every line, where studies take a sample")
    for split in ("train", "dev", "test"):
        add(
            f"--{split}-lines", type=int, help="take so many, spread over the split, in every study"
        )
    add("--device", default="auto", help="auto, cpu or cuda")
    add("--threads", type=int, help="default: every core")
    add("--cache", type=Path, default=ROOT / "build/bench/experiments")
    add("--output", type=Path, default=ROOT / "build/experiments.md", help="plots go beside it")
    args = parser.parse_args(argv)
    if unknown := set(args.studies) - set(STUDIES):
        parser.error(f"no study {', '.join(sorted(unknown))}; choose among {', '.join(STUDIES)}")
    args.studies = [name for name in STUDIES if name in args.studies or not args.studies]
    needed = [args.cross_corpus] * ("cross-source" in args.studies)
    needed += args.other_corpora * ("languages" in args.studies)
    needed += args.corpora * bool(set(args.studies) - {"cross-source", "languages"})
    if missing := [name for name in needed if not (args.data / name).is_dir()]:
        parser.error(f"{args.data} has no {', '.join(missing)}; give --data and the corpora")
    args.command = shlex.join([*parser.prog.split(), *args.studies, *_changed_flags(parser, args)])
    return args


def _changed_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Iterator[str]:
    """Those that bear on the figures, and so belong on the page."""
    for action in parser._actions:
        value = getattr(args, action.dest, action.default)
        if action.option_strings and value != action.default and action.dest not in _LOCAL:
            yield action.option_strings[0]
            if value is not True:
                yield from map(str, value if isinstance(value, list) else [value])


def run(args: argparse.Namespace) -> None:
    def limits(study: str) -> Limits:
        given = {split: getattr(args, f"{split}_lines") for split in ("train", "dev", "test")}
        given["adaptive"] = given["dev"]
        usual = Limits() if args.full else STUDIES[study]
        return replace(usual, **{name: lines for name, lines in given.items() if lines})

    @cache
    def translator(model: str, source: str, target: str) -> Translator:
        settings = {"device": args.device, "threads": args.threads}
        return Translator(model, source=source, target=target, **settings)

    def lab(corpus: str, study: str) -> Lab:
        target = args.target or corpus.rpartition("-")[2]
        made = translator(args.model, args.source, target)
        return Lab(made, args.data / corpus, args.cache, limits(study))

    @cache
    def labs(study: str) -> list[Lab]:
        corpora = args.other_corpora if study == "languages" else args.corpora
        return [lab(corpus, study) for corpus in corpora]

    def safety() -> Iterator[str]:
        others = labs("languages") if "languages" in args.studies else []
        return studies.safety(labs("domains") + others, args.data, limits("safety").test)

    def cross_source() -> Iterator[str]:
        *sources, target = args.cross_languages
        translators = (translator(args.cross_model, source, target) for source in sources)
        corpus, sizes = args.data / args.cross_corpus, limits("cross-source")
        return studies.cross_source(*(Lab(each, corpus, args.cache, sizes) for each in translators))

    def picture(name: str) -> Path:
        return args.output.with_name(f"{args.output.stem}-{name}.svg")

    first = args.corpora[0]
    sections: dict[str, Callable[[], Iterator[str]]] = {
        "domains": lambda: studies.domains(labs("domains")),
        "languages": lambda: studies.languages(labs("languages")),
        "safety": safety,
        "settings": lambda: studies.settings(lab(first, "settings"), picture("settings")),
        "size": lambda: studies.size(lab(first, "size"), picture("size")),
        "thinning": lambda: studies.thinning(lab(first, "thinning"), picture("thinning")),
        "example": lambda: studies.example(lab(first, "example")),
        "cross-source": cross_source,
    }
    blocks = [
        "# The paper's experiments",
        f"BLEU by sacreBLEU {version('sacrebleu')}, with {escape(args.model)} at beam 5 and knnmt "
        f"{__version__}. Where a study takes part of a file, the lines are spread evenly over it. "
        "This command wrote the page:",
        f"```sh\n{args.command}\n```",
    ]
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for name in args.studies:
        blocks += sections[name]()
        args.output.write_text(page([*blocks, *studies.published()]), "utf-8")
        log(f"{name}: written to {args.output}")


def main(argv: list[str] | None = None) -> None:
    try:
        run(parse(argv))
    except KnnmtError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
