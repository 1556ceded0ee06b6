"""The `greta` command. Results go to standard output; progress and notices to standard error."""

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import NoReturn

import typer

from greta.cli.terminal import notice
from greta.errors import Error

_COMMANDS = ("run", "serve", "bench", "devices", "check", "lock")


def _leave(status: int) -> NoReturn:
    """At once, without waiting for the work that the device has queued."""
    sys.stderr.flush()
    os._exit(status)


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapper(**options: object) -> None:
        try:
            command(**options)
            sys.stdout.flush()
        except Error as error:
            notice(f"greta: {error}")
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            notice("")
            _leave(130)
        except BrokenPipeError:
            _leave(141)

    return wrapper


def application(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Each command is the function of its name, in the module of its name."""
    app = typer.Typer(
        help="Run language models on any GPU, or on the CPU.",
        callback=lambda: None,  # keeps a lone command a subcommand
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in commands:
        app.command()(_reporting(getattr(import_module(f"greta.cli.{name}"), name)))
    return app


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    gc.disable()  # What the imports make lives to the end, so no collection need visit it.
    app = application([name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS)
    gc.freeze()
    gc.enable()
    app(prog_name="greta")
