"""Putting a Faiss index on the GPU, on the stream that the core orders its work with."""

from typing import Any

from knnmt.devices import cuda_module
from knnmt.errors import DeviceError

SCRATCH_BYTES = 384 << 20


def require_room(needed: int) -> None:
    """An eighth of the card is left for the model to work in, but something small always fits."""
    name, free, total = cuda_module().inspect_gpu()
    spare = max(free - total // 8, free // 16)
    if needed > spare:
        raise DeviceError(
            f"they need {needed / 2**30:.2f} GiB, and the {name} has {spare / 2**30:.2f} to spare."
        )


def clone(host: Any) -> Any:
    require_room(SCRATCH_BYTES)  # Faiss ends the process if it cannot make its streams and handles
    return _to_gpu(host)


def _to_gpu(host: Any) -> Any:
    import faiss

    if not hasattr(faiss, "StandardGpuResources"):
        raise DeviceError("this Faiss has no GPU support. Replace faiss-cpu with faiss-gpu.")
    # Each index has resources of its own, so that making one never disturbs another's search.
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(SCRATCH_BYTES)
    resources.setPinnedMemory(0)
    resources.setDefaultStream(0, faiss.cast_integer_to_cudastream_t(cuda_module().faiss_stream()))
    options = faiss.GpuClonerOptions()
    options.use_cuvs = False
    # From 56 codes up, only float16 lookup tables fit in shared memory.
    options.useFloat16 = isinstance(host, faiss.IndexIVFPQ) and host.pq.M >= 56
    index = faiss.index_cpu_to_gpu(resources, 0, host, options)
    if not isinstance(index, faiss.GpuIndex):
        raise DeviceError(f"Faiss has no GPU form of {type(host).__name__}.")
    index.referenced_objects = [resources]
    return index
