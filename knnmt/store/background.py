"""Upkeep on a thread of its own, so that the edit that makes it due does not wait for it."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from knnmt.errors import KnnmtError
from knnmt.store.database import reporting
from knnmt.store.upkeep import Upkeep


class Background:
    def __init__(self, upkeep: Upkeep) -> None:
        self._upkeep = upkeep
        self._workers: list[threading.Thread] = []
        self._lock = threading.Lock()

    def request(self, *, at_once: bool = False) -> None:
        """Starts what is due, unless some thread or process is already at it."""
        if at_once:
            self._work()
            return
        with self._put_off_on_error():
            if self._upkeep.next_step():
                # Not a daemon: Python must not exit under a thread that is inside Faiss.
                worker = threading.Thread(target=self._work, name="knnmt-upkeep", daemon=False)
                with self._lock:
                    worker.start()
                    self._workers = [*filter(threading.Thread.is_alive, self._workers), worker]

    def wait(self) -> None:
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        with self._put_off_on_error():
            self._upkeep.run(wait=False)

    @contextmanager
    def _put_off_on_error(self) -> Iterator[None]:
        """The edit itself is done, and the next one tries again."""
        try:
            with reporting(self._upkeep.folder):
                yield
        except KnnmtError as error:
            logging.getLogger("knnmt").warning("Re-indexing is put off: %s", error)
