"""Trains on Multi30k without its alignment, and scores lower-cased BLEU on the test set.

The training pairs are shuffled and each language gets a different half. Models are cached, and a
stopped run goes on where it was.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sacrebleu import BLEU

from bench.workspace import ROOT, cores, log, publishing
from knnmt import Translator
from knnmt.corpus import read_lines
from knnmt.models.repository import open_repository
from knnmt.pivot import Pivot
from knnmt.unsupervised import folder, stages, word_by_word

PAIRS = 1000
SYSTEMS = {  # the method, and whether it gets real pairs
    "unsupervised": ("back-translation", False),
    "denoising": ("denoising", False),
    "semi-supervised": ("back-translation", True),
    "supervised": ("supervised", True),
}
BRIDGES = ["pivot", "student"]  # German to French, through English


@dataclass(frozen=True)
class Experiment:
    data: Path
    cache: Path
    language: str  # besides English
    split: int
    minutes: float
    iterations: int | None = None  # in place of the minutes

    def lines(self, part: str, language: str) -> list[str]:
        return list(read_lines(self.data / f"multi30k/{part}.{language}.xz"))

    def half(self, language: str, which: int, count: int | None = None) -> Path:
        """A file of this language's lines in one half. English trains on half 0."""
        lines = self.lines("train", language)
        order = random.Random(self.split).sample(range(len(lines)), len(lines))
        path = self.cache / f"split{self.split}-half{which}-{count or 'all'}.{language}"
        with publishing(path) as draft:
            draft.write_text("".join(f"{lines[i]}\n" for i in order[which::2][:count]), "utf-8")
        return path

    def model(self, name: str, *command: Any) -> Path:
        length = self.iterations or f"{self.minutes:g}min-{cores()}cores"
        path = self.cache / f"{name}-split{self.split}-{length}"
        if not (path / folder.REPORT).exists():
            log(f"training {path.name}")
            limit = (
                ("--iterations", self.iterations)
                if self.iterations
                else ("--minutes", self.minutes)
            )
            command += "--output", path, *limit
            started = time.monotonic()
            subprocess.run(
                [sys.executable, "-m", "knnmt", "unsupervised", *map(str, command)], check=True
            )
            log(f"the command took {time.monotonic() - started:.0f} s")
        return path

    def trained(self, system: str) -> Path:
        method, has_pairs = SYSTEMS[system]
        command = ["train", self.half("en", 0), self.half(self.language, 1), "--method", method]
        for language in ("en", self.language) if has_pairs else ():
            command += "--parallel", self.half(language, 0, PAIRS)
        return self.model(
            f"en-{self.language}-{system}", *command, "--from", "en", "--to", self.language
        )

    def bleu(self, outputs: list[str], language: str) -> str:
        score = BLEU(lowercase=True).corpus_score(outputs, [self.lines("test", language)])
        return f"{score.score:.1f}"

    def report(self, system: str) -> None:
        path = self.trained(system)
        made = json.loads((path / folder.REPORT).read_text())
        print(f"{path.name}: {made['iterations']:,} iterations in {made['seconds']:.0f} s")
        print(f"  chosen: {made['best']}")
        for source, target in ("en", self.language), (self.language, "en"):
            lines = self.lines("test", source)
            with Translator(path, source=source, target=target) as translator:
                outputs = translator.translate(lines)
            path.with_name(f"{path.name}.test.{target}").write_text("\n".join(outputs), "utf-8")
            ours = self.bleu(outputs, target)
            baseline = self.bleu(list(word_by_word(path, lines, source, target)), target)
            print(f"  {source} to {target}: {ours} BLEU; word by word {baseline}")
        share, covered, listed = self.precision(path)
        print(f"  dictionary: {share:.1%} on {covered:,} of MUSE's {listed:,} words", flush=True)

    def precision(self, model: Path) -> stages.Precision:
        repository = open_repository(str(model), None)
        english, other = folder.read_vocabularies(repository)
        best = folder.read_lexicons(repository)[0][0].candidates[:, 0].tolist()
        found = {word: other.form(best[place]).lower() for word, place in english.ids.items()}
        files = sorted(self.data.glob(f"muse/en-{self.language}.*"))
        gold = [pair for file in files for pair in stages.read_dictionary(file)]
        return stages.precision(found, other.words, gold)

    def bridge(self, system: str, french_minutes: float) -> None:
        """Both end in the unsupervised English to French model."""
        french = replace(self, language="fr", minutes=french_minutes, iterations=None).trained(
            "unsupervised"
        )
        translator: Pivot | Translator
        if system == "pivot":
            german = replace(self, language="de").trained("unsupervised")
            translator = Pivot(Translator(german, target="en"), Translator(french, target="fr"))
        else:
            languages = "--from", "de", "--pivot", "en", "--to", "fr"
            pairs = self.half("de", 0), self.half("en", 0)
            student = self.model(
                "de-fr-student", "distill", *pairs, "--teacher", french, *languages
            )
            translator = Translator(student, target="fr")
        with translator:
            outputs = translator.translate(self.lines("test", "de"))
        print(f"{system}, de to fr: {self.bleu(outputs, 'fr')} BLEU", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.unsupervised", description=__doc__)
    add = parser.add_argument
    add("systems", nargs="+", choices=[*SYSTEMS, *BRIDGES])
    add("--language", default="fr", choices=["fr", "de"], help="the one besides English")
    add("--split", type=int, default=1, help="seeds the shuffle")
    add("--minutes", type=float, default=20)
    add("--iterations", type=int, help="in place of the minutes")
    add("--french-minutes", type=float, default=20, help="of the model that a bridge ends in")
    add("--data", type=Path, default=ROOT.parent / "shared/data", help="holds multi30k and muse")
    add("--cache", type=Path, default=ROOT / "build/bench/unsupervised")
    args = parser.parse_args(argv)
    args.cache.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(
        args.data, args.cache, args.language, args.split, args.minutes, args.iterations
    )
    for system in args.systems:
        if system in BRIDGES:
            experiment.bridge(system, args.french_minutes)
        else:
            experiment.report(system)


if __name__ == "__main__":
    main()
