"""A progress bar for long work on a store."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from knnmt.store.build import Progress


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """None unless stderr is a terminal. Nothing is imported or drawn before the first report."""
    if not sys.stderr.isatty():
        yield None
        return
    bar: Any = None
    tasks: dict[str, int] = {}

    def show(stage: str, done: int, total: int | None) -> None:
        nonlocal bar
        bar = bar or drawn.enter_context(_new_bar())
        if stage not in tasks:
            for task in bar.task_ids:
                bar.remove_task(task)
            tasks.clear()  # a stage may come round again
            tasks[stage] = bar.add_task(stage, total=total, completed=done, count="")
        count = f"{done:,} of {total:,} pairs" if total else f"{done:,} pairs" if done else ""
        bar.update(tasks[stage], completed=done, count=count)

    with ExitStack() as drawn:
        yield show


def _new_bar() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeRemainingColumn

    columns = "{task.description}", BarColumn(), "{task.fields[count]}", TimeRemainingColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
