"""Users' text files: read however an editor has saved them, and written atomically."""

import codecs
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from greta.errors import Error, InvalidArgument


def decode_text(data: bytes) -> str:
    """UTF-8, or what a byte-order mark announces, with any system's line ends."""
    encoding = "utf-8"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    return data.decode(encoding).lstrip("\ufeff").replace("\r\n", "\n")


def read_users_file(path: Path) -> str:
    try:
        return decode_text(path.read_bytes()).replace("\r", "\n")
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise InvalidArgument(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def with_its_line(error: Exception, text: str) -> str:
    """A parser's complaint, and the line that it names, with odd characters made visible."""
    named, lines = re.search("line ([0-9]+)", str(error)), text.split("\n")
    if named is None or int(named[1]) > len(lines):
        return str(error)
    return f"{error}, in {lines[int(named[1]) - 1].strip()[:80]!a}"


def replace_file(path: Path, text: str | Iterable[str]) -> None:
    """The text may come in pieces. A crash or a full disk leaves the old file whole."""
    target = Path(os.path.realpath(path))  # A link stays a link.
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines([text] if isinstance(text, str) else text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
