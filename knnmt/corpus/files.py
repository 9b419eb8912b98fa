"""Opening users' files, plain or compressed, and replacing them in one step."""

import gzip
import io
import lzma
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from knnmt.errors import InputError

FilePath = str | os.PathLike[str]

_COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open}
_UNDECODED = re.compile("[\udc80-\udcff]")


def plain_name(path: FilePath) -> Path:
    """The name in lower case, without .gz or .xz."""
    name = Path(Path(path).name.lower())
    return name.with_suffix("") if name.suffix in _COMPRESSORS else name


def display_name(path: FilePath) -> str:
    """The path as text that can be printed and stored, whatever bytes it holds."""
    return "standard input" if path == "-" else os.fsencode(path).decode(errors="replace")


def malformed(path: FilePath, line: int | None, problem: str) -> InputError:
    return InputError(f"{display_name(path)}{f', line {line}' if line else ''}: {problem}")


def wrong_languages(path: FilePath, source: str, target: str, found: Iterable[str]) -> InputError:
    has = ", ".join(sorted({tag or "none stated" for tag in found}))
    problem = f"has nothing from {source} to {target}. Its languages: {has}. Check --from and --to."
    return InputError(f"{display_name(path)} {problem}")


def _compressor(path: FilePath) -> Callable[..., Any] | None:
    return _COMPRESSORS.get(Path(path).suffix.lower())


@contextmanager
def reading(path: FilePath) -> Iterator[IO[bytes]]:
    """The decompressed bytes of a file, or of standard input for "-"."""
    try:
        # Not sys.stdin's own buffer: Python aborts at exit if a thread is still waiting on that.
        name = sys.stdin.fileno() if path == "-" else path
        with (
            open(name, "rb", closefd=path != "-") as file,
            unpack(file) if (unpack := _compressor(path)) else nullcontext(file) as stream,
        ):
            yield stream
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise malformed(path, None, f"cannot be unpacked ({error}). Get a whole copy.") from None
    except OSError as error:
        raise InputError(f"Cannot read {display_name(path)}: {error.strerror}.") from None


def lines_with_ends(path: FilePath) -> Iterator[str]:
    with reading(path) as stream:
        # Escaping bad bytes instead of failing on their block lets the error name their line.
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="surrogateescape", newline="")
        try:
            for number, line in enumerate(text, 1):
                if not line.isascii() and _UNDECODED.search(line):
                    raise malformed(path, number, "not UTF-8 text. Save the file as UTF-8.")
                yield line
        finally:
            if not stream.closed:
                text.detach()  # or it would close standard input


def read_lines(path: FilePath) -> Iterator[str]:
    """The lines of a UTF-8 file without their ends, each as soon as it arrives.

    Only \\n, \\r\\n and \\r end a line. "-" is standard input; .gz and .xz are unpacked.
    """
    for line in lines_with_ends(path):
        yield line.rstrip("\r\n")


@contextmanager
def writing(path: FilePath) -> Iterator[IO[bytes]]:
    """A stream whose bytes, packed as the name says, replace `path` only once they are whole.

    "-" is standard output.
    """
    if path == "-":
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    try:
        with _replacing(Path(path)) as file:
            pack = _compressor(path)
            with pack(file, "wb") if pack else nullcontext(file) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {display_name(path)}: {error.strerror}.") from None


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
        with path.open("wb") as file:
            yield file
        return
    path = path.resolve()  # a link keeps pointing at the file
    draft = path.with_name(f".knnmt-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
