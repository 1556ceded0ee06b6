"""`--profile FILE`."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from greta.cli.terminal import notice
from greta.errors import InvalidArgument


def into(path: Path | None) -> AbstractContextManager[None]:
    """A context manager that profiles its block. An unwritable path is refused before any work."""
    if path is None:
        return nullcontext()
    existing = path if os.path.exists(path) else path.parent
    if os.path.isdir(existing) == (existing is path) or not os.access(existing, os.W_OK):
        raise InvalidArgument(f"cannot write the trace to {path}; name a file in a writable folder")
    return _profiled(path)


@contextmanager
def _profiled(path: Path) -> Iterator[None]:
    """What ran before an error or Ctrl-C is kept too."""
    from greta.diagnostics.profile import profile  # Other runs start sooner without it.

    taken = None
    try:
        with profile() as taken:
            yield
    finally:
        if taken and taken.kernels:
            notice(taken.table())
            taken.save(path)
            notice(f"The trace is in {path}; open it with Perfetto.")
