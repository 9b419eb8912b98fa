"""`knnmt serve` on loopback: many clients, one client, a soak with edits, and overload."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, cycle
from pathlib import Path
from statistics import median
from typing import Any

from bench import ours
from bench.report import Report
from bench.systems import resident_mb
from bench.workspace import Workspace, log, spread
from knnmt import Datastore, Translator

CASES = ["clients", "latency", "overload", "soak"]
CLIENTS = 32
OVERLOAD_SECONDS = 5
MOST_OFFERED = 20_000  # requests in the overload
MOST_OPEN = 900  # connections, below the usual limit on open files
PATIENCE = 300  # seconds for any one answer


class Server:
    """A bare HTTP client, because it shares the cores with the server that it measures."""

    def __init__(self, pid: int, port: int) -> None:
        self._pid, self._port = pid, port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, **body: Any) -> tuple[int, Any]:
        content = json.dumps(body).encode()
        request = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        async with asyncio.timeout(PATIENCE):
            reader, writer = await self._connection()
            writer.write(f"{request}Content-Length: {len(content)}\r\n\r\n".encode() + content)
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        self._idle.append((reader, writer))
        return int(head.split()[1]), json.loads(answer)

    async def ask(self, path: str, **body: Any) -> Any:
        status, answer = await self.post(path, **body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {answer}")
        return answer

    async def translate(self, line: str) -> str:
        return (await self.ask("/translate", q=line, source="auto"))["translatedText"]

    async def translate_all(self, lines: list[str]) -> tuple[list[str], float]:
        """Each client sends a line when it has the answer to its last. Also gives the seconds."""
        outputs, places = [""] * len(lines), iter(range(len(lines)))

        async def client() -> None:
            for place in places:
                outputs[place] = await self.translate(lines[place])

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return outputs, time.perf_counter() - start

    def private_mb(self) -> float:
        return resident_mb(self._pid)[0]

    def hang_up(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._idle:
            return self._idle.pop()
        return await asyncio.open_connection("127.0.0.1", self._port)


@contextmanager
def serving(store: Path) -> Iterator[Server]:
    command = [
        sys.executable,
        "-m",
        "knnmt",
        "serve",
        f"--store={store}",
        "--port=0",
        "--device=cpu",
    ]
    environment = os.environ | {"KNNMT_API_KEY": "", "KNNMT_ADMIN_KEY": ""}
    output = store.with_name("server.log")
    with (
        output.open("w") as stream,
        subprocess.Popen(command, stderr=stream, env=environment) as process,
    ):
        try:
            while "http://" not in (said := output.read_text()):
                if process.poll() is not None:
                    sys.exit(said)
                time.sleep(0.05)
            yield Server(process.pid, int(said.rpartition(":")[2]))
        finally:
            process.terminate()


async def clients(report: Report, server: Server, translator: Translator, lines: list[str]) -> None:
    turns = []
    for _ in range(3):
        start = time.perf_counter()
        expected = translator.translate(lines)
        bulk = time.perf_counter() - start
        outputs, served = await server.translate_all(lines)
        turns.append((bulk, served))
    speeds = []
    for name, texts, seconds in [
        ("Translator.translate, in bulk", expected, median(bulk for bulk, _ in turns)),
        (f"{CLIENTS} clients, a sentence a request", outputs, median(each for _, each in turns)),
    ]:
        speeds.append(report.workspace.count_tokens(texts) / seconds)
        rates = {"tokens_per_second": speeds[-1], "sentences_per_second": len(lines) / seconds}
        report.rows.append({"system": name, "lines": len(lines), **rates})
    report.check(f"{CLIENTS} clients: tokens/s over bulk", speeds[1] / speeds[0], "at least", 0.8)
    differing = sum(one != other for one, other in zip(outputs, expected, strict=True))
    report.check(f"{CLIENTS} clients: lines that differ from bulk", differing, "at most", 0)


async def latency(report: Report, server: Server, translator: Translator, lines: list[str]) -> None:
    """The two take turns at going first, as the second may find the store in the CPU's cache."""
    times: dict[str, list[float]] = {"Python": [], "HTTP": []}
    for number, line in enumerate(lines):
        for way in sorted(times, reverse=bool(number % 2)):
            start = time.perf_counter()
            _ = await server.translate(line) if way == "HTTP" else translator.translate([line])
            times[way].append(1000 * (time.perf_counter() - start))
    for way, each in times.items():
        row = {"system": f"One sentence at a time, {way}", "median_ms": median(each)}
        report.rows.append(row | {"lines": len(lines)})
    extra = median(http - call for call, http in zip(*times.values(), strict=True))
    report.check("one client: ms more than the Python call, median", extra, "at most", 5)


