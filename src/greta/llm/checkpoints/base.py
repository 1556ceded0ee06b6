"""A model's files, in terms that do not depend on their format."""

import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from greta import host
from greta.dtypes import Array
from greta.intents.blocks import Blocks
from greta.llm.config import Config
from greta.llm.tokenizer import Tokenizer

_TABLES = ("token_embd.weight", "output.weight", "output_norm.weight")


class Stored(NamedTuple):
    """A tensor, as a view of the mapped file."""

    name: str  # as the file has it
    values: Array | Blocks


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    name: str
    config: Config
    tensors: Mapping[str, Stored]  # by GGUF's names
    tokenizer: Tokenizer | None = None
    stop_tokens: frozenset[int] = frozenset()
    sampling: Mapping[str, float] = field(default_factory=dict)  # what it recommends
    files: tuple[Path, ...] = ()  # all that determine its results
    unlisted_biases: bool = False  # Projections have a bias wherever the files hold one.
    spell: Callable[[str], str] = str  # what the files would call a tensor that they lack
    mappings: tuple[mmap.mmap, ...] = ()
    # Reads the MTP head's own tensors, named as those of a model of one layer.
    mtp_tensors: Callable[[], Mapping[str, Stored]] = dict

    def mtp_head(self) -> "Checkpoint | None":
        """The MTP head as a checkpoint, if there is one. It shares this model's embeddings and LM
        head, and the final norm unless it has its own."""
        if not (self.config.mtp_layer and self.config.generates) or not (own := self.mtp_tensors()):
            return None
        tables = {n: self.tensors[n] for n in _TABLES if n in self.tensors}
        name, config = f"the MTP head of {self.name}", self.config.mtp_head()
        return replace(self, name=name, config=config, tensors={**tables, **own}, spell=str)

    def release_pages(self) -> None:
        """Drop the mapped files' pages from this process's memory. They can be read again."""
        for mapping in self.mappings:
            host.release_pages(mapping)
