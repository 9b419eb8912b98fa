"""A large index's inverted lists, in a file that is mapped instead of loaded.

So the index need not fit in memory, opens at once, and is shared by a machine's processes. Faiss
maps only `OnDiskInvertedLists`, whose layout holds FastScan's blocks if each list is padded to
whole blocks: its codes, then its ids.
"""

from pathlib import Path
from typing import Any

import numpy as np

_LISTS, _SIZES = "lists.bin", "list_sizes.npy"
_ID_BYTES = 8


def emptied(index: Any) -> Any:
    """A FastScan index with the same training and no entries."""
    import faiss

    empty = faiss.index_factory(index.d, f"IVF{index.nlist},PQ{index.pq.M}x4fs")
    empty.quantizer.add(index.quantizer.reconstruct_n(0, index.nlist))
    faiss.copy_array_to_vector(faiss.vector_to_array(index.pq.centroids), empty.pq.centroids)
    empty.is_trained, empty.nprobe = True, index.nprobe
    return empty


def copied(index: Any) -> Any:
    """A copy in memory, which can take more entries."""
    copy, lists = emptied(index), index.invlists
    for number in range(index.nlist):
        entries = lists.list_size(number), lists.get_ids(number), lists.get_codes(number)
        copy.invlists.add_entries(number, *entries)
    copy.ntotal = index.ntotal
    return copy


def write_lists(index: Any, folder: Path) -> None:
    import faiss

    lists = index.invlists
    sizes = [lists.list_size(number) for number in range(index.nlist)]
    with (folder / _LISTS).open("wb") as file:
        for number, size in enumerate(sizes):
            if room := _padded(size, index):
                file.write(faiss.rev_swig_ptr(lists.get_codes(number), room * index.code_size))
                file.write(faiss.rev_swig_ptr(lists.get_ids(number), size))
                file.write(bytes((room - size) * _ID_BYTES))
    np.save(folder / _SIZES, np.array(sizes, "<i8"))


def map_lists(empty: Any, folder: Path) -> None:
    """Gives an index the lists that `write_lists` left in the folder, if it left any."""
    import faiss

    if not (folder / _LISTS).exists():
        return
    lists = faiss.OnDiskInvertedLists()
    lists.nlist, lists.code_size = empty.nlist, empty.code_size
    lists.filename, lists.read_only, lists.prefetch_nthread = str(folder / _LISTS), True, 0
    sizes, offset = np.load(folder / _SIZES).tolist(), 0
    for size in sizes:
        own = faiss.OnDiskOneList()
        own.size, own.capacity, own.offset = size, _padded(size, empty), offset
        lists.lists.push_back(own)
        offset += own.capacity * (empty.code_size + _ID_BYTES)
    lists.totsize = offset
    lists.do_mmap()
    empty.replace_invlists(lists, True)
    lists.this.disown()
    empty.ntotal = sum(sizes)


def _padded(size: int, index: Any) -> int:
    return -(-size // index.bbs) * index.bbs
