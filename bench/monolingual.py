"""What a store gains from the target side of a corpus alone, back-translated."""

import argparse
import re
from pathlib import Path

from bench.report import Report
from bench.workspace import Workspace, log, score
from knnmt import Datastore, Translator
from knnmt.corpus import read_lines
from knnmt.monolingual import BackTranslator

GOLDEN_RATIO = (1 + 5**0.5) / 2


def nested_spread(total: int, count: int | None) -> list[int]:
    """Line numbers spread evenly. A larger count only adds to them, so earlier work is reused."""
    return sorted(sorted(range(total), key=lambda number: number * GOLDEN_RATIO % 1)[:count])


def synthetic_store(workspace: Workspace, reverse: str, beam: int, count: int | None) -> Path:
    text = list(read_lines(workspace.files("train")[1]))
    name = re.sub(r"[^\w.-]", "_", f"{reverse}-beam{beam}-{count or 'all'}")
    path = workspace.path(f"{name}.store")
    if not (path / "store.sqlite").exists():
        log(f"back-translating with {reverse}, and building")
        source, target = "en", workspace.target
        keep = workspace.path("back-translations.sqlite")
        with BackTranslator(reverse, source=source, target=target, beam=beam, keep=keep) as back:
            pairs = back.pairs(text[number] for number in nested_spread(len(text), count))
            Datastore.build(path, pairs, model=workspace.model, source=source, target=target)
        log(str(back.report))
    return path


def real_store(workspace: Workspace, count: int | None) -> Path:
    path = workspace.path(f"real-{count or 'all'}.store")
    if not (path / "store.sqlite").exists():
        pairs = list(zip(*workspace.pairs("train"), strict=True))
        chosen = (pairs[number] for number in nested_spread(len(pairs), count))
        Datastore.build(path, chosen, model=workspace.model, source="en", target=workspace.target)
    return path


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.monolingual", description=__doc__)
    add = parser.add_argument
    add("--reverse-model", default="google/flan-t5-base", help="translates back to English")
    add("--reverse-beam", type=int, default=1, help="its beam")
    add("--train-lines", type=int, help="lines spread over the training text (default: all)")
    add(
        "--real", action="store_true", help="also a store of the same lines with their real sources"
    )
    add("--splits", nargs="*", default=["test"], help="also: dev, newstest2019")
    add("--lines", type=int, help="lines spread over each split (default: all)")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    args = parser.parse_args(argv)
    workspace = Workspace.from_arguments(args)
    report = Report(workspace)

    synthetic = synthetic_store(workspace, args.reverse_model, args.reverse_beam, args.train_lines)
    systems = {"model alone": [], "back-translated": [Datastore(synthetic)]}
    if args.real:
        systems["real pairs"] = [Datastore(real_store(workspace, args.train_lines))]
    with Translator(workspace.model, source="en", target=workspace.target) as translator:
        for split in args.splits:
            sources, references = workspace.pairs(split, args.lines)
            bleu = {}
            for name, stores in systems.items():
                scores = score(translator.translate(sources, stores=stores), references)
                report.rows.append({"system": name, "split": split, "lines": len(sources)} | scores)
                bleu[name] = scores["bleu"]
            gain = bleu["back-translated"] - bleu["model alone"]
            bound = -1 if split.startswith("newstest") else 5
            report.check(f"{split}: BLEU, back-translated minus alone", gain, "at least", bound)
    report.finish(args.json)


if __name__ == "__main__":
    main()
