"""Keeps the C heap of a long-running process from creeping up."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_MAPPED_BYTES = 512 << 10  # above what a decoder step allocates


def return_large_blocks() -> None:
    """Has large blocks go back to the system when they are freed.

    Every edit makes new arrays of the store's recent entries, megabytes large and never twice the
    same size, on whichever thread asks next. By default glibc soon takes such blocks from a heap
    for each thread, and keeps the holes that they leave.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _MAPPED_BYTES)
