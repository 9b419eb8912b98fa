"""The `knnmt` command. Only the module of the command that is run gets imported."""

import logging
import os
import sys
from importlib import import_module
from typing import Any

import typer

from knnmt import __version__
from knnmt.cli.arguments import tell
from knnmt.errors import KnnmtError

# name -> "module:function" under knnmt.cli
COMMANDS = {
    "build": "build:build",
    "translate": "translate:translate",
    "explain": "explain:explain",
    "evaluate": "quality:evaluate",
    "tune": "quality:tune",
    "serve": "serve:serve",
    "add": "edit:add",
    "remove": "edit:remove",
    "info": "info:info",
    "export": "info:export",
    "compact": "edit:compact",
    "rebuild": "build:rebuild",
    "backup": "info:backup",
    "import": "import_store:import_store",
    "unsupervised": "unsupervised:commands",
}
# These parse their own arguments, as fairseq does: each function takes the list.
RAW_COMMANDS = {
    "generate": "generate:generate",
    "interactive": "generate:interactive",
}


def _load(place: str) -> Any:
    module, function = place.split(":")
    return getattr(import_module(f"knnmt.cli.{module}"), function)


def _root(
    version: bool = typer.Option(False, "--version", help="Print the version."),
) -> None:
    """Translate with a pretrained model and your own past translations."""
    if version:
        print(f"knnmt {__version__}")


def _run(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    if name in RAW_COMMANDS:
        _load(RAW_COMMANDS[name])(arguments[1:])
        return 0
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_root)
    for each in [name] if name in COMMANDS else COMMANDS:
        if isinstance(command := _load(COMMANDS[each]), typer.Typer):
            app.add_typer(command, name=each)
        else:
            app.command(each)(command)
    for each in [] if name in COMMANDS else RAW_COMMANDS:
        app.command(each, help=f"A drop-in for fairseq-{each}.")(lambda: None)
    return app(arguments or ["--help"], prog_name="knnmt", standalone_mode=False) or 0


def main() -> None:
    logging.basicConfig(format="%(message)s")
    try:
        status = _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except KeyboardInterrupt, typer.Abort:
        status = 130
    except (KnnmtError, OSError, MemoryError) as error:
        tell(f"knnmt: {error or 'out of memory'}")
        status = 1
    except typer.TyperException as error:
        tell(f"knnmt: {error.format_message()}")
        status = 2
    sys.exit(status)
