"""The queue. Each accepted request gets a thread, which mostly waits for the engine's batch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from knnmt.pending import Pending


class Ticket:
    """Lets the event loop stop the searches that a request's thread has started."""

    def __init__(self) -> None:
        self._pending: list[Pending] = []
        self._cancelled = False

    def watch(self, pending: list[Pending]) -> None:
        """These are now the lines under way."""
        self._pending = pending
        if self._cancelled:  # read second, as `cancel` sets it first: one of the two acts
            self.cancel()
            raise CancelledError

    def cancel(self) -> None:
        self._cancelled = True
        for each in self._pending:
            each.cancel()


class Queue:
    """Only the event loop's thread may use it."""

    def __init__(self, limit: int) -> None:
        self.length = 0
        self._limit = limit
        self._threads = ThreadPoolExecutor(limit, "knnmt-request")

    async def run[Result](self, request: Request, work: Callable[[Ticket], Result]) -> Result:
        """`request`'s body must have been read, so that all it can still say is goodbye."""
        if self.length >= self._limit:
            message = f"The queue is full ({self._limit:,} requests). Try again shortly."
            raise HTTPException(429, message, {"Retry-After": "1"})
        ticket = Ticket()

        def attempt() -> Result:
            try:
                return work(ticket)
            except CancelledError:
                raise ClientDisconnect from None
            finally:
                ticket.cancel()

        async def cancel_when_dropped() -> None:
            await request.receive()
            ticket.cancel()

        self.length += 1
        watcher = asyncio.create_task(cancel_when_dropped())
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, attempt)
        finally:
            watcher.cancel()
            self.length -= 1

    def close(self) -> None:
        self._threads.shutdown()
