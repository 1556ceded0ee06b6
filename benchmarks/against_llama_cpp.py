"""greta's 16-bit rates beside llama.cpp's, on the same shapes, in one run. Prints JSON.

    python benchmarks/against_llama_cpp.py --device cpu HuggingFaceTB/SmolLM2-360M-Instruct
    python benchmarks/against_llama_cpp.py --device vulkan --llama-bench PATH random:1b random:8b

The peer is the llama-cpp-python package, built for this machine, or a `llama-bench` program. It
gets random weights in each of --formats, and its best figure counts. Its figures leave out
sampling, and greta's include it.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from greta import dtypes
from greta.diagnostics.random_model import SHAPES
from greta.hardware.cpu import usable_cores
from greta.llm.checkpoint import open_checkpoint
from greta.llm.config import Config

PREFILL, DECODE = 512, 128
TYPES = {
    "f16": (dtypes.float16, gguf.GGMLQuantizationType.F16),
    "bf16": (dtypes.bfloat16, gguf.GGMLQuantizationType.BF16),
}


def tensor_shapes(c: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    yield "token_embd", (c.vocabulary, c.hidden)
    yield "output_norm", (c.hidden,)
    if not c.tied_embeddings:
        yield "output", (c.vocabulary, c.hidden)
    layer = {
        "attn_norm": (c.hidden,),
        "attn_q": (q, c.hidden),
        "attn_k": (kv, c.hidden),
        "attn_v": (kv, c.hidden),
        "attn_output": (c.hidden, q),
        "ffn_norm": (c.hidden,),
        "ffn_gate": (c.intermediate, c.hidden),
        "ffn_up": (c.intermediate, c.hidden),
        "ffn_down": (c.hidden, c.intermediate),
    }
    for index in range(c.layers):
        yield from ((f"blk.{index}.{name}", shape) for name, shape in layer.items())


def write_gguf(path: Path, c: Config, format: str) -> None:
    dtype, kind = TYPES[format]
    period = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(dtype)
    values = np.resize(period, c.vocabulary * c.hidden)
    writer = gguf.GGUFWriter(path, "llama")
    counts = {
        "vocab_size": c.vocabulary,
        "context_length": c.max_positions,
        "embedding_length": c.hidden,
        "feed_forward_length": c.intermediate,
        "block_count": c.layers,
        "attention.head_count": c.heads,
        "attention.head_count_kv": c.kv_heads,
        "rope.dimension_count": c.head_dim,
    }
    for key, count in counts.items():
        writer.add_uint32(f"llama.{key}", count)
    writer.add_layer_norm_rms_eps(c.norm_eps)
    writer.add_tokenizer_model("none")
    for name, shape in tensor_shapes(c):
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            matrix = values[: shape[0] * shape[1]].reshape(shape)
            writer.add_tensor(f"{name}.weight", matrix.view(np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_bench(program: str, path: Path, repeats: int) -> dict[str, float]:
    """The better of its two attention kernels."""
    sizes = ["-p", str(PREFILL), "-n", str(DECODE), "-r", str(repeats)]
    runs = output_of([program, "-m", str(path), "-ngl", "99", "-fa", "0,1", "-o", "json", *sizes])
    return {
        phase: max(statistics.median(run["samples_ts"]) for run in runs if run[count])
        for phase, count in (("prefill", "n_prompt"), ("decode", "n_gen"))
    }


def time_llama_cpp_python(path: Path, repeats: int) -> dict[str, float]:
    import llama_cpp as api

    api.llama_backend_init()
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    settings = api.llama_context_default_params()
    settings.n_ctx, settings.flash_attn_type = PREFILL, 1
    settings.n_threads = settings.n_threads_batch = usable_cores()
    context = api.llama_init_from_model(model, settings)

    def seconds(width: int, steps: int) -> float:
        api.llama_memory_clear(api.llama_get_memory(context), False)
        ids = (api.llama_token * width)(*range(width))
        start = time.perf_counter()
        for _ in range(steps):
            if api.llama_decode(context, api.llama_batch_get_one(ids, width)):
                raise SystemExit("llama_decode failed")
            api.llama_synchronize(context)
        return time.perf_counter() - start

    seconds(1, 4)
    rates = {
        phase: width * steps / statistics.median(seconds(width, steps) for _ in range(repeats))
        for phase, width, steps in (("prefill", PREFILL, 1), ("decode", 1, DECODE))
    }
    api.llama_free(context)
    api.llama_model_free(model)
    return rates


def output_of(command: list[str]) -> object:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def compare(model: str, options: argparse.Namespace) -> dict[str, object]:
    flags = ["--model", model, "--device", options.device, "--repeats", str(options.repeats)]
    ours = output_of([sys.executable, "-m", "greta.cli", "bench", "--json", *flags])
    config = Config.parse(SHAPES[model]) if model in SHAPES else open_checkpoint(model, None).config
    theirs = {}
    for format in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(path := Path(folder, "model.gguf"), config, format)
            if options.llama_bench:
                theirs[format] = time_llama_bench(options.llama_bench, path, options.repeats)
            else:
                theirs[format] = time_llama_cpp_python(path, options.repeats)
    ratios = {
        phase: ours[phase]["median"] / max(rates[phase] for rates in theirs.values())
        for phase in ("prefill", "decode")
    }
    return {"greta": ours, "llama.cpp": theirs, "ratio": ratios}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--llama-bench")
    parser.add_argument("--formats", type=lambda text: text.split(","), default=list(TYPES))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.models:
        print(json.dumps(compare(name, arguments)), flush=True)
