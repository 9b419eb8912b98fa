"""kNN-MT inside transformers' own `generate`."""

from typing import Any

import torch
from torch import Tensor

from knnmt import ops
from knnmt.errors import InputError, StoreError
from knnmt.memory import Memory
from knnmt.mixer import within_vocabulary
from knnmt.options import Options
from knnmt.store import Datastore
from knnmt.torch_adapter.keys import KeyWatcher, find_key_module


class KnnLogitsProcessor:
    """Mixes a store's neighbours into `generate`'s scores by the paper's rule.

    It watches the model only inside a `with` block, on the thread that entered it, and searches the
    store as it was on entering. `key` names the submodule whose input is the key.
    """

    def __init__(
        self,
        module: Any,
        store: Datastore | Memory,
        *,
        knn_weight: float,
        knn_temperature: float | None = None,
        k: int | None = None,
        nprobe: int | None = None,
        key: str | None = None,
    ) -> None:
        if isinstance(store, Datastore) and store.key != "ffn_input" and key is None:
            raise StoreError(
                f'"{store.path}" has keys of type {store.key}. With `key`, name the submodule '
                "whose input they are."
            )
        self._options = Options(
            k=k, knn_temperature=knn_temperature, knn_weight=knn_weight, nprobe=nprobe
        )
        self._store, self._weight = store, knn_weight
        self._key_module = module.get_submodule(find_key_module(module, key))
        self._watcher: KeyWatcher | None = None

    def __enter__(self) -> KnnLogitsProcessor:
        if self._watcher:
            raise InputError("This processor is in use. Make one for each call of generate.")
        self._memory = self._store.memory() if isinstance(self._store, Datastore) else self._store
        self._watcher = KeyWatcher(self._key_module)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._watcher:
            self._watcher.close()
        self._watcher = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Log-probabilities [rows, vocabulary]. What an earlier processor banned stays banned."""
        if not self._watcher or self._watcher.keys is None:
            raise InputError("Call generate inside `with processor:`, on the same thread.")
        memory, options, keys = self._memory, self._options, self._watcher.keys
        if not memory.size:
            return scores.log_softmax(-1)
        if keys.shape[-1] != (width := memory.parts[0][0].width):
            raise StoreError(
                f"Expected keys of width {keys.shape[-1]} (this model's), got {width}. "
                "Use a store that was built with this model."
            )
        queries = keys.detach().reshape(len(scores), -1, width)[:, -1].float().cpu().numpy()
        distances, tokens, _ = memory.search(queries, options.k or memory.rule.k, options.nprobe)
        neighbors = within_vocabulary(distances, tokens, scores.shape[1])
        moved = [torch.from_numpy(each).to(scores.device) for each in neighbors]
        mixed = ops.mix(
            scores.detach().contiguous(),
            moved[0],
            moved[1],
            memory.rule.fixed(options)[0],
            self._weight,
            check=False,
        )
        return mixed.masked_fill_(scores == -torch.inf, -torch.inf)
