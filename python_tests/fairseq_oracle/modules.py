"""Gives loaded fairseq modules to both generators. Run with a Python that has fairseq."""

import sys
from argparse import Namespace
from pathlib import Path

import torch
from fairseq import checkpoint_utils, sequence_generator, tasks
from fairseq.tasks.translation import TranslationConfig

from knnmt import Datastore
from knnmt.fairseq import SequenceGenerator

from .cases import plain
from .checkpoints import VARIANTS, make_folder
from .compare import assert_same_values

SOURCES = torch.tensor([[1, 1, 7, 9, 2], [5, 12, 6, 20, 2]])
SAMPLE = {"net_input": {"src_tokens": SOURCES, "src_lengths": torch.tensor([3, 5])}}
SETTINGS = {"beam_size": 3, "max_len_b": 8}


def check(folder):
    config = TranslationConfig(data=str(folder), source_lang="de", target_lang="en")
    task = tasks.get_task("translation").setup_task(config)
    models, _ = checkpoint_utils.load_model_ensemble([str(folder / "model.pt")], task=task)
    arguments = models, task.target_dictionary
    theirs = sequence_generator.SequenceGenerator(*arguments, **SETTINGS).generate(models, SAMPLE)
    # A store built from the file must know the module. At weight 0 it changes nothing.
    store = Datastore.build(folder / "store", [("hat an", "an hat")], model=str(folder), threads=1)
    retrieval = {"store": store, "knn_weight": 0.0, "threads": 1}
    flags = Namespace(beam=3, max_len_b=8)
    generator = task.build_generator(models, flags, SequenceGenerator, retrieval)
    ours = task.inference_step(generator, models, SAMPLE)
    assert_same_values(plain(ours, attention=True), plain(theirs, attention=True))


if __name__ == "__main__":
    for name, settings in VARIANTS.items():
        if "task" not in settings:
            print(name)
            check(make_folder(Path(sys.argv[1], name), name))
