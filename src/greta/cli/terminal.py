"""Notices, progress and piped input."""

import os
import shlex
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from greta import host, telemetry
from greta.errors import InvalidArgument
from greta.text import decode_text


def notice(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def prepare() -> None:
    """Make the standard streams safe to use in any locale, even if the parent has closed them."""
    for name, mode, errors in [
        ("stdin", "r", "surrogateescape"),
        ("stdout", "w", "replace"),
        ("stderr", "w", "backslashreplace"),
    ]:
        stream: Any = getattr(sys, name) or open(os.devnull, mode)  # noqa: SIM115
        stream.reconfigure(errors=errors)
        setattr(sys, name, stream)

    def on_event(name: str, fields: Mapping[str, Any]) -> None:
        if name == "kernel_cache.write_failed":
            unsubscribe()
            notice(
                f"Kernels cannot be kept in {fields['folder']} ({fields['reason']}), so each start "
                "will be slow; GRETA_CACHE_DIR names another folder."
            )

    unsubscribe = telemetry.subscribe(on_event)


# The progress events, which have `done` and `total`, and the label of each one's bar.
_BARS = {
    "model.loading": "Loading",
    "kernel.compiling": "Compiling kernels",
    "kernel.tuning": "Trying tiles",
    "check.stepping": "Comparing steps",
}


@contextmanager
def loading_bar() -> Iterator[None]:
    """Bars over a model's weights and over the kernels that are compiling, on a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    progress = Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    tasks = {name: progress.add_task(label, visible=False) for name, label in _BARS.items()}

    def on_event(name: str, fields: Mapping[str, Any]) -> None:
        if name in tasks:
            done, total = fields["done"], fields["total"]
            progress.update(tasks[name], completed=done, total=total, visible=done < total)
            if any(task.visible for task in progress.tasks):
                progress.start()
            elif progress.live.is_started:
                progress.stop()

    unsubscribe = telemetry.subscribe(on_event)
    try:
        yield
    finally:
        unsubscribe()
        if progress.live.is_started:
            progress.stop()


def interactive() -> bool:
    return sys.stdin.isatty()


def suggest_tuning(model: str, device: str) -> None:
    command = shlex.join(["greta", "bench", "--tune", "--model", model, "--device", device])
    notice(f"greta has no measured tiles for this card. `{command}` finds them, in five minutes.")


def piped_text(patience: float | None = None) -> str:
    """All of standard input, unless it is a terminal.

    A parent process may leave a pipe open for ever, so `patience` limits the wait for a first byte.
    """
    if interactive():
        return ""
    is_file = stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
    if patience is not None and not is_file and not host.has_input(sys.stdin.fileno(), patience):
        notice("Nothing has arrived on standard input, so it is not part of the prompt.")
        return ""
    try:
        return decode_text(sys.stdin.buffer.read()).rstrip("\n")
    except UnicodeError as error:
        raise InvalidArgument(
            f"standard input is not UTF-8 text ({error}); convert it with iconv"
        ) from None
