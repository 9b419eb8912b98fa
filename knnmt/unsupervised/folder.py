"""A trained model's folder. Each file is replaced in one step; docs/unsupervised.md lists them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from knnmt.corpus.files import writing
from knnmt.errors import ModelError
from knnmt.models import UNSUPERVISED
from knnmt.models.repository import Repository, damaged
from knnmt.unsupervised.lexicon import Lexicon
from knnmt.unsupervised.network import Network
from knnmt.unsupervised.settings import Shape
from knnmt.unsupervised.vocabulary import Vocabulary

FORMAT = 1
CONFIG, VOCABULARIES, REPORT = "config.json", "vocabularies.json", "report.json"
LEXICON, WEIGHTS, CHECKPOINT = (
    f"{name}.safetensors" for name in ("lexicon", "model", "checkpoint")
)


def write_json(path: Path, value: object) -> None:
    with writing(path) as file:
        file.write(json.dumps(value, ensure_ascii=False, indent=1).encode())


def write_tensors(path: Path, tensors: Mapping[str, Tensor], notes: object = None) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with writing(path) as file:
        file.write(safetensors.torch.save(plain, {"notes": json.dumps(notes)}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(file.metadata()["notes"])
    except SafetensorError as error:
        raise damaged(path, error) from error


def write_words(
    folder: Path, vocabularies: Sequence[Vocabulary], lexicons: Sequence[Lexicon], notes: object
) -> None:
    write_json(folder / VOCABULARIES, [asdict(each) for each in vocabularies])
    tensors = {
        f"{side}.{field.name}": getattr(lexicon, field.name)
        for side, lexicon in enumerate(lexicons)
        for field in fields(Lexicon)
    }
    write_tensors(folder / LEXICON, tensors, notes)


def read_vocabularies(repository: Repository) -> list[Vocabulary]:
    if repository.config.get("model_type") != UNSUPERVISED:
        raise ModelError(f'"{repository.name}" was not made by `knnmt unsupervised train`.')
    if (found := repository.config["format"]) > FORMAT:
        raise ModelError(f'"{repository.name}" has format {found}. Upgrade knnmt to read it.')
    _require_written(repository, VOCABULARIES)
    return [
        Vocabulary(**each) for each in json.loads(repository.require(VOCABULARIES).read_bytes())
    ]


def read_lexicons(repository: Repository) -> tuple[list[Lexicon], Any]:
    tensors, notes = read_tensors(_require_written(repository, LEXICON))
    names = [field.name for field in fields(Lexicon)]
    return [Lexicon(*(tensors[f"{side}.{name}"] for name in names)) for side in (0, 1)], notes


def read_network(repository: Repository, vocabularies: Sequence[Vocabulary]) -> Network:
    path = _require_written(repository, WEIGHTS)
    network = Network(Shape(**repository.config["shape"]), [len(each) for each in vocabularies])
    try:
        network.load_state_dict(read_tensors(path)[0])
    except RuntimeError as error:
        raise damaged(path, "its tensors do not fit config.json and the vocabularies") from error
    return network


def _require_written(repository: Repository, name: str) -> Path:
    if path := repository.find(name):
        return path
    raise ModelError(
        f'"{repository.name}" has no {name} yet. Run its `knnmt unsupervised train` command again '
        "to finish it."
    )
