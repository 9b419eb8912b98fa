"""Reads a source that may block, such as a pipe, without blocking its reader."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from queue import Empty, Full, Queue

_READ_AHEAD = 512  # lines


class _End:
    def __init__(self, error: BaseException | None = None) -> None:
        self.error = error


class Arrivals:
    """The lines that have arrived so far. The thread stops when this is dropped."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._queue: Queue[str | _End] = Queue(_READ_AHEAD)
        self._end: _End | None = None
        dropped = threading.Event()
        weakref.finalize(self, dropped.set)
        threading.Thread(target=_read, args=(lines, self._queue, dropped), daemon=True).start()

    def take(self, most: int, *, wait: bool) -> list[str] | None:
        """None at the end. The source's error is raised only to a reader that would wait."""
        lines: list[str] = []
        while self._end is None and len(lines) < most:
            try:
                item = self._queue.get(block=wait and not lines)
            except Empty:
                break
            if isinstance(item, _End):
                self._end = item
            else:
                lines.append(item)
        if lines or self._end is None or not wait:
            return lines
        if self._end.error:
            raise self._end.error
        return None

    def __iter__(self) -> Iterator[str]:
        while (lines := self.take(1, wait=True)) is not None:
            yield from lines


def _read(lines: Iterable[str], queue: Queue[str | _End], dropped: threading.Event) -> None:
    def put(item: str | _End) -> bool:
        while not dropped.is_set():
            try:
                queue.put(item, timeout=1)
            except Full:
                continue
            return True
        return False

    try:
        if all(map(put, lines)):
            put(_End())
    except BaseException as error:  # the reader raises it
        put(_End(error))
