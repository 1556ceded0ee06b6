"""The `greta` command. Results go to standard output; progress and notices to standard error."""

import functools
import gc
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import typer

from greta.cli import bench, check, devices, lock, run, serve
from greta.cli.terminal import notice
from greta.errors import Error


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


app = typer.Typer(
    help="Run language models on any GPU, or on the CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (run.run, serve.serve, bench.bench, devices.devices, check.check, lock.lock):
    app.command()(_reporting(_command))


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    gc.freeze()  # What the imports made lives to the end, so no collection need visit it.
    app(prog_name="greta")
