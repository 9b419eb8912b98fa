"""Gives a command a flag for each field of `Options`."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any

import typer

from knnmt.options import Options, value_type

Command = Callable[..., None]


def with_options(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command's `options` parameter receives a dict of the flags that were given."""

    def decorate(command: Command) -> Command:
        offered = [option for option in fields(Options) if option.name not in without]

        @wraps(command)
        def run(**arguments: Any) -> None:
            values = {option.name: arguments.pop(option.name) for option in offered}
            given = {name: value for name, value in values.items() if value is not None}
            command(**arguments, options=given)

        signature = inspect.signature(command, eval_str=True)
        parameters = [each for each in signature.parameters.values() if each.name != "options"]
        for option in offered:
            flag = typer.Option(
                "--" + option.name.replace("_", "-"),
                help=option.metadata["help"],
                show_default=str(option.default) if option.default else False,
                rich_help_panel="Search and retrieval",
            )
            kind = value_type(option) | None
            parameters.append(
                inspect.Parameter(
                    option.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=None,
                    annotation=Annotated[kind, flag],
                )
            )
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
