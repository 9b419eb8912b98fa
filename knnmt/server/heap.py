"""Keeps the C heap of a long-running process from creeping up.

glibc has a heap for each thread, and keeps the holes that freed blocks leave in it. Every edit
makes new arrays of the store's recent entries, megabytes large and never twice the same size, and
re-indexing frees whole indexes, each on whichever thread comes next.
"""

import ctypes
import threading
import time

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MAPPED_BYTES = 512 << 10  # above what a decoder step allocates
_TRIM_SECONDS = 5


def return_freed_memory() -> None:
    """Large blocks go back to the system when they are freed, and small ones soon after."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):  # not glibc
        return
    libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAPPED_BYTES)

    def trim() -> None:
        while True:
            time.sleep(_TRIM_SECONDS)
            libc.malloc_trim(ctypes.c_size_t(0))

    threading.Thread(target=trim, name="knnmt-trim", daemon=True).start()
