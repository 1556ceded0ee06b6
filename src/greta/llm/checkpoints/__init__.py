"""Opening a model's files, of either format. It reads no weights, and needs no device."""

import os
from typing import TypeAlias

from greta.llm.checkpoints import folder, gguf
from greta.llm.checkpoints.base import Checkpoint
from greta.llm.sources import locate

ModelName: TypeAlias = str | os.PathLike[str] | Checkpoint


def open_checkpoint(model: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    source = locate(model, revision, check=folder.describe)
    return gguf.read(source) if source.is_gguf else folder.read(source)


__all__ = ["Checkpoint", "ModelName", "open_checkpoint"]
