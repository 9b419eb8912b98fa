"""Live edits: how soon a pair is added, whether a correction spreads, kills, and growth."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

from bench import ours
from bench.report import Report
from bench.workspace import ROOT, Workspace, log, score
from knnmt import Datastore, Translator

CASES = ["latency", "terms", "kills", "grown"]
SIMILAR = 0.5  # the Jaccard index of two sources' words

# An English term, its usual German, and a house term that a team might put in its place.
GLOSSARY = [
    ("file", "Datei", "Akte"),
    ("directory", "Verzeichnis", "Ordner"),
    ("error", "Fehler", "Störfall"),
    ("value", "Wert", "Betrag"),
    ("option", "Option", "Einstellung"),
    ("command", "Befehl", "Auftrag"),
    ("table", "Tabelle", "Übersicht"),
    ("user", "Benutzer", "Anwender"),
    ("package", "Paket", "Bündel"),
    ("key", "Schlüssel", "Code"),
    ("line", "Zeile", "Reihe"),
    ("image", "Bild", "Motiv"),
    ("function", "Funktion", "Routine"),
    ("section", "Abschnitt", "Teilbereich"),
    ("connection", "Verbindung", "Leitung"),
    ("password", "Passwort", "Kennwort"),
    ("device", "Gerät", "Laufwerk"),
    ("type", "Typ", "Bautyp"),
    ("size", "Größe", "Abmessung"),
    ("window", "Fenster", "Sichtfeld"),
    ("list", "Liste", "Aufstellung"),
    ("column", "Spalte", "Kolonne"),
    ("message", "Nachricht", "Mitteilung"),
    ("process", "Prozess", "Vorgang"),
    ("version", "Version", "Fassung"),
    ("index", "Index", "Register"),
    ("object", "Objekt", "Gebilde"),
    ("server", "Server", "Dienstrechner"),
    ("database", "Datenbank", "Datensammlung"),
    ("output", "Ausgabe", "Rückgabe"),
]


class TermCase(NamedTuple):
    corrected: tuple[str, str]  # a stored pair, with the house term put in
    similar: str  # a source that the store does not have
    before: str  # its translation, with the usual term
    term: str


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def latency(workspace: Workspace, report: Report, translator: Translator, split: str) -> None:
    pairs = list(zip(*workspace.pairs(split, 301), strict=True))
    (store,) = translator.stores
    adding, visible = [], []
    for pair in pairs:  # enough to overflow the tail, so some run beside re-indexing
        start = time.perf_counter()
        store.add([pair])
        adding.append(1000 * (time.perf_counter() - start))
        store.memory()
        visible.append(1000 * (time.perf_counter() - start))
    store.remove(pairs)
    store.maintain()
    report.check("ms to add one pair, median", median(adding), "at most", 50)
    report.check("ms to add one pair, 99th percentile", quantiles(adding, n=100)[-1])
    report.check("ms until it is also loaded for searching, median", median(visible))


def term_cases(workspace: Workspace, translator: Translator, split: str) -> Iterator[TermCase]:
    """For each held-out line with a glossary term, the most similar stored pair with that term."""
    stored = [(words(pair[0]), pair) for pair in zip(*workspace.pairs("train"), strict=True)]
    for source in workspace.pairs(split)[0]:
        own = words(source)
        for english, usual, house in (entry for entry in GLOSSARY if entry[0] in own):
            pattern = re.compile(rf"\b{usual}\b")
            overlap, (near, target) = max(
                (
                    (len(own & other) / len(own | other), pair)
                    for other, pair in stored
                    if english in other and pattern.search(pair[1])
                ),
                default=(0, ("", "")),
            )
            if overlap >= SIMILAR:
                (before,) = translator.translate([source])
                if pattern.search(before) and house not in before:
                    yield TermCase((near, pattern.sub(house, target)), source, before, house)
                    break


def terms(workspace: Workspace, report: Report, translator: Translator, split: str) -> None:
    (store,) = translator.stores
    spread = restored = 0
    cases = list(islice(term_cases(workspace, translator, split), 100))
    for case in cases:
        store.add([case.corrected])
        spread += case.term in translator.translate([case.similar])[0]
        store.remove([case.corrected])
        restored += translator.translate([case.similar]) == [case.before]
    name = f"% of {len(cases)} similar sentences"
    report.check(f"{name} that take the corrected term", 100 * spread / len(cases), "at least", 70)
    report.check(
        f"{name} that are as before after remove", 100 * restored / len(cases), "at least", 100
    )


def kills(report: Report, count: int = 200) -> None:
    script = ROOT / "python_tests" / "store_kills.py"
    run = subprocess.run([sys.executable, script, str(count)], stdout=sys.stderr)
    report.check(f"{count} kills: exit status of {script.name}", abs(run.returncode), "at most", 0)


def grown(workspace: Workspace, report: Report, scratch: Path, split: str) -> None:
    pairs = list(zip(*workspace.pairs("train"), strict=True))
    settings: dict[str, Any] = {
        "model": workspace.model,
        "source": "en",
        "target": workspace.target,
    }
    with Datastore.build(scratch / "grown", pairs[:10], **settings) as store:
        done = 10
        while done < len(pairs):  # each addition is a fiftieth of the store
            step = 1 + done // 50
            store.add(pairs[done : done + step])
            done += step
    sources, references = workspace.pairs(split)
    rows: list[dict[str, Any]] = []
    for name, path in [("built at once", workspace.our_store), ("grown", store.path)]:
        log(f"{name}: {Datastore(path).info()['index']}")
        translator = Translator(store=path, device="cpu")
        translator.translate(sources[:100])
        start = time.perf_counter()
        outputs = translator.translate(sources)
        speed = workspace.count_tokens(outputs) / (time.perf_counter() - start)
        row = {"system": name, "split": split, "lines": len(sources), "tokens_per_second": speed}
        rows.append(row | score(outputs, references))
    report.rows += rows
    once, added = rows
    report.check("BLEU, grown minus built at once", added["bleu"] - once["bleu"], "at least", -0.5)
    ratio = added["tokens_per_second"] / once["tokens_per_second"]
    report.check("tokens/s, grown over built at once", ratio, "at least", 0.9)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.live_edits", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)} (default: all)")
    parser.add_argument("--split", default="test", help="for tuning: dev")
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    parser.set_defaults(corpus="debian-de")
    args = parser.parse_args(argv)
    cases = set(args.cases or CASES)
    if unknown := cases - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    workspace = Workspace.from_arguments(args)
    if "terms" in cases and workspace.target != "de":
        parser.error("the glossary of the case `terms` is German")
    report = Report(workspace)
    if cases - {"kills"} and not workspace.our_store.exists():
        ours.build(workspace, workspace.our_store)
    # In the cache, because the system's temporary folder may not be on a disk.
    with tempfile.TemporaryDirectory(dir=workspace.path("")) as scratch:
        if cases & {"terms", "latency"}:
            Datastore(workspace.our_store).backup(Path(scratch, "copy"))
            translator = Translator(store=Path(scratch, "copy"), device="cpu")
            if "terms" in cases:
                terms(workspace, report, translator, args.split)
            if "latency" in cases:
                latency(workspace, report, translator, args.split)
        if "grown" in cases:
            grown(workspace, report, Path(scratch), args.split)
    if "kills" in cases:
        kills(report)
    report.finish(args.json)


if __name__ == "__main__":
    main()
