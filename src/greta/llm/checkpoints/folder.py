"""A Hugging Face checkpoint: config.json and safetensors."""

import re
from collections.abc import Callable
from pathlib import Path

from greta.dtypes import Array
from greta.intents.blocks import Blocks
from greta.llm.checkpoints import names, quantised, safetensors_file, usage
from greta.llm.checkpoints.base import Checkpoint, Stored
from greta.llm.checkpoints.folder_tokenizer import read_tokenizer
from greta.llm.config import Config
from greta.llm.families import FAMILIES, Family
from greta.llm.files import map_file, read_json
from greta.llm.settings import Settings
from greta.llm.sources import Source

_BY_TYPE = {name: family for family in FAMILIES for name in family.model_types}


def describe(folder: Path) -> tuple[Family, Config]:
    family, config = _described(folder)
    return family, usage.with_pooling(config, usage.folder_pooling(folder), str(folder))


def _described(folder: Path) -> tuple[Family, Config]:
    outer = _settings(folder / "config.json")
    quantised.read_scheme(outer)
    outer = outer.without(quantised.KEY)
    family = outer.choice("model_type", _BY_TYPE)
    if re.search(r"For(Sequence|Token|Question|Multiple)", str(outer.get("architectures"))):
        raise outer.wrong("architectures", "a model that generates or embeds text")
    if not (text := outer.section("text_config").without(quantised.KEY)).values:
        return family, family.read(outer)
    # A vision model's wrapper owns the head, and by default ties it.
    tied = outer.flag("tie_word_embeddings", True) or text.flag("tie_word_embeddings")
    text = text.without("tie_word_embeddings").over({**outer.values, "tie_word_embeddings": tied})
    family = text.choice("model_type", _BY_TYPE)
    return family, family.read(text)


def read(source: Source) -> Checkpoint:
    folder = source.files[0].parent
    family, config = describe(folder)
    mappings = {path: map_file(path) for path in source.files if path.suffix == ".safetensors"}

    def stored(wanted: Callable[[str], bool]) -> dict[str, Array | Blocks]:
        found: dict[str, Array] = {}
        for path, mapping in mappings.items():
            for name, values in safetensors_file.read(path, mapping, wanted).items():
                if name in found:
                    raise names.repeated(folder, name)
                found[name] = values
        scheme = quantised.read_scheme(_settings(folder / "config.json"))
        return quantised.assemble(found, scheme, folder)

    def mtp_tensors() -> dict[str, Stored]:
        own = {names.within_head(name): x for name, x in stored(names.is_of_head).items()}
        found, _ = names.as_usual(family, own, folder)
        return quantised.without_idle_biases(found, config.mtp_head())

    tensors, spell = names.as_usual(family, stored(names.is_weight), folder)
    tensors = quantised.without_idle_biases(tensors, config)

    tokenizer = read_tokenizer(folder)
    stops = {tokenizer.end_token} if tokenizer and tokenizer.end_token is not None else set()
    outer, generation = (_settings(folder / f"{x}.json") for x in ("config", "generation_config"))
    for settings in (outer, outer.section("text_config"), generation):
        stops |= _stop_tokens(settings)
    config = usage.with_suppressed(config, generation.get("suppress_tokens"))
    return Checkpoint(
        name=source.name,
        config=usage.with_head_if_any(config, tensors),
        tensors=tensors,
        tokenizer=tokenizer,
        stop_tokens=frozenset(stops),
        sampling=usage.folder_sampling(folder),
        files=source.files,
        spell=spell,
        mappings=tuple(mappings.values()),
        mtp_tensors=mtp_tensors,
    )


def _settings(path: Path) -> Settings:
    return Settings(str(path), read_json(path))


def _stop_tokens(settings: Settings) -> set[int]:
    given = settings.get("eos_token_id", [])
    tokens = given if isinstance(given, list) else [given]
    if not all(isinstance(token, int | float) and token % 1 == 0 for token in tokens):
        raise settings.wrong("eos_token_id", "a token id, or a list of them")
    return set(map(int, tokens))
