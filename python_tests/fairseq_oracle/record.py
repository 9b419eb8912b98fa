"""Records what real fairseq does in each case.

Run from python_tests, with a Python that has fairseq (see docs/fairseq.md):

    python -m fairseq_oracle.record fairseq_oracle/recorded.json
"""

import contextlib
import io
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

from .cases import CASES, argv_of, call_api, kept_lines, make_folders, name_of

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # only for checkpoints that we wrote
logging.disable(logging.WARNING)


def run_fairseq(command, argv):
    from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask
    from fairseq_cli import generate, interactive

    # This task still reads an attribute that its base class has renamed.
    TranslationFromPretrainedBARTTask.args = property(lambda task: task.cfg)
    sys.argv = [command, *argv]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        {"generate": generate, "interactive": interactive}[command].cli_main()
    return output.getvalue()


def record(root):
    from fairseq import search
    from fairseq.models.transformer import TransformerModel
    from fairseq.sequence_generator import SequenceGenerator

    results = {
        name_of(case): kept_lines(run_fairseq(case.command, argv_of(case, root)), case.kept)
        for case in CASES
    }
    calls = call_api(root, TransformerModel.from_pretrained, SequenceGenerator, search)
    return results | {f"python {name}": result for name, result in calls.items()}


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        recorded = record(make_folders(Path(folder)))
    entries = (f"{json.dumps(name)}: {json.dumps(result)}" for name, result in recorded.items())
    destination.write_text("{\n" + ",\n".join(entries) + "\n}\n")
