"""Another toolkit's Faiss index, for a store whose keys are gone."""

from pathlib import Path
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from knnmt.errors import InputError


def read_index(path: Path) -> Any:
    """The paper's merged indexes keep their lists in a second file, which must lie beside them."""
    try:
        index = faiss.read_index(str(path), faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY)
    except (RuntimeError, MemoryError) as error:
        reason = str(error).rpartition(" failed: ")[2].partition("\n")[0]
        raise InputError(
            f'Cannot read "{path}" as a Faiss index: {reason}. Give the whole index, with any '
            ".ivfdata file beside it."
        ) from error
    inverted: Any = faiss.try_extract_index_ivf(index)
    kinds = faiss.IndexIVFPQ, faiss.IndexIVFFlat, faiss.IndexIVFScalarQuantizer
    is_plain = isinstance(index, faiss.IndexIVF | faiss.IndexPreTransform)
    if not is_plain or inverted is None or type(faiss.downcast_index(inverted)) not in kinds:
        raise InputError(f'"{path}" is a {type(index).__name__}; the toolkits write IVF indexes.')
    if index.metric_type != faiss.METRIC_L2:
        raise InputError(f'"{path}" does not rank by L2 distance. Import its keys instead.')
    if not index.ntotal:
        raise InputError(f'"{path}" is trained but empty. Give the index with the keys added.')
    lists: Any = faiss.downcast_InvertedLists(inverted.invlists)
    on_disk = isinstance(lists, faiss.OnDiskInvertedLists)
    if on_disk and Path(lists.filename).stat().st_size < lists.totsize:
        raise InputError(f'"{lists.filename}" is cut short. Copy it again.')
    return index


def list_ids(index: Any) -> NDArray[np.int64]:
    """Every entry's id, list by list."""
    lists: Any = faiss.extract_index_ivf(index).invlists
    sizes = ((number, lists.list_size(number)) for number in range(lists.nlist))
    return np.concatenate([faiss.rev_swig_ptr(lists.get_ids(n), size) for n, size in sizes if size])


def renumber(index: Any, kept: NDArray[np.bool_]) -> None:
    """Keeps the marked entries, in memory, with ids from 0 in the order of `list_ids`."""
    inverted: Any = faiss.extract_index_ivf(index)
    old = inverted.invlists
    new: Any = faiss.ArrayInvertedLists(old.nlist, old.code_size)
    read = written = 0
    for number in range(old.nlist):
        if size := old.list_size(number):
            codes = faiss.rev_swig_ptr(old.get_codes(number), size * old.code_size)
            codes = codes.reshape(size, -1)[kept[read : read + size]]
            ids = np.arange(written, written + len(codes), dtype=np.int64)
            if len(ids):
                new.add_entries(number, len(ids), faiss.swig_ptr(ids), faiss.swig_ptr(codes))
            read, written = read + size, written + len(ids)
    inverted.make_direct_map(False)
    new.this.disown()  # the index frees its lists
    inverted.replace_invlists(new, True)
    index.ntotal = inverted.ntotal = written
