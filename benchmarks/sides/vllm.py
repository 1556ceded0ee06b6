"""vLLM 0.26, with random weights in the model's shape. It has no results to check.

This process only sends requests. vLLM forks its engine, which it can do while CUDA is untouched.
"""

import json
import math
import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import shapes
from benchmarks.models import Model
from benchmarks.sides import generating
from benchmarks.sides.base import Setup
from benchmarks.sides.generating import SEQUENCES_UNDER_LOAD, Generating, Tokens
from benchmarks.works import Trial
from greta.config import cache_directory

# The minimum size of the context and the cache. A fixed size lets different rows share compiled
# code.
_LEAST_TOKENS = 16640
_WORKING_BYTES = 4 << 30  # its CUDA context, its graphs, and the activations of its largest step
_MOST_EXCESS = 1.15  # the limit on actual over expected weight bytes. Scales and norms add 2%.
_FP8_DEVIATION, _INT4_DEVIATION = 56, 4.6  # of the codes


class _Format(NamedTuple):
    """Only the layers' matrices are quantised. The embedding and the head keep 16 bits."""

    name: str
    bits: int
    dtype: str = "bfloat16"
    quantization: str | None = None  # applied as it loads
    checkpoint: dict[str, Any] | None = None  # what a quantised checkpoint's config would say


_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    # Without this list, vLLM looks for the quantised modules in weight files, and there are none.
    "modules_in_block_to_quantize": [
        *(f"self_attn.{part}_proj" for part in "qkvo"),
        *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
    ],
}
_PEERS = {
    "bf16": _Format("bf16", 16),
    "q4_k_m": _Format("GPTQ int4", 4, "float16", checkpoint=_GPTQ),
    "fp8": _Format("FP8", 8, quantization="fp8"),
}


class WorkerExtension:
    """vLLM mixes this into the worker that holds the model, in the engine's process."""

    def benchmark_weight_bytes(self: Any) -> int:
        return sum(p.numel() * p.element_size() for p in self.get_model().parameters())

    def benchmark_randomise(self: Any, deviation: float) -> None:
        """Give the weights the spread of greta's, in place.

        vLLM's dummy weights leave integer codes unset, and are so small that float16 activations
        underflow. A card draws less power on zeros, and so runs faster at its power limit.
        """
        for name, parameter in self.get_model().named_parameters():
            _randomise(name, parameter.data, deviation)


@torch.inference_mode()
def _randomise(name: str, values: torch.Tensor, deviation: float) -> None:
    match name.rpartition(".")[2]:
        case "weight" if values.ndim == 1:  # a norm's
            values.fill_(1)
        case "weight" if values.dtype.itemsize == 1:
            drawn = torch.randn(values.shape, dtype=torch.float16, device=values.device)
            values.copy_(drawn.clamp_(-4, 4).mul_(_FP8_DEVIATION))
        case "weight":
            values.normal_(0, deviation)
        case "weight_scale":
            values.fill_(deviation / _FP8_DEVIATION)
        case "qweight":
            values.random_(-(2**31), 2**31)
        case "scales":
            values.fill_(deviation / _INT4_DEVIATION)


