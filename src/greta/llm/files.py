"""Reading text files, however an editor has saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from greta.errors import ModelError


def decode_text(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")


def read_text(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        return decode_text(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = read_text(path)
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(
            f"{path} is not valid JSON ({error}); repair it or download it again"
        ) from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value
