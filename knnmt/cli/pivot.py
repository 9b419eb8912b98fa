"""The options of `knnmt translate --via`, and the two legs that they describe."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from knnmt.errors import InputError, ModelError, StoreError

if TYPE_CHECKING:
    from knnmt.pivot import Pivot
    from knnmt.translator import Translator


def _option(name: str, help: str) -> Any:
    return typer.Option(name, help=help, rich_help_panel="Through a third language")


Via = Annotated[
    str | None,
    _option("--via", "The pivot language. --model, --store and --memory then translate into it."),
]
SecondModel = Annotated[
    str | None,
    _option("--second-model", "The model from the pivot on. Default: its store's, or the first."),
]
SecondStores = Annotated[list[Path] | None, _option("--second-store", "As --store, for that leg.")]
SecondMemory = Annotated[
    list[Path] | None, _option("--second-memory", "As --memory, for that leg.")
]


class Leg(NamedTuple):
    model: str | None
    stores: list[Path] | None
    memory: list[Path] | None


def open_legs(
    open_leg: Callable[..., Translator],
    first: Leg,
    second: Leg,
    *,
    source: str | None,
    via: str | None,
    target: str | None,
    **settings: Any,
) -> Translator | Pivot:
    """The first leg alone, unless there is a pivot language."""
    if via is None:
        if any(second):
            raise InputError("A second leg needs the pivot language, such as --via en.")
        return open_leg(*first, source=source, target=target, **settings)

    from knnmt.languages import language_tag
    from knnmt.models.languages import primary
    from knnmt.pivot import Pivot

    if not via or "/" in via or (Path(via).exists() and not language_tag(via)):
        raise InputError("--via takes a language, such as en. Give a model with --second-model.")
    if primary(via) in (primary(source or ""), primary(target or "")):
        raise InputError(f"--via {via} must differ from --from and --to. Leave it out for one leg.")

    def opened(name: str, leg: Leg, start: str | None, end: str | None) -> Translator:
        try:
            return legs.enter_context(open_leg(*leg, source=start, target=end, **settings))
        except (ModelError, StoreError) as error:
            raise type(error)(f"{name}: {error}") from error

    with ExitStack() as legs:
        into = opened(f"First leg, to {via}", first, source, via)
        name = f"Second leg, from {via}"
        if not (second.model or second.stores):
            second, name = second._replace(model=into.model.name), f"{name}, with no --second-model"
        pivot = Pivot(into, opened(name, second, via, target))
        legs.pop_all()
    return pivot