class Vllm(Generating):
    opens_gpu = False

    def __init__(self, setup: Setup, trials: Sequence[Trial]) -> None:
        super().__init__(setup, trials)
        if not find_spec("vllm"):
            raise RuntimeError("vLLM is not installed; install vllm 0.26, or --skip '*/vllm'")
        model = trials[0].work.model
        format, context = _peer(model), max(generating.context(trials), _LEAST_TOKENS)
        # Not in the scratch folder, which may forbid loading libraries and is new in each run.
        folder = cache_directory() / "benchmark-vllm" / model.name
        (checkpoint := folder / "model").mkdir(parents=True, exist_ok=True)
        (checkpoint / "config.json").write_text(json.dumps(_config(model.shape, format, context)))
        lacks_flashinfer = setup.kind == "cuda" and not find_spec("flashinfer")
        _set_environment(setup, folder, lacks_flashinfer)

        import vllm

        self._vllm = vllm
        self._llm = vllm.LLM(
            str(checkpoint),
            load_format="dummy",
            skip_tokenizer_init=True,
            quantization=format.quantization,
            max_model_len=context,
            max_num_seqs=SEQUENCES_UNDER_LOAD,
            # Given a cache size, vLLM does not measure free memory, which other processes change.
            # gpu_memory_utilization is then only the share that must be free at start-up.
            kv_cache_memory_bytes=_cache_bytes(trials),
            gpu_memory_utilization=0.05,
            attention_backend="FLASH_ATTN" if lacks_flashinfer else None,
            worker_extension_cls=f"{__name__}.{WorkerExtension.__name__}",
            use_tqdm_on_load=False,
        )
        (held,) = self._llm.collective_rpc(WorkerExtension.benchmark_weight_bytes.__name__)
        if held > _MOST_EXCESS * (expected := _weight_bytes(model)):
            raise RuntimeError(
                f"vLLM left weights unquantised: it holds {held:,} bytes of them, "
                f"and {format.name} takes about {expected:,}"
            )
        deviation = model.shape.hidden**-0.5
        self._llm.collective_rpc(WorkerExtension.benchmark_randomise.__name__, args=(deviation,))

    @staticmethod
    def memory(trials: Sequence[Trial]) -> int:
        return _WORKING_BYTES + _weight_bytes(trials[0].work.model) + _cache_bytes(trials)

    def prepare(self, trial: Trial) -> None:
        self.warm_up(trial.work)

    def generate(self, prompts: Tokens, tokens: int, **sampling: float) -> Tokens:
        options = self._vllm.SamplingParams(
            max_tokens=tokens, ignore_eos=True, detokenize=False, **{"temperature": 0, **sampling}
        )
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self._llm.generate(requests, options, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    def versions(self) -> dict[str, str]:
        return {"vLLM": self._vllm.__version__}


def _peer(model: Model) -> _Format:
    return _PEERS[model.quantize or model.format]


def _weight_bytes(model: Model) -> int:
    bits = _peer(model).bits
    return sum(
        math.prod(matrix.shape) * (bits if name.startswith("blk.") else 16) // 8
        for name, matrix in model.matrices.items()
    )


def _cache_bytes(trials: Sequence[Trial]) -> int:
    """vLLM reserves one block, and requires a whole context to fit in the others."""
    tokens = max(generating.cache_tokens(trials), _LEAST_TOKENS) + 256
    return tokens * trials[0].work.model.shape.token_bytes


def _config(shape: shapes.Shape, format: _Format, context: int) -> dict[str, Any]:
    if shape.family != shapes.LLAMA:
        raise ValueError(f"only Llama's shapes are described to vLLM, and {shape.name} is not one")
    (attention,) = shape.mixers
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": format.dtype,
        "vocab_size": shape.vocabulary,
        "tie_word_embeddings": shape.tied,
        "hidden_size": shape.hidden,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "intermediate_size": shape.feed_forward.width,
        "hidden_act": "silu",
        "max_position_embeddings": context,
        "rope_theta": shapes.ROPE_BASE,
        "rms_norm_eps": shapes.EPS,
    }
    return config | ({"quantization_config": format.checkpoint} if format.checkpoint else {})


def _set_environment(setup: Setup, folder: Path, lacks_flashinfer: bool) -> None:
    """vLLM reads some of this as it is imported. A team has a process of its own."""
    os.dup2(2, 1)  # It logs to standard output, where the results may go.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ |= {
        "VLLM_CACHE_ROOT": str(folder / "cache"),  # Engines that compile at once share nothing.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_USE_DEEP_GEMM": "0",  # It is for block-scaled FP8, which no row uses.
    }
    if lacks_flashinfer:
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    if index := setup.torch_device.index:  # vLLM takes the first card that it sees.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