async def overload(report: Report, server: Server, lines: list[str]) -> None:
    """Requests go out on a schedule, whether or not the earlier ones have been answered."""
    expected, before = await server.translate_all(lines)
    capacity = len(lines) / before
    total = min(round(10 * capacity * OVERLOAD_SECONDS), MOST_OFFERED)
    statuses: Counter[int] = Counter()
    room = asyncio.Semaphore(MOST_OPEN)

    async def send(line: str) -> None:
        status, _ = await server.post("/translate", q=line)
        statuses[status] += 1
        room.release()

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for number, line in zip(range(total), cycle(lines)):
            if (early := start + number / (10 * capacity) - time.perf_counter()) > 0:
                await asyncio.sleep(early)
            await room.acquire()
            group.create_task(send(line))
        sent = time.perf_counter()
    drained = time.perf_counter()
    outputs, after = await server.translate_all(lines)
    refused, served = statuses.pop(429, 0), statuses.pop(200, 0)
    report.check(
        "overload: requests/s over capacity", total / (sent - start) / capacity, "at least", 9.5
    )
    report.check(f"overload: answered 429, of {total:,}", refused, "at least", 1)
    report.check("overload: neither 200 nor 429", statuses.total(), "at most", 0)
    report.check("overload: served/s over capacity", served / (drained - start) / capacity)
    report.check("overload: seconds to empty the queue", drained - sent)
    report.check("overload: speed after over before", before / after, "at least", 0.9)
    report.check("overload: same output after (1 is yes)", outputs == expected, "at least", 1)


async def soak(report: Report, server: Server, store: Datastore, seconds: float) -> None:
    """Eight clients translate. Two add pairs, use them at once, and remove most of them later."""
    sources, targets = report.workspace.pairs("test")
    lines, numbers = cycle(sources), count()
    deadline = time.monotonic() + seconds
    done: Counter[str] = Counter()
    live: dict[str, str] = {}  # what the server has confirmed
    memory = []

    async def attempt(kind: str, path: str, **body: Any) -> Any:
        status, answer = await server.post(path, **body)
        done[kind if status == 200 else "errors"] += 1
        return answer if status == 200 else {}

    async def reader() -> None:
        while time.monotonic() < deadline:
            await attempt("translations", "/translate", q=next(lines))

    async def editor() -> None:
        recent: deque[str] = deque()
        while time.monotonic() < deadline:
            number = next(numbers)
            source, target = (f"{each[number % len(each)]} {number}" for each in (sources, targets))
            pair = {"source": source, "target": target, "origin": "soak"}
            if await attempt("additions", "/pairs", pairs=[pair]):
                live[source] = target
                answer = await attempt("translations", "/translate", q=source)
                done["unseen"] += answer.get("translatedText") != target
                recent.extend([source] if number % 10 else [])
            if len(recent) > 5:
                oldest = recent.popleft()
                if await attempt("removals", "/pairs/remove", sources=[oldest]):
                    del live[oldest]

    async def watcher() -> None:
        for _ in range(100):
            await asyncio.sleep(seconds / 100)
            memory.append(server.private_mb())

    await asyncio.gather(*(reader() for _ in range(8)), editor(), editor(), watcher())
    stored = {(pair.source, pair.target) for pair in store.pairs() if pair.origin == "soak"}
    for kind in ("translations", "additions", "removals"):
        report.check(f"soak of {seconds:g} s: {kind}", done[kind], "at least", 1)
    report.check("soak: errors", done["errors"], "at most", 0)
    report.check("soak: additions that the next request missed", done["unseen"], "at most", 0)
    report.check("soak: writes lost", len(stored ^ set(live.items())), "at most", 0)
    early, late = median(memory[25:50]), median(memory[75:])
    report.check("soak: private MB, last quarter", late)
    report.check("soak: private memory, last quarter over second", late / early, "at most", 1.05)


async def run(report: Report, server: Server, store: Path, args: argparse.Namespace) -> None:
    lines = report.workspace.pairs("test", args.lines)[0]
    warm_up = report.workspace.pairs("dev", 2 * CLIENTS)[0]
    with Translator(store=store, device="cpu") as translator:
        translator.translate(warm_up)
        await server.translate_all(warm_up)
        cases = {
            "clients": lambda: clients(report, server, translator, lines),
            "latency": lambda: latency(report, server, translator, spread(lines, 100)),
            "overload": lambda: overload(report, server, spread(lines, 300)),
            "soak": lambda: soak(report, server, Datastore(store), args.soak_seconds),
        }
        for name in (name for name in CASES if name in (args.cases or CASES)):
            log(name)
            await cases[name]()
            server.hang_up()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.serving", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)} (default: all)")
    parser.add_argument("--lines", type=int, default=1000, help="of the test split")
    parser.add_argument("--soak-seconds", type=float, default=600)
    Workspace.add_arguments(parser)
    Report.add_arguments(parser)
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    workspace = Workspace.from_arguments(args)
    if not workspace.our_store.exists():
        ours.build(workspace, workspace.our_store)
    report = Report(workspace)
    with tempfile.TemporaryDirectory(dir=workspace.path("")) as scratch:
        store = Path(scratch, "copy")
        Datastore(workspace.our_store).backup(store)
        with serving(store) as server:
            asyncio.run(run(report, server, store, args))
    report.finish(args.json)


if __name__ == "__main__":
    main()
