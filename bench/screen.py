"""What screening the output layer gains in speed and costs in BLEU, on news, with no store."""

import argparse
import time
from collections import defaultdict
from itertools import batched

from bench.report import Report
from bench.workspace import Workspace, score
from knnmt import Translator

LINES_IN_TURN = 100


def measure(workspace: Workspace, report: Report, lines: int | None, to_english: bool) -> None:
    order = -1 if to_english else 1
    source, target = ("en", workspace.target)[::order]
    sources, references = workspace.pairs("newstest2014", lines)[::order]
    outputs: dict[bool, list[str]] = defaultdict(list)
    seconds: dict[bool, float] = defaultdict(float)
    with Translator(workspace.model, source=source, target=target, device="cpu") as translator:
        screen = translator.engine._screen
        if screen is None:
            raise SystemExit(f"{workspace.model} gets no screen from {source} to {target}.")
        for turn, some in enumerate(batched(sources, LINES_IN_TURN, strict=False)):
            for screened in (False, True) if turn % 2 else (True, False):
                translator.engine._screen = screen if screened else None
                start = time.perf_counter()
                outputs[screened] += translator.translate(list(some))
                seconds[screened] += time.perf_counter() - start
    bleu = {screened: score(own, references)["bleu"] for screened, own in outputs.items()}
    report.check("BLEU without the screen", bleu[False])
    report.check("BLEU with it, less that", bleu[True] - bleu[False], "at least", -0.3)
    report.check("times as fast", seconds[False] / seconds[True], "at least", 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.screen", description=__doc__)
    parser.add_argument("--lines", type=int, help="spread over newstest2014 (default: all)")
    parser.add_argument("--to-english", action="store_true", help="from the corpus's language")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    arguments = parser.parse_args()
    workspace = Workspace.from_arguments(arguments)
    report = Report(workspace)
    measure(workspace, report, arguments.lines, arguments.to_english)
    report.finish(arguments.json)


if __name__ == "__main__":
    main()
