"""The training loop: its clock, checkpoints, and the choice of the best model."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from knnmt.errors import ModelError
from knnmt.unsupervised import folder
from knnmt.unsupervised.judging import Judgement
from knnmt.unsupervised.settings import Settings
from knnmt.unsupervised.trainer import Trainer

_JUDGEMENTS = 20  # in a run
_CHECKPOINT_SECONDS = 60
_LAST_SECONDS = 3  # kept for the last judgement and for saving


@dataclass(frozen=True)
class Status:
    iteration: int
    progress: float  # from 0 to 1
    seconds: float  # spent on this model, in this process and earlier ones
    seconds_left: float
    loss: float  # of a token, in the last iteration
    judgement: Judgement | None = None  # if one was just made


@dataclass
class Record:
    """What a checkpoint holds besides tensors."""

    started_at: float  # the seconds that preparing took
    seconds: float
    iteration: int = 0
    judged: int = 0  # how many twentieths of the run have been judged
    history: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] | None = None


class Run:
    def __init__(
        self,
        path: Path,
        trainer: Trainer,
        settings: Settings,
        judge: Callable[[], Judgement],
        seconds: float,
    ) -> None:
        """Goes on from the folder's checkpoint, if it has one. `seconds` are spent already."""
        self._path, self._trainer, self._settings, self._judge = path, trainer, settings, judge
        self.record = Record(seconds, seconds)
        if (path / folder.CHECKPOINT).exists():
            self._restore()

    def finish(self, show: Callable[[Status], None]) -> None:
        record, loss = self.record, math.nan
        origin = time.monotonic() - record.seconds
        saved_at = record.seconds
        while record.judged < _JUDGEMENTS:
            if (progress := self._progress()) < 1:
                numbers = range(record.iteration, self._settings.iterations or 2**62)
                numbers = numbers[: self._settings.stride]
                loss, record.iteration = self._trainer.iterate(numbers, progress), numbers.stop
                if not math.isfinite(loss):
                    raise ModelError(
                        f"Training diverged in iteration {record.iteration:,}. Start again in "
                        "another folder, with another seed or a lower learning rate."
                    )
            record.seconds = time.monotonic() - origin
            progress, judgement = self._progress(), None
            if int(progress * _JUDGEMENTS) > record.judged:
                record.judged, judgement = int(progress * _JUDGEMENTS), self._keep_if_best()
            if judgement or record.seconds - saved_at > _CHECKPOINT_SECONDS:
                self._save()
                saved_at = record.seconds
            left = (record.seconds - record.started_at) * (1 / max(progress, 1e-9) - 1)
            show(Status(record.iteration, progress, record.seconds, left, loss, judgement))

    def _progress(self) -> float:
        record, minutes, iterations = self.record, self._settings.minutes, self._settings.iterations
        shares = []
        if iterations is not None:
            shares.append(record.iteration / iterations if iterations else 1)
        if minutes is not None:
            # However long preparing took, a tenth of the time goes to training.
            allowed = max(60 * minutes - _LAST_SECONDS - record.started_at, 6 * minutes)
            shares.append((record.seconds - record.started_at) / allowed)
        return min(max(shares), 1)

    def _keep_if_best(self) -> Judgement:
        record, judgement = self.record, self._judge()
        entry = {
            "iteration": record.iteration,
            "progress": record.judged / _JUDGEMENTS,
            "seconds": round(record.seconds),
            **asdict(judgement),
        }
        record.history.append(entry)
        # Word by word comes back well whether or not it is right, so it sets no mark.
        if (
            record.best is None
            or record.best["progress"] <= self._settings.warm_start + 0.05
            or judgement.merit > Judgement.of(record.best).merit
        ):
            record.best = entry
            folder.write_tensors(self._path / folder.WEIGHTS, self._trainer.network.state_dict())
        return judgement

    def _save(self) -> None:
        tensors = {f"network.{k}": v for k, v in self._trainer.network.state_dict().items()}
        for place, state in self._trainer.optimizer.state_dict()["state"].items():
            tensors |= {f"{place}.{name}": tensor for name, tensor in state.items()}
        folder.write_tensors(self._path / folder.CHECKPOINT, tensors, asdict(self.record))

    def _restore(self) -> None:
        tensors, notes = folder.read_tensors(self._path / folder.CHECKPOINT)
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, _, name = key.partition(".")
            parts.setdefault(part, {})[name] = tensor
        self._trainer.network.load_state_dict(parts.pop("network"))
        optimizer, state = (
            self._trainer.optimizer,
            {int(place): each for place, each in parts.items()},
        )
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        self.record = Record(**notes)
