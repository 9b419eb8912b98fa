"""The slow systems' translations, kept in the cache: BLEU needs no clock, so once is enough."""

import json
import re

from bench.systems import Setting, System, measure, prepare
from bench.workspace import Workspace, cores, log, publishing

LINES_A_SAVE = 128


def cached_outputs(workspace: Workspace, system: System, lines: list[str]) -> list[str]:
    path = workspace.path(re.sub(r"\W+", "-", f"outputs {system}") + ".json")
    known = json.loads(path.read_text()) if path.exists() else {}
    missing = workspace.by_length([line for line in dict.fromkeys(lines) if line not in known])
    if missing:
        prepare(workspace, system)
    while missing:
        log(f"{system}: {len(missing)} lines to translate")
        part, missing = missing[:LINES_A_SAVE], missing[LINES_A_SAVE:]
        timing = measure(workspace, system, Setting(cores(), batch=16), part)
        known.update(zip(part, timing.outputs, strict=True))
        with publishing(path) as draft:
            draft.write_text(json.dumps(known, indent=1))
    return [known[line] for line in lines]
