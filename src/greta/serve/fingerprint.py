"""`system_fingerprint`: a hash of all that may change an answer's bits, and of nothing else."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import Any

from greta import identity
from greta.compilers import cache
from greta.llm import LLM
from greta.llm.checkpoints import Checkpoint


def of_files(checkpoint: Checkpoint) -> str:
    """A hash of the files' contents, not their names. Random weights are hashed by name."""
    with ThreadPoolExecutor(4) as threads:
        return cache.key(*sorted(threads.map(_contents, checkpoint.files)) or [checkpoint.name])


def of_run(llm: LLM, files: str, options: Mapping[str, Any]) -> str:
    numerics = options.get("numerics", "invariant")
    facts = [
        files,
        str(options.get("quantize")).lower(),
        llm._engine.model.cache_format.name,
        numerics,
        # With dynamic or LongRoPE scaling, the config's frequencies depend on the context.
        llm._engine.model.config,
        identity.of_layout(llm._placement.layout, numerics),
        *identity.of_grammars().values(),  # Only a server's requests have schemas.
    ]
    return "fp_" + cache.key(repr(facts))[:16]


def on_day(fingerprint: str, day: date | None) -> str:
    """A template that prints the date gives other prompts on another day."""
    return "fp_" + cache.key(fingerprint, day.isoformat())[:16] if day else fingerprint


def _contents(file: Path) -> str:
    """Weights take seconds to hash, so the result is kept until the file is touched."""
    s = file.stat()
    entry = cache.key("contents", repr((s.st_dev, s.st_ino, s.st_size, s.st_ctime_ns)))
    if known := cache.read(entry):
        return known.decode()
    digest = identity.digest(file)
    cache.write(entry, digest.encode())
    return digest
