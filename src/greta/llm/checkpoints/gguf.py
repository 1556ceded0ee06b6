"""A model in one GGUF file, or in numbered parts."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from greta.errors import ModelError
from greta.llm.checkpoints import gguf_file, gguf_tokenizer, usage
from greta.llm.checkpoints.base import Checkpoint, Stored
from greta.llm.checkpoints.gguf_options import FACTORS, describe
from greta.llm.files import map_file
from greta.llm.settings import Settings
from greta.llm.sources import Source


def read(source: Source) -> Checkpoint:
    first = source.files[0]
    mappings = {path: map_file(path) for path in source.files}
    parts = {path: gguf_file.read(path, mapping) for path, mapping in mappings.items()}
    _check_parts(parts)
    metadata = Settings(str(first), parts[first].metadata)
    tensors = {
        name: Stored(name, values)
        for part in parts.values()
        for name, values in part.tensors.items()
        if not name.startswith(("v.", "mm."))  # a vision tower
    }
    config = usage.with_pooling(
        describe(metadata, tensors), usage.gguf_pooling(metadata), str(first)
    )
    config = usage.with_suppressed(config, metadata.get("tokenizer.ggml.suppress_tokens"))
    tokenizer = gguf_tokenizer.read(metadata)
    return Checkpoint(
        name=source.name,
        config=usage.with_head_if_any(config, tensors),
        tensors={name: stored for name, stored in tensors.items() if name not in FACTORS.values()},
        tokenizer=tokenizer,
        stop_tokens=gguf_tokenizer.stop_tokens(metadata, tokenizer),
        sampling=usage.gguf_sampling(metadata),
        files=source.files,
        unlisted_biases=True,
        mappings=tuple(mappings.values()),
        mtp_tensors=partial(_mtp_tensors, tensors, len(config.layers)),
    )


def _mtp_tensors(tensors: Mapping[str, Stored], layers: int) -> dict[str, Stored]:
    """The head is one more layer, with its other tensors under "nextn."."""
    found = {}
    for name, stored in tensors.items():
        if (own := name.removeprefix(f"blk.{layers}.")) != name:
            own = own.replace("nextn.shared_head_norm", "output_norm")
            found[own if own.startswith(("nextn.", "output_norm")) else f"blk.0.{own}"] = stored
    return found


def _check_parts(parts: Mapping[Path, gguf_file.Contents]) -> None:
    for index, (path, (metadata, _)) in enumerate(parts.items()):
        number, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise ModelError(
                f"{path} is one of {count!r:.20} parts, but not in its place; keep all in one "
                "folder, under names that end like -00001-of-00002.gguf"
            )
