"""Checkpoint files, and the `Model` that they make with a task."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knnmt.errors import ModelError
from knnmt.models.fairseq.settings import Settings, complete, saved_settings
from knnmt.models.fairseq.task import Task
from knnmt.models.fairseq.text import FairseqTokenizer
from knnmt.models.fairseq.weights import read_spec
from knnmt.models.fingerprint import fingerprint
from knnmt.models.model import Model
from knnmt.models.pickled import read_checkpoint
from knnmt.models.spec import Stack, TransformerSpec


@contextmanager
def loading(name: object) -> Iterator[None]:
    """Puts the checkpoint's name before the cause of a failure."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f'Cannot load "{name}": {error}') from None
    except (ValueError, TypeError) as error:
        raise ModelError(f'Cannot load "{name}": a setting has a bad value ({error}).') from error


@dataclass(frozen=True)
class Checkpoint:
    name: str
    state: Mapping[str, Any]
    settings: Settings
    saved_names: frozenset[str] = frozenset()  # the settings that the file itself holds
    has_args: bool = False  # rather than cfg

    @classmethod
    def read(cls, path: Path, overrides: Mapping[str, Any]) -> Checkpoint:
        saved = read_checkpoint(path, keys=("model", "args", "cfg"))
        with loading(path):
            if not isinstance(saved.get("model"), dict):
                raise ModelError("it holds no model, so fairseq did not save it.")
            own = saved_settings(saved)
            has_args = isinstance(saved.get("args"), dict)
            return cls(
                str(path), saved["model"], complete(own, overrides), frozenset(own), has_args
            )

    def member(self, task: Task) -> Member:
        with loading(self.name):
            spec = read_spec(self._state_of(f"{task.source}-{task.target}"), self.settings)
            for side, stack, dictionary in [
                ("source", spec.encoder, task.source_dictionary),
                ("target", spec.decoder, task.target_dictionary),
            ]:
                if len(stack.embeddings) != len(dictionary):
                    raise ModelError(
                        f"it knows {len(stack.embeddings)} {side} tokens, but the dictionary has "
                        f"{len(dictionary)}. Use the dictionaries and languages of its training."
                    )
        return Member(
            spec, self._longest(spec.encoder, "source"), self._longest(spec.decoder, "target")
        )

    def _state_of(self, pair: str) -> Mapping[str, Any]:
        pairs = sorted({name.split(".")[1] for name in self.state if name.startswith("models.")})
        if not pairs:
            return self.state
        if pair not in pairs:
            raise ModelError(f"it does not translate {pair}, only {', '.join(pairs)}.")
        prefix = f"models.{pair}."
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self.state.items()
            if name.startswith(prefix)
        }

    def _longest(self, stack: Stack, side: str) -> int:
        limit = int(self.settings[f"max_{side}_positions"])
        return limit if stack.positions is None else min(limit, len(stack.positions))


@dataclass(frozen=True, eq=False)
class Member:
    """One network of an ensemble."""

    spec: TransformerSpec
    max_source_length: int
    max_target_length: int


def assemble(name: str, members: Sequence[Member], tokenizer: FairseqTokenizer) -> Model:
    """Text handling stays out of the fingerprint: one store serves raw and binarised input."""
    task = tokenizer.task
    specs = [member.spec for member in members]
    frames = [(frame.before, frame.after) for frame in (task.source_frame, task.target_frame)]
    return Model(
        name=name,
        revision=None,
        source=task.source,
        target=task.target,
        members=specs,
        tokenizer=tokenizer,
        tokens=task.tokens,
        fingerprint=fingerprint(
            specs,
            "\n".join(task.source_dictionary.symbols),
            "\n".join(task.target_dictionary.symbols),
            str([frames, task.tokens.start]),
        ),
        max_source_length=min(member.max_source_length for member in members),
        max_target_length=min(member.max_target_length for member in members),
    )
