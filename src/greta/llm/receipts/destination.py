"""Where a receipt may be written."""

import os
from collections.abc import Collection
from pathlib import Path

from greta.errors import InvalidArgument
from greta.llm import listing

_WEIGHTS = (".gguf", ".safetensors")


def writable(name: str | os.PathLike[str]) -> Path:
    """The file is replaced whole, so a pipe or a device will not do."""
    if not isinstance(name, str | os.PathLike) or "\0" in str(name):
        raise InvalidArgument(f"receipt is {name!r:.80}, but must be the name of a file")
    path = Path(os.path.expanduser(name)).absolute()  # The program may change its directory.
    target = Path(os.path.realpath(path))
    replaceable = not os.path.lexists(target) or (target.is_file() and os.access(target, os.W_OK))
    if not (replaceable and os.path.isdir(target.parent) and os.access(target.parent, os.W_OK)):
        raise InvalidArgument(
            f"cannot write the receipt to {name}; name a file in a writable folder"
        )
    return path


def check_apart(path: Path, files: Collection[Path]) -> None:
    """Refuse a path that belongs to a model. `files` are this model's; the files of another, such
    as a draft model, are recognised by name."""
    named = path.name in (*listing.DESCRIPTION, listing.MODULES) or path.suffix in _WEIGHTS
    if path.exists():
        taken = named or any(map(path.samefile, files))
    else:  # It would be read as part of the model from then on.
        taken = named and any(path.parent.samefile(file.parent) for file in files)
    if taken:
        raise InvalidArgument(f"{path} is part of a model; name another file for the receipt")
