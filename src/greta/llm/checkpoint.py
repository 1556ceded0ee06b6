"""A model's files: its config, its weights by name, and its tokenizer."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from safetensors import SafetensorError, safe_open

from greta.dtypes import Array
from greta.errors import ModelError
from greta.llm.config import Config
from greta.llm.files import read_json
from greta.llm.folder_tokenizer import read_tokenizer
from greta.llm.sources import locate
from greta.llm.tokenizer import Tokenizer


@runtime_checkable
class Checkpoint(Protocol):
    name: str
    config: Config
    tokenizer: Tokenizer | None
    stop_tokens: frozenset[int]

    @property
    def names(self) -> Collection[str]: ...

    def tensor(self, name: str, *shape: int) -> Array:
        """Raises ModelError if it is absent, or has another shape."""


def open_checkpoint(model: str | os.PathLike[str], revision: str | None) -> "Safetensors":
    source = locate(model, revision, _read_config)
    return Safetensors(source.files[0].parent, source.name)


class Safetensors:
    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.config = _read_config(folder)
        self._files = _open_weights(folder)
        self.tokenizer = read_tokenizer(folder)
        stops = [self.tokenizer and self.tokenizer.end_token]
        for file in ("config.json", "generation_config.json"):
            listed = read_json(folder / file).get("eos_token_id")
            stops += listed if isinstance(listed, list) else [listed]
        self.stop_tokens = frozenset(token for token in stops if isinstance(token, int))

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    def tensor(self, name: str, *shape: int) -> Array:
        if name not in self._files:
            raise ModelError(
                f"{self.name} lacks the tensor {name}, which its config.json calls for"
            )
        entry = self._files[name].get_slice(name)
        if entry.get_dtype() not in ("F32", "F16", "BF16"):
            raise ModelError(
                f"{name} of {self.name} is {entry.get_dtype()}; greta reads F32, F16 and BF16"
            )
        if tuple(entry.get_shape()) != shape:
            raise ModelError(
                f"{name} of {self.name} has shape {tuple(entry.get_shape())}, but its config.json "
                f"calls for {shape}"
            )
        array: Array = self._files[name].get_tensor(name)
        return array


def _read_config(folder: Path) -> Config:
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has no config.json, so it is not a Hugging Face checkpoint")
    return Config.parse(read_json(folder / "config.json"))


def _open_weights(folder: Path) -> dict[str, Any]:
    """The open file of each tensor. Opening checks every extent against the file's size."""
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if isinstance(shards, dict):
        paths = sorted({folder / Path(str(shard)).name for shard in shards.values()})
    else:
        single = folder / "model.safetensors"
        paths = [single] if single.exists() else sorted(folder.glob("*.safetensors"))
    if not paths:
        raise ModelError(f"{folder} has no safetensors file; greta does not read pickled weights")
    files = {}
    for path in paths:
        try:
            file: Any = safe_open(path, framework="numpy")
        except (OSError, SafetensorError) as error:
            raise ModelError(
                f"{path} is missing, cut short or damaged ({error}); download it again"
            ) from None
        files.update(dict.fromkeys(file.keys(), file))
    return files
