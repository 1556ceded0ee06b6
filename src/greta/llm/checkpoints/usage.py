"""What a checkpoint says of its own use: the sampling that it recommends, and its pooling."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from greta.errors import ModelError
from greta.llm import listing
from greta.llm.config import Config
from greta.llm.files import read_json, read_json_list
from greta.llm.pooling import Kind, Pooling
from greta.llm.settings import Settings

# For each option, under its name in greta and transformers: its GGUF name, and its range.
_SAMPLING = {
    "temperature": ("temp", 0, 100),
    "top_k": ("top_k", 0, 2**31 - 1),
    "top_p": ("top_p", 1e-6, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("penalty_repeat", 0.01, 100),
}
_MODES: dict[str, Kind] = {"mean": "mean", "max": "max", "cls": "cls", "lasttoken": "last"}
_OLDER_MODES = {"mean_tokens": "mean", "max_tokens": "max", "cls_token": "cls"}
_GGUF_MODES: dict[int, Kind] = {1: "mean", 2: "cls", 3: "last"}


def folder_sampling(folder: Path) -> dict[str, float]:
    given = read_json(folder / "generation_config.json")
    return {} if given.get("do_sample") is False else _usable(given)


def gguf_sampling(metadata: Settings) -> dict[str, float]:
    given = {name: metadata.get(f"general.sampling.{key}") for name, (key, *_) in _SAMPLING.items()}
    # The file has float32, in which 0.6 is 0.60000002.
    return {name: round(x, 6) for name, x in _usable(given).items()}


def _usable(given: dict[str, object]) -> dict[str, float]:
    """This is only advice, so a value out of range does not keep the model from loading."""
    return {
        name: int(value) if name == "top_k" else float(value)
        for name, (_, least, most) in _SAMPLING.items()
        if isinstance(value := given.get(name), int | float) and least <= value <= most
    }


def with_suppressed(config: Config, given: object) -> Config:
    tokens = given if isinstance(given, list) else []
    known = (token for token in tokens if type(token) is int and 0 <= token < config.vocabulary)
    return replace(config, suppressed=tuple(known))


def folder_pooling(folder: Path) -> Pooling | None:
    """From the files of sentence-transformers. None if they describe no pipeline that we run."""
    modules = [m for m in read_json_list(folder / listing.MODULES) if isinstance(m, dict)]
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return None
    given = read_json(folder / Path(str(modules[1].get("path"))).name / "config.json")
    flags = [key.removeprefix("pooling_mode_") for key in given if given[key] is True]
    modes = given.get("pooling_mode") or [
        _OLDER_MODES.get(flag, flag) for flag in flags if f"pooling_mode_{flag}" in given
    ]
    mode = str(modes[0] if isinstance(modes, list) and len(modes) == 1 else modes)
    return Pooling(_MODES[mode], normalize="Normalize" in kinds) if mode in _MODES else None


def gguf_pooling(metadata: Settings) -> Pooling | None:
    """The file does not say whether to normalise. llama.cpp does so by default."""
    mode = metadata.get(f"{metadata.get('general.architecture')}.pooling_type")
    return Pooling(_GGUF_MODES[mode], True) if mode in list(_GGUF_MODES) else None


def with_pooling(config: Config, pooling: Pooling | None, where: str) -> Config:
    if pooling is None and not config.generates:
        raise ModelError(
            f"{where} is an encoder, which greta runs only to embed, but it names no pooling of "
            f"mean, max, CLS or last token. A folder needs {listing.MODULES} and "
            f"{listing.POOLING}, with no module beyond Pooling and Normalize"
        )
    return replace(config, pooling=pooling)


def with_head_if_any(config: Config, tensors: Container[str]) -> Config:
    """An embedding model that derives from a decoder may have no LM head."""
    headless = config.pooling and not config.tied_embeddings and "output.weight" not in tensors
    return replace(config, generates=False) if headless else config
