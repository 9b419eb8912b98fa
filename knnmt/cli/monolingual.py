"""The options with which `knnmt build` and `knnmt add` take text in the target language alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from knnmt.cli import arguments as shared
from knnmt.errors import InputError

if TYPE_CHECKING:
    from knnmt.models import Model
    from knnmt.pair import Pair

_PANEL = "Text without translations"

PairFiles = Annotated[list[Path] | None, typer.Argument(help=shared.PAIR_FILES, show_default=False)]
Texts = Annotated[
    list[Path] | None,
    typer.Option(
        "--monolingual",
        help="Target-language text to back-translate, with a segment on each line. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]
ReverseModel = Annotated[
    str | None,
    typer.Option(help="A model from the target language to the source.", rich_help_panel=_PANEL),
]
ReverseBeam = Annotated[int, typer.Option(min=1, help="Its beam.", rich_help_panel=_PANEL)]


@dataclass
class Inputs:
    """Files of pairs, text to back-translate, or both."""

    files: list[Path]
    split: str
    texts: list[Path]
    reverse_model: str | None
    reverse_beam: int

    def __post_init__(self) -> None:
        if self.texts and not self.reverse_model:
            raise InputError(
                "--monolingual needs --reverse-model, a model from the target language to the "
                "source. It may be the store's own, if that translates both ways."
            )
        if self.reverse_model and not self.texts:
            raise InputError("--reverse-model needs text to translate. Give it with --monolingual.")
        if not (self.files or self.texts):
            raise InputError("Give files of pairs, or target-language text with --monolingual.")

    @contextmanager
    def pairs(self, model: Model, **settings: Any) -> Iterator[Iterator[Pair]]:
        """The back-translations stay saved unless the block ends well."""
        real = shared.read_input(self.files, model, self.split) if self.files else iter(())
        if not self.reverse_model:
            yield real
            return
        from knnmt.monolingual import BackTranslator

        def both(synthetic: Iterator[Pair]) -> Iterator[Pair]:
            yield from real  # first, so that a fault in them costs no translating
            yield from synthetic
            shared.tell(str(back.report))

        settings |= {"source": model.source, "target": model.target, "beam": self.reverse_beam}
        with BackTranslator(self.reverse_model, **settings) as back:
            yield both(back.read(map(str, self.texts)))
