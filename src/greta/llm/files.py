"""Reads a model's files, with errors that identify truncated or mistaken downloads."""

import json
import mmap
import re
from pathlib import Path
from typing import Any, TypeVar

from greta.errors import ModelError
from greta.text import decode_text

T = TypeVar("T")

_ASK_FOR_RAW = "download the file itself, with `hf download`"
_IMPOSTORS = {
    rb"version https://git-lfs": "is a Git LFS pointer; run `git lfs pull` in its folder",
    rb"(?i)\s*<(!doctype|html|\?xml)": f"is a web page; {_ASK_FOR_RAW}",
    rb'\s*(\{"error"|Entry not found|Invalid username|Access to model)': (
        f"is a server's error message; {_ASK_FOR_RAW}"
    ),
    rb"PK\x03\x04|\x80[\x02-\x05]": (
        "is an archive or a pickle, which greta never opens; unpack it, or get safetensors or GGUF"
    ),
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ": "is compressed; unpack it",
    rb"lmgg|fmgg|tjgg": "is in GGML's format from before GGUF; get a current conversion",
    rb"GGUF": "is a GGUF file; give it a name that ends in .gguf",
    rb'(?s).{5}\0\0\0\{"': "is a safetensors file; give it that ending, beside its config.json",
    rb"\0{16}": "begins with zeros, as an unfinished download does; download it again",
}


def _impostor(start: bytes) -> str | None:
    return next((what for magic, what in _IMPOSTORS.items() if re.match(magic, start)), None)


def wrong_file(path: Path, start: bytes, wanted: str) -> ModelError:
    """The error for a file whose magic bytes are not those of its format."""
    other = f"is not a {wanted} file, as it begins with {start[:12]!r}; download the model again"
    return ModelError(f"{path} {_impostor(start) or other}")


def cut_short(path: Path, size: int, needed: int, at_least: bool = False) -> ModelError:
    return ModelError(
        f"{path} is cut short: it has {size:,} bytes, and {'at least ' * at_least}"
        f"{needed - size:,} are missing; finish the download, or download it again"
    )


def map_file(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except ValueError:
        raise ModelError(f"{path} is empty; download it again") from None
    except OSError as error:
        raise _unreadable(path, error) from None


def read_text(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unreadable(path, error) from None
    if what := _impostor(data[:512]):
        raise ModelError(f"{path} {what}")
    try:
        return decode_text(data)
    except UnicodeError as error:
        raise ModelError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return _read_json(path, dict, "object")


def read_json_list(path: Path) -> list[Any]:
    return _read_json(path, list, "list")


def _read_json(path: Path, kind: type[T], called: str) -> T:
    text = read_text(path)
    try:
        value = kind() if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}); repair it or download it again"
        ) from None
    if not isinstance(value, kind):
        raise ModelError(f"{path} must hold a JSON {called}, not a {type(value).__name__}")
    return value


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"cannot read {path}: {error.strerror}; check the file and its permissions")
