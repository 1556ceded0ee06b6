"""A progress bar for generation. It shows only on a terminal, and only once the work is long."""

import sys
import time
from typing import TYPE_CHECKING

from greta.runtime.closing import Closing

if TYPE_CHECKING:
    import rich.progress

_PATIENCE = 2.0  # seconds


class Progress(Closing):
    def __init__(self, prompts: int) -> None:
        self._prompts, self._finished, self._tokens = prompts, 0, 0
        self._visible = sys.stderr is not None and sys.stderr.isatty()
        self._start = time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def advance(self, tokens: int, finished: bool) -> None:
        self._tokens += tokens
        self._finished += finished
        if self._visible and time.monotonic() - self._start >= _PATIENCE:
            bar = self._bar or self._show()
            bar.update(bar.task_ids[0], completed=self._finished, tokens=self._tokens)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _show(self) -> "rich.progress.Progress":
        from rich import console, progress  # slow to import

        self._bar = bar = progress.Progress(
            progress.TextColumn("Generating"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("prompts, {task.fields[tokens]:,} tokens"),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task("", total=self._prompts, tokens=self._tokens)
        bar.start()
        return bar
