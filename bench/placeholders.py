"""How many lines keep their placeholders, and what the protection does to BLEU."""

import argparse
import re
from collections import Counter

from bench.report import Report
from bench.workspace import Workspace, cores, log, score
from knnmt import Translator

# A plain statement of what counts, which shares nothing with knnmt.text.
PRINTF = (
    r"%(?:\(\w+\)|\d+\$)?[-+#0']*(?:\d+|\*)?(?:\.(?:\d+|\*))?(?:hh|ll|[hlzjtw]|q[+#]*)?[A-Za-z]"
)
PLACEHOLDER = re.compile(
    rf"%%|{PRINTF}|%\d+|%[<>]"
    r"|\{\{.*?\}\}|\$?\{[\w.:!]*\}|\$\(\w+\)"
    r"""|</?\w+(?:\s+[\w:-]+=(?:"[^"]*"|'[^']*'|[^\s>]+))*\s*/?>"""
    r"""|\w+://[^\s<>"'“”»«]*[\w/]"""
)


def keeps_placeholders(source: str, output: str) -> bool:
    """The same ones, each as often, with those that are filled by position in the same order."""
    found = [PLACEHOLDER.findall(text) for text in (source, output)]
    unnumbered = [[p for p in each if re.fullmatch(r"%[^($]*[A-Za-z]|\{\}", p)] for each in found]
    return Counter(found[0]) == Counter(found[1]) and unnumbered[0] == unnumbered[1]


def compare(
    translator: Translator, name: str, sources: list[str], references: list[str], report: Report
) -> None:
    having = [bool(PLACEHOLDER.search(source)) for source in sources]
    bleu = {}
    for exact in (False, True):
        system = f"{name}, exact" if exact else name
        outputs = translator.translate(sources, exact=exact)
        kept = list(map(keeps_placeholders, sources, outputs, strict=True))
        for source, output, same in zip(sources, outputs, kept, strict=True):
            if not (same or exact):
                log(f"placeholders differ:\n  {source}\n  {output}")
        scores = score(outputs, references)
        bleu[exact] = scores["bleu"]
        report.rows.append({"system": system, "lines": len(sources)} | scores)
        lost = sum(has and not same for has, same in zip(having, kept, strict=True))
        label = f"{system}: % of {sum(having)} lines with placeholders that keep them"
        share = 100 * (1 - lost / max(1, sum(having)))
        report.check(label, share, "" if exact else "at least", 99)
        report.check(f"{system}: other lines that gain one", kept.count(False) - lost)
    report.check(f"{name}: BLEU, default minus exact", bleu[False] - bleu[True], "at least", 0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.placeholders", description=__doc__)
    parser.add_argument("--split", default="test", help="for tuning: dev")
    parser.add_argument("--lines", type=int, help="lines spread over the split (default: all)")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    parser.set_defaults(corpus="debian-de")
    args = parser.parse_args(argv)
    workspace = Workspace.from_arguments(args)
    report = Report(workspace)
    name = "with the store" if workspace.store else "model alone"
    with Translator(
        workspace.model,
        store=workspace.store,
        source="en",
        target=workspace.target,
        threads=cores(),
    ) as translator:
        compare(translator, name, *workspace.pairs(args.split, args.lines), report)
    report.finish(args.json)


if __name__ == "__main__":
    main()
