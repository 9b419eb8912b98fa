"""A store serving another source language, as the paper's English-source stores do."""

from collections.abc import Sequence
from typing import Any, NoReturn

from knnmt.errors import ModelError, StoreError
from knnmt.models import Model, load_model
from knnmt.models.languages import primary
from knnmt.store.datastore import Datastore


class CrossSourceStore(Datastore):
    """Lends its entries only: its sources are in another language, and must stay in that one."""

    def __init__(self, store: Datastore, model: Model) -> None:
        super().__init__(store.path)
        self._model = model

    def check(self, model: Model) -> None:
        if model is not self._model:  # `serving` has checked that one
            super().check(model)

    def lookup(
        self, sources: Sequence[str], contexts: Sequence[str | None] | None = None
    ) -> list[str | None]:
        return [None] * len(sources)

    def _refuse(self, *arguments: Any, **settings: Any) -> NoReturn:
        raise StoreError(
            f'The sources of "{self.path}" are in {self.source}, so a translator from another '
            "language cannot change it. Open it with Datastore(path), or build a second store."
        )

    add = remove = compact = thin = save_rule = maintain = _refuse


def serving(store: Datastore, model: Model) -> Datastore:
    """The store as this model may use it. Raises `StoreError` if it may not."""
    if isinstance(store, CrossSourceStore):
        return store if store.load_model() is model else serving(Datastore(store.path), model)
    if primary(model.source) == primary(store.source):
        store.check(model)
        return store
    try:
        twin = load_model(model.name, store.source, model.target, model.revision)
    except ModelError:  # it does not know the store's language, which `check` then says
        twin = model
    store.check(twin)
    return CrossSourceStore(store, model)
