"""Times each feature through Python, the command line and HTTP, on one line and on many.

The text is from other domains than the store's, and nothing was tuned on it.
"""

import argparse
import asyncio
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from bench import fairseq_speed
from bench.report import Report
from bench.serving import Server, serving
from bench.workspace import Workspace
from knnmt import Datastore, Translator

PARAGRAPH = 10  # lines
Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class Feature:
    action: str = "translate"
    options: dict[str, Any] = field(default_factory=dict)
    corpus: str = "medical-de"
    joined: int = 1  # lines in each input


FEATURES = {
    "translate": Feature(),
    "subtitles": Feature(corpus="subtitles-de"),
    "French, no store": Feature(corpus="debian-fr"),
    "paragraphs": Feature(joined=PARAGRAPH),
    "beam 12": Feature(options={"beam": 12}),
    "5-best": Feature(options={"nbest": 5}),
    "sampling": Feature(options={"sampling": True, "beam": 1}),
    "score": Feature("score"),
    "explain": Feature("explain"),
    "add": Feature("add"),
}
# A command of knnmt and its flags, for the model of fairseq_speed.py
FAIRSEQ_FEATURES = {
    "translate": ("generate", ""),
    "beam 12": ("generate", "--beam 12"),
    "5-best": ("generate", "--nbest 5"),
    "sampling": ("generate", "--sampling --beam 1"),
    "score": ("generate", "--score-reference"),
    "alignment": ("generate", "--print-alignment"),
    "raw lines": ("interactive", "--buffer-size 100 --input {data}/test.de-en.de"),
}


def in_python(translator: Translator, feature: Feature, pairs: Pairs) -> None:
    if feature.action == "add":
        assert translator.store
        translator.store.add(pairs)
    else:
        inputs = pairs if feature.action == "score" else [source for source, _ in pairs]
        getattr(translator, feature.action)(inputs, **feature.options)


def by_command(target: list[str], feature: Feature, pairs: Pairs) -> None:
    flags = [f"--{k}" if v is True else f"--{k}={v}" for k, v in feature.options.items()]
    command = [sys.executable, "-m", "knnmt", feature.action, *target, *flags]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".tsv") as file:
        file.writelines(f"{source}\t{target}\n" for source, target in pairs)
        file.flush()
        command += {"add": [file.name], "explain": ["--json"]}.get(feature.action, [])
        lines = "".join(f"{source}\n" for source, _ in pairs)
        subprocess.run(command, input=lines.encode(), capture_output=True, check=True)


async def over_http(server: Server, feature: Feature, pairs: Pairs) -> None:
    sources, options = [source for source, _ in pairs], dict(feature.options)
    if feature.action == "add":
        await server.ask("/pairs", pairs=[{"source": s, "target": t} for s, t in pairs])
    elif feature.action == "explain":
        await asyncio.gather(*(server.ask("/explain", q=each, neighbors=3) for each in sources))
    else:
        options["alternatives"] = options.pop("nbest", 1) - 1
        await server.ask("/translate", q=sources, source="auto", **options)
    server.hang_up()


def timed(function: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def inputs(workspace: Workspace, feature: Feature, count: int) -> Pairs:
    sides = replace(workspace, corpus=feature.corpus).pairs("dev", max(count, feature.joined))
    starts = range(0, len(sides[0]), feature.joined)
    sources, targets = ([" ".join(side[i : i + feature.joined]) for i in starts] for side in sides)
    return list(zip(sources, targets, strict=True))


def measure(workspace: Workspace, store: Path, counts: list[int], report: Report) -> None:
    with (
        Translator(store=store) as german,
        Translator(workspace.model, source="en", target="fr") as french,
        serving(store) as server,
    ):
        for each in (german, french):
            each.translate(["This loads everything."])
        asyncio.run(over_http(server, Feature(), [("This loads everything.", "")]))
        for name, feature in FEATURES.items():
            is_french = feature.corpus.endswith("fr")
            alone = [f"--model={workspace.model}", "--from=en", "--to=fr"]
            ways: dict[str, Callable[[Feature, Pairs], None]] = {
                "Python": partial(in_python, french if is_french else german)
            }
            if feature.action != "score":
                ways["command"] = partial(by_command, alone if is_french else [f"--store={store}"])
            if feature.action != "score" and not is_french:
                ways["HTTP"] = lambda *given: asyncio.run(over_http(server, *given))
            for count in counts:
                pairs = inputs(workspace, feature, count)
                for way, run in ways.items():
                    seconds = timed(run, feature, pairs)
                    row = {
                        "system": way,
                        "split": name,
                        "lines": len(pairs),
                        "wall_seconds": seconds,
                    }
                    tokens = workspace.count_tokens([target for _, target in pairs])
                    report.rows.append(row | {"tokens_per_second": tokens / seconds})
                    if feature.action == "add" and german.store:
                        german.store.remove([source for source, _ in pairs])


def measure_fairseq(folder: Path, counts: list[int], report: Report) -> None:
    for count in counts:
        with tempfile.TemporaryDirectory() as data:
            for side in ("de", "en"):
                shutil.copy(folder / f"data/dict.{side}.txt", data)
                lines = (folder / f"test.{side}").read_text().splitlines(keepends=True)[:count]
                Path(data, f"test.de-en.{side}").write_text("".join(lines))
            for name, (command, own) in FAIRSEQ_FEATURES.items():
                flags = f"-s de -t en --dataset-impl raw {fairseq_speed.RETRIEVAL} {own}"
                arguments = f"knnmt {command}", data, flags.format(data=data), folder
                seconds = timed(fairseq_speed.translate, sys.executable, *arguments)
                row = {"system": f"knnmt {command}", "split": name, "lines": len(lines)}
                report.rows.append(row | {"wall_seconds": seconds})


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.features", description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[1, 100], help="the inputs' sizes")
    parser.add_argument(
        "--fairseq-python", type=Path, help="a Python with fairseq: adds the fairseq commands"
    )
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    args = parser.parse_args(argv)
    workspace = Workspace.from_arguments(args)
    report = Report(workspace)
    with tempfile.TemporaryDirectory(dir=workspace.path("")) as folder:
        Datastore(workspace.our_store).backup(store := Path(folder, "copy.store"))
        measure(workspace, store, args.lines, report)
    if args.fairseq_python:
        prepared = fairseq_speed.prepare(workspace.cache, str(args.fairseq_python.absolute()))
        measure_fairseq(prepared, args.lines, report)
    print("Tokens are the references'. The command's times include its start.\n")
    report.finish(args.json)


if __name__ == "__main__":
    main()
