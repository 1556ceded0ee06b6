"""GGUF files made at test time, as llama.cpp's converter makes them, and llama.cpp's programs."""

import json
import math
import shutil
import subprocess

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.devices import needs

ARCHITECTURES = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], "llama"),
    **{name: name for name in ["qwen2", "qwen3", "phi3", "gpt2", "smollm3", "granite"]},
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "olmo3": "olmo2",
    "ministral3": "mistral3",
}
PERMUTED = ("llama", "smollm3", "granite", "mistral3")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def write(path, metadata, tensors, types=lambda name: "F32", **options):
    """None leaves an option out. `types` gives each matrix's, which the package must encode."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else kind
            writer.add_key_value(key, value, kind)
    for name, values in tensors.items():
        if isinstance(values, tuple):  # bytes, and their type
            data, kind = values[0], gguf.GGMLQuantizationType[values[1]]
        else:
            exact = values.ndim == 1 or "gate_inp" in name or "position" in name
            kind = gguf.GGMLQuantizationType["F32" if exact else types(name)]
            data = gguf.quantize(np.ascontiguousarray(values, np.float32), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(folder, pre="gpt-2"):
    """The metadata and the tensors, by the names in the `gguf` package's own table."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    options, factors = _options(config)
    metadata = {f"{architecture}.{key}": value for key, value in options.items()}
    metadata |= {"general.architecture": architecture, **vocabulary(folder, config.vocab_size, pre)}
    return metadata, _tensors(folder, config, architecture) | factors


def vocabulary(folder, size, pre):
    definition = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    ids, merges = definition["model"]["vocab"], definition["model"]["merges"]
    added = {token["id"]: token for token in definition["added_tokens"]}
    ids |= {token["content"]: i for i, token in added.items()}
    if not merges:  # A file must have one. No text holds this byte.
        merges, ids["ÿÿ"] = ["ÿ ÿ"], len(ids)
    spellings = {i: spelling for spelling, i in ids.items()}
    types = dict.fromkeys(spellings, NORMAL)
    types |= {i: CONTROL if token["special"] else USER_DEFINED for i, token in added.items()}
    ends = {role: settings.get(f"{role}_token", "<|endoftext|>") for role in ("bos", "eos")}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [spellings.get(i, f"[PAD{i}]") for i in range(size)],
        "tokenizer.ggml.token_type": [types.get(i, UNUSED) for i in range(size)],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.add_bos_token": "Template" in str(definition["post_processor"]),
        "tokenizer.chat_template": settings.get("chat_template"),
        **{
            f"tokenizer.ggml.{role}_token_id": ids[end if isinstance(end, str) else end["content"]]
            for role, end in ends.items()
        },
    }


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _options(config):
    get = config.to_dict().get
    options = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": get("intermediate_size", 4 * config.hidden_size),
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": get("num_key_value_heads"),
        "attention.key_length": get("head_dim"),
        "attention.value_length": get("head_dim"),
        "attention.layer_norm_rms_epsilon": get("rms_norm_eps"),
        "attention.layer_norm_epsilon": get("layer_norm_epsilon"),
        "attention.sliding_window": get("sliding_window"),
        "expert_count": getattr(config, "num_local_experts", get("num_experts")),
        "expert_used_count": get("num_experts_per_tok"),
        "expert_feed_forward_length": get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": get("shared_expert_intermediate_size"),
        "attention.scale": get("attention_multiplier"),
        "embedding_scale": get("embedding_multiplier"),
        "residual_scale": get("residual_multiplier"),
        "logit_scale": get("logits_scaling"),
    }
    if config.model_type == "olmo3":
        slides = [kind == "sliding_attention" for kind in config.layer_types]
        options["attention.sliding_window_pattern"] = slides
    if not (rope := get("rope_parameters")):
        return options, {}
    options["rope.freq_base_swa"] = rope.get("sliding_attention", {}).get("rope_theta")
    rope = rope.get("full_attention", rope)
    kind, dim = rope["rope_type"], int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    original = rope.get("original_max_position_embeddings")
    options |= {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": dim}
    factors = {}
    if kind == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        plain = rope["rope_theta"] ** -(np.arange(0, dim, 2) / dim)
        factors["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](config)[0].numpy()
    elif kind == "longrope":
        stretch = config.max_position_embeddings / original
        options["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch, original))
        options["rope.scaling.original_context_length"] = original
        for length in ("short", "long"):
            factors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"])
    elif kind != "default":
        options["rope.scaling.type"], options["rope.scaling.factor"] = kind, rope["factor"]
        options["rope.scaling.original_context_length"] = original
        options["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
        options["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    return options, factors


def _tensors(folder, config, architecture):
    (known,) = (a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    found = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    for first in [name for name in found if ".experts.0." in name]:
        each = (first.replace(".experts.0.", f".experts.{e}.") for e in range(config.num_experts))
        stacked = first.replace(".experts.0.", ".experts.")
        if "block_sparse_moe" in first:  # The table knows Mixtral's by their first names.
            stacked = stacked.removeprefix("model.").replace("block_sparse_moe", "feed_forward")
        found[stacked] = np.stack([found.pop(name) for name in each])
    tensors = {}
    for name, values in found.items():
        if name.endswith(".attn.bias"):  # GPT-2's mask
            continue
        usual, values = names.get_name(name, (".weight", ".bias")), values.astype(np.float32)
        if architecture == "gpt2" and usual.startswith("blk."):
            values = values.T
        if architecture == "gemma3" and "norm" in usual:
            values = values + 1
        if architecture in PERMUTED and ("attn_q." in usual or "attn_k." in usual):
            halves = values.reshape(-1, 2, _head_dim(config) // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[usual] = values
    return tensors


def llama_cpp(program, *arguments):
    if not shutil.which(program):
        needs("llama.cpp's programs on PATH (conda-forge's llama.cpp)")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def quantize(source, recipe):
    target = source.with_name(f"{source.stem}-{recipe}.gguf")
    llama_cpp("llama-quantize", source, target, recipe, 2)
    return target


def llama_cpp_logits(path, text, context, *options):
    """The ids that llama.cpp gives a text, and its logits for them, on the CPU."""
    output = path.with_suffix(".results")
    sizes = ["-c", context, "-b", context, "-t", 2, "-ngl", 0, *options]
    llama_cpp("llama-results", "-m", path, "-p", text, "--no-escape", "-o", output, *sizes)
    found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    output.unlink()
    ids = found["tokens"].ravel().tolist()
    return ids, found["logits"].reshape(len(ids), -1)
