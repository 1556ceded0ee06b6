"""Which of the files in a folder, or in a repository, make up one model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from greta.errors import ModelError

INDEX = "model.safetensors.index.json"
DESCRIPTION = (
    "config.json",
    "generation_config.json",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
)
LATER = {"added_tokens.json"}  # Locks and receipts from the first release do not list these.
# An embedding model's files. Locks and receipts cover only generation, and do not list them.
MODULES, POOLING = "modules.json", "1_Pooling/config.json"
USUAL_QUANT = "Q4_K_M"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)", re.DOTALL)
# What GGUF repositories hold beside their models: vision towers, statistics, and heads for drafts.
_COMPANION = re.compile("mmproj|^imatrix|^(mtp|dflash|dspark|eagle3)-", re.I)
_OTHER_WEIGHTS = re.compile(r"adapter_model|diffusion_pytorch_model|pytorch_lora|optimizer")
_EXPORT = "export; use the model that it was made from"
# Folders without a usable model, each recognised by the name of a typical file.
_OTHER_KINDS = {
    r"adapter_(config\.json|model\..*)": "is a LoRA adapter; merge it into its base model first",
    r"model_index\.json|diffusion_pytorch_model.*": "is a diffusion model, not a language model",
    r"(onnx/)?[^/]*\.onnx": f"holds an ONNX {_EXPORT}",
    r"openvino_model\.xml": f"holds an OpenVINO {_EXPORT}",
    r"[^/]*\.(mlpackage|mlmodelc)(/.*)?": f"holds a Core ML {_EXPORT}",
    r"blobs/sha256-\w+": "is Ollama's store; name the model's own file in blobs, a GGUF file",
    r"params\.json": "is in its maker's own format; use its version for transformers, or as GGUF",
    r"(?i)[^/]*mmproj[^/]*\.gguf": "holds only a vision tower; download the model's own file too",
}


def choose(where: str, listed: Collection[str], quant: str | None) -> list[str]:
    """The config, tokenizer and safetensors files; or else the GGUF file, chosen by `quant`.

    The result includes every shard of a numbered set, even those that are not listed.
    """
    # Hidden files include the ._name twins that macOS leaves on other systems' disks.
    names = sorted(n for n in listed if "/." not in f"/{n}")
    ggufs = [name for name in names if _is_gguf_model(name)]
    shards = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    shards = [name for name in shards if not _OTHER_WEIGHTS.match(name)]
    if quant is None and "config.json" in names and shards:
        # Mistral ships a second copy, consolidated.safetensors, with other names inside.
        usual = [name for name in shards if re.fullmatch(r"model([-.].*)?\.safetensors", name)]
        weights = ["model.safetensors"] if "model.safetensors" in shards else usual or shards
        every_part = {part for name in weights for part in parts(name)}
        return [name for name in DESCRIPTION if name in names] + sorted(every_part)
    if not ggufs:
        raise ModelError(f"{where} {_lack(names, quant)}")
    return parts(_one_gguf(where, ggufs, quant))


def parts(name: str) -> list[str]:
    """Every file of the set that one such as name-00002-of-00003.gguf belongs to."""
    if not (split := _PART.fullmatch(name)) or not 0 < int(split[2]) <= int(split[3]):
        return [name]
    return [f"{split[1]}-{i + 1:05}-of-{split[3]}{split[4]}" for i in range(int(split[3]))]


def _is_gguf_model(name: str) -> bool:
    return name.lower().endswith(".gguf") and not _COMPANION.search(PurePosixPath(name).name)


def _one_gguf(where: str, ggufs: list[str], quant: str | None) -> str:
    # A model that is there both whole and in parts counts once, and the whole file wins.
    models = {_PART.sub(r"\1\4", name): name for name in sorted(ggufs, key=len, reverse=True)}
    if quant is None and len(models) == 1:
        return next(iter(models.values()))
    wanted = quant or USUAL_QUANT
    tagged = re.compile(rf"(^|[-_./]){re.escape(wanted)}([-.]|$)", re.I)
    found = [name for name in ggufs if name == wanted] or [
        name for model, name in models.items() if tagged.search(model)
    ]
    if len(found) != 1:
        problem = f"no {quant}" if quant and not found else "several GGUF files"
        raise ModelError(
            f"{where} has {problem}; end its name with a colon and the quantisation or the name of "
            f"one of {', '.join(sorted(found or models))}"
        )
    return found[0]


def _lack(names: list[str], quant: str | None) -> str:
    if quant is not None:
        return f"has no GGUF file, so no {quant}; leave out ':{quant}', or name a GGUF repository"
    for pattern, kind in _OTHER_KINDS.items():
        if any(re.fullmatch(pattern, name) for name in names):
            return kind
    if any(name.endswith((".safetensors.index.json", ".part", ".crdownload")) for name in names):
        return "lacks its weights or config.json; finish the download"
    if "config.json" in names:
        return "has no safetensors or GGUF file, and greta never reads pickled weights; convert it"
    if inner := [name.rpartition("/")[0] for name in names if name.endswith("/config.json")]:
        return f"has no config.json, but its folder {inner[0]} has; name that one"
    return "has neither config.json with safetensors, nor a GGUF file"
