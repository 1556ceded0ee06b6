"""`--receipt FILE`, of `greta run` and `greta serve`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from greta.cli.terminal import notice

if TYPE_CHECKING:
    from greta.llm import LLM
    from greta.serve import WorkerPool

Owner = TypeVar("Owner", "LLM", "WorkerPool")


@contextmanager
def closing(owner: Owner, path: Path | None) -> Iterator[Owner]:
    """Closes a model or a pool, after an error or Ctrl-C too, and says what its receipt holds."""
    try:
        yield owner
    finally:
        owner.close()
        if owner._recorder and owner._recorder.answers:
            notice(f"The receipt is in {path}; `greta check --receipt` replays it.")
        elif owner._recorder:
            notice(f"No token was generated, so {path} was not written.")
