"""The kernel cache: one file per entry, named by a hash of all that determines its contents.

An entry appears by rename and starts with its own checksum, so two processes can share the folder
and a kill or a full disk leaves nothing that is mistaken for an entry. No lock is needed.
"""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from greta import config, telemetry

_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_SECONDS = 3600


def key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


def read(name: str) -> bytes | None:
    try:
        stored = (_folder() / name).read_bytes()
    except OSError:
        stored = b""
    checksum, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    whole = checksum == hashlib.sha256(contents).digest()
    telemetry.count("kernel_cache.hits" if whole else "kernel_cache.misses")
    return contents if whole else None


def write(name: str, contents: bytes) -> None:
    """Store an entry. A failed write is not an error: it only costs a compilation next time."""
    drafts = _folder() / "drafts"
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        _sweep(drafts)
        descriptor, draft = tempfile.mkstemp(dir=drafts)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(hashlib.sha256(contents).digest() + contents)
            os.replace(draft, _folder() / name)
        except OSError:
            os.unlink(draft)
            raise
    except OSError as error:
        telemetry.emit("kernel_cache.write_failed", folder=str(_folder()), reason=error.strerror)


def _folder() -> Path:
    return config.cache_directory() / "kernels"


def _sweep(drafts: Path) -> None:
    for draft in drafts.iterdir():
        with suppress(OSError):  # Its writer may rename it at any moment.
            if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                draft.unlink()
