"""From a Hugging Face checkpoint's tensors to GGUF's names and conventions."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from greta.dtypes import Array
from greta.errors import ModelError
from greta.intents.blocks import Blocks
from greta.llm.checkpoints.base import Stored
from greta.llm.families import Family

# What the model's class, a vision model's wrapper, torch.compile and DDP put before a name.
_PREFIX = re.compile(r"((model|transformer|bert|language_model|_orig_mod|module)\.)*")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_OFFSET_NORM = re.compile(r"(?<!ssm_)norm\.weight$")
_WHOLE = (".bias", ".scale")
# Constants that older versions of transformers saved, towers for images and sound, and MTP heads.
_NO_WEIGHTS = re.compile(
    r"\.(inv_freq|attn\.bias|masked_bias|position_ids)$"
    r"|^(vision_|visual\.|audio_|embed_vision|embed_audio|multi_modal_proj|mm_projector|mtp\.)"
)


def is_weight(name: str) -> bool:
    return not _NO_WEIGHTS.search(_bare(name))


def is_of_head(name: str) -> bool:
    return _bare(name).startswith("mtp.")


def within_head(name: str) -> str:
    return _bare(name).removeprefix("mtp.")


def as_usual(
    family: Family, stored: Mapping[str, Array | Blocks], folder: Path
) -> tuple[dict[str, Stored], Callable[[str], str]]:
    """The tensors by GGUF's names, and a function that maps such a name back, for errors."""
    tensors: dict[str, Stored] = {}
    prefix = ""
    for name, values in stored.items():
        usual = _usual_name(family, name)
        if usual in tensors:
            raise repeated(folder, name)
        if isinstance(values, np.ndarray):
            if family.norm_offset and _OFFSET_NORM.search(usual) and values.ndim == 1:
                values = values.astype(np.float32) + np.float32(family.norm_offset)
            if family.transposed and re.search(family.transposed, usual) and values.ndim > 1:
                values = values.swapaxes(-1, -2)
        tensors[usual] = Stored(name, values)
        prefix = name.removesuffix(_bare(name)) if usual.startswith("blk.") else prefix
    return tensors, partial(_own_name, family, prefix)


def repeated(folder: Path, name: str) -> ModelError:
    return ModelError(
        f"{folder} repeats the tensor {name!r}, so it holds several models; keep the files of one"
    )


def _bare(name: str) -> str:
    return _PREFIX.sub("", name, count=1)


def _usual_name(family: Family, name: str) -> str:
    """The GGUF name. An unknown name is kept, except that its layer prefix becomes "blk."."""
    bare = _bare(name)
    stem, kind = bare.rsplit(".", 1) if bare.endswith((".weight", ".bias")) else (bare, "weight")
    usual = family.names.get(_NUMBER.sub("*", stem))
    if usual is None or "*" in stem:
        return re.sub(r"^(layers|h|encoder\.layer)\.", "blk.", bare)
    usual = usual.replace("*", "{}").format(*_NUMBER.findall(stem))
    return usual if usual.endswith(_WHOLE) else f"{usual}.{kind}"


def _own_name(family: Family, prefix: str, usual: str) -> str:
    pattern, _, kind = _NUMBER.sub("*", usual).rpartition(".")
    for own in (own for own, meant in family.names.items() if meant == pattern):
        stem = own.replace("*", "{}").format(*_NUMBER.findall(usual))
        return f"{'' if pattern == 'output' else prefix}{stem}.{kind}"
    return usual
