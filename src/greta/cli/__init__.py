"""The `greta` command. Results go to standard output; progress and notices to standard error."""

import functools
import gc
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from greta.cli.terminal import notice, prepare
from greta.errors import Error
from greta.forking import exit_at_once
from greta.version import __version__

_COMMANDS = ("run", "serve", "bench", "devices", "check", "lock")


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
            exit_at_once(130)
        except BrokenPipeError:
            exit_at_once(141)
        except (OSError, MemoryError) as error:  # such as a full disk behind standard output
            with suppress(OSError):
                notice(f"greta: {str(error) or 'this machine is out of memory'}")
            exit_at_once(1)

    return wrapper


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"greta {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version)
    ] = False,
) -> None:
    """Having a callback also keeps a lone command a subcommand."""


def application(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Each command is the function of its name, in the module of its name."""
    app = typer.Typer(
        help="Run language models on any GPU, or on the CPU.",
        callback=_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in commands:
        app.command()(_reporting(getattr(import_module(f"greta.cli.{name}"), name)))
    return app


def main() -> None:
    prepare()
    gc.disable()  # The imports' objects live until exit, so the collector can skip them.
    app = application([name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS)
    gc.freeze()
    gc.enable()
    app(prog_name="greta")
