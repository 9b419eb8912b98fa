"""`knnmt generate` with retrieval against fairseq-generate without, at Transformer-base size.

    python -m bench.fairseq_speed --fairseq-python PATH

The weights and the text are random and every output has the same forced length, so both do the
same search: fairseq's exact one. The figures say nothing of quality.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.report import table
from bench.settings import cpu
from bench.workspace import ROOT, cores, log

VOCABULARY = 32_000
LINES, PAIRS = 128, 6000
LENGTH = 24  # of each output, before eos
SEARCH = f"--beam 5 --min-len {LENGTH} --max-len-b {LENGTH} --cpu --required-batch-size-multiple 1"
# A fixed weight, so that every token is retrieved for.
RETRIEVAL = "--store store --k 16 --knn-temperature 10 --knn-weight 0.5"
FAIRSEQ_BATCHES = ("--max-tokens 12000", "--batch-size 32")  # its default, and one that fits caches
TARGETS = {"int8": 3.0, "float32": 1.0}


def run(python: str, arguments: str, folder: Path) -> str:
    threads = os.environ.get("OMP_NUM_THREADS", str(cores()))
    trusted = {"OMP_NUM_THREADS": threads, "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    done = subprocess.run(
        [python, "-m", *arguments.split()],
        cwd=folder,
        env=os.environ | trusted,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stdout[-2000:]}")
    return done.stdout


def prepare(cache: Path, fairseq: str, lines: int = LINES, pairs: int = PAIRS) -> Path:
    """fairseq itself writes the data and the checkpoint, with its own initial weights."""
    folder = cache / f"fairseq-{lines}-{pairs}"
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "model/checkpoint_last.pt").exists():
        log("Making the data and the checkpoint")
        rng = np.random.default_rng(0)
        words = [f"w{number}" for number in range(VOCABULARY - 4)]
        (folder / "words").write_text("".join(f"{word} 1\n" for word in words))
        for split, count in [("train", pairs), ("test", lines)]:
            for side in ("de", "en"):
                # Zipf's law: a word's log-rank is uniform.
                rows = (len(words) ** rng.random(n) - 1 for n in rng.integers(12, 37, count))
                text = "".join(" ".join(words[int(rank)] for rank in row) + "\n" for row in rows)
                (folder / f"{split}.{side}").write_text(text)
        for stale in folder.glob("data/dict.*"):
            stale.unlink()
        for command in [
            "preprocess -s de -t en --trainpref train --testpref test --destdir data"
            " --srcdict words --tgtdict words",
            "train data --arch transformer --optimizer sgd --lr 0 --max-update 1 --batch-size 8"
            " --cpu --disable-validation --no-epoch-checkpoints --save-dir model",
        ]:
            run(fairseq, f"fairseq_cli.{command}", folder)
    if not (folder / "store.done").exists():
        log("Building the store")
        run(sys.executable, "knnmt build --model model?data=data --store store data", folder)
        (folder / "store.done").touch()
    return folder


def translate(python: str, command: str, data: Path | str, flags: str, folder: Path) -> str:
    return run(python, f"{command} {data} --path model/checkpoint_last.pt {SEARCH} {flags}", folder)


def measure(python: str, command: str, flags: str, folder: Path, lines: int) -> dict[str, Any]:
    """Each command's own figure, which leaves out start-up, and the time from start to exit."""
    started = time.perf_counter()
    output = translate(python, command, "data", flags, folder)
    seconds = time.perf_counter() - started
    found = re.search(r"Translated .*\(([\d,]+) tokens\).* ([\d.]+) tokens/s", output)
    if not found or int(found[1].replace(",", "")) != lines * (LENGTH + 1):
        sys.exit(f"{command} did not write {LENGTH + 1} tokens a line:\n{output[-2000:]}")
    log(f"{command} {flags}: {found[2]} tokens/s")
    return {"tokens_per_second": float(found[2]), "wall_seconds": seconds, "setting": flags}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--fairseq-python", required=True, help="a Python that has fairseq; see docs/fairseq.md")
    add("--cache", type=Path, default=ROOT / "build/bench", help="keeps the model and the store")
    add("--lines", type=int, default=LINES, help="sentences to translate")
    add("--pairs", type=int, default=PAIRS, help="pairs in the store, of about 25 entries each")
    add("--prepare-only", action="store_true", help="fill the cache and stop")
    args = parser.parse_args()
    fairseq = str(Path(args.fairseq_python).absolute())
    folder = prepare(args.cache.resolve(), fairseq, args.lines, args.pairs)
    if args.prepare_only:
        return

    os.environ["OMP_NUM_THREADS"] = str(cores())
    rows = [
        {"system": "fairseq-generate, no retrieval"}
        | measure(fairseq, "fairseq_cli.generate", flags, folder, args.lines)
        for flags in FAIRSEQ_BATCHES
    ]
    baseline = max(row["tokens_per_second"] for row in rows)
    checks = []
    for precision, target in TARGETS.items():
        flags = f"--precision {precision} {RETRIEVAL}"
        row = measure(sys.executable, "knnmt generate", flags, folder, args.lines)
        rows.append({"system": "knnmt generate, with retrieval"} | row)
        ratio = row["tokens_per_second"] / baseline
        checks.append(
            {
                "check": f"{precision}: tokens/s over fairseq's best",
                "value": ratio,
                "target": f"at least {target:g}",
                "met": "yes" if ratio >= target else "NO",
            }
        )
    signature = (
        f"model:Transformer-base, random weights|vocabulary:{VOCABULARY}|beam:5"
        f"|forced length:{LENGTH}|lines:{args.lines}|store pairs:{args.pairs}"
        f"|cpu:{cpu().get('model name')}|cores:{cores()}"
    )
    print(table(rows), table(checks), signature, sep="\n\n")


if __name__ == "__main__":
    main()
