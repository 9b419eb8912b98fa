"""Markdown tables, the signature of a run, and the JSON that holds both."""

import argparse
import json
import operator
import platform
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from bench.settings import cpu
from bench.workspace import Workspace, cores

PACKAGES = {"knnmt", "ctranslate2", "transformers", "torch", "faiss-cpu", "faiss-gpu", "sacrebleu"}
COLUMNS = {  # field: heading and format
    "system": ("System", ""),
    "split": ("Text", ""),
    "lines": ("Lines", ","),
    "tokens_per_second": ("Tokens/s", ",.0f"),
    "sentences_per_second": ("Sentences/s", ".1f"),
    "median_ms": ("Median ms", ".0f"),
    "wall_seconds": ("Seconds", ".2f"),
    "calls": ("Calls", ".1f"),
    "microseconds": ("µs", ",.1f"),
    "bleu": ("BLEU", ".1f"),
    "length_ratio": ("Length ratio", ".3f"),
    "peak_mb": ("Peak MB", ",.0f"),
    "private_mb": ("Private MB", ",.0f"),
    "setting": ("Setting", ""),
    "check": ("Check", ""),
    "value": ("Measured", ",.2f"),
    "target": ("Target", ""),
    "met": ("Met", ""),
}


class Report:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.rows: list[dict[str, Any]] = []
        self.checks: list[dict[str, Any]] = []

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--json", type=Path, help="also write the results to this file")

    def check(self, name: str, value: float, relation: str = "", bound: float = 0) -> None:
        """Records a figure, and whether it is "at least" or "at most" the bound."""
        row = {"check": name, "value": value}
        if relation:
            met = {"at least": operator.ge, "at most": operator.le}[relation](value, bound)
            row |= {"target": f"{relation} {bound:g}", "met": "yes" if met else "NO"}
        self.checks.append(row)

    def signature(self) -> str:
        workspace = self.workspace
        versions = {d.name: d.version for d in distributions() if d.name in PACKAGES}
        fields = {
            "model": workspace.model,
            "corpus": workspace.corpus,
            "store": workspace.store.name if workspace.store else "train",
            "cpu": cpu().get("model name", platform.machine()),
            "isa": next(
                (f for f in ("avx512_vnni", "avx2") if f in cpu().get("flags", "")), "other"
            ),
            "cores": cores(),
            **dict(sorted(versions.items())),
        }
        return "|".join(f"{name}:{value}" for name, value in fields.items())

    def finish(self, json_path: Path | None) -> None:
        signature = self.signature()
        print(*(table(rows) for rows in (self.rows, self.checks) if rows), signature, sep="\n\n")
        if json_path:
            results = {"signature": signature, "rows": self.rows, "checks": self.checks}
            json_path.write_text(json.dumps(results, indent=1) + "\n")


def table(rows: list[dict[str, Any]]) -> str:
    columns = []
    for name, (heading, spec) in COLUMNS.items():
        cells = ["" if row.get(name) is None else format(row[name], spec) for row in rows]
        if any(cells):
            width = max(map(len, [heading, *cells]))
            align = str.rjust if spec else str.ljust
            columns.append([align(cell, width) for cell in [heading, "-" * width, *cells]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))
