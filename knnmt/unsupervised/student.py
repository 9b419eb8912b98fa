"""Teacher and student (Chen et al., 2017): bridges a pair of languages through a third."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from knnmt.corpus.files import FilePath
from knnmt.errors import InputError
from knnmt.translator import Translator
from knnmt.unsupervised.training import require_free, train


def distill(
    output: FilePath,
    pairs: Iterable[Sequence[Any]],
    teacher: Translator,
    *,
    source: str,
    **settings: Any,
) -> dict[str, Any]:
    """Trains a student on each source of `pairs`, with the teacher's translation of its pivot.

    `settings` are those of `train`. Its minutes start once the teacher has finished.
    """
    require_free(Path(output))
    if not (given := [(pair[0], pair[1]) for pair in pairs]):
        raise InputError("There are no pairs to learn from.")
    sources, pivots = zip(*given, strict=True)
    targets = teacher.translate(pivots)
    return train(
        output,
        sources,
        targets,
        source=source,
        target=teacher.model.target,
        parallel=zip(sources, targets, strict=True),
        **{"method": "supervised", **settings, "started": time.monotonic()},
    )
