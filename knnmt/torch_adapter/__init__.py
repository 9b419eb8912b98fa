"""knnmt with models that run in PyTorch; see docs/research.md. Needs the `torch` extra."""

from knnmt.torch_adapter.adapter import Adapter, Step
from knnmt.torch_adapter.model import adapt
from knnmt.torch_adapter.pretrained import from_transformers, load_transformers
from knnmt.torch_adapter.processor import KnnLogitsProcessor

__all__ = [
    "Adapter",
    "KnnLogitsProcessor",
    "Step",
    "adapt",
    "from_transformers",
    "load_transformers",
]
