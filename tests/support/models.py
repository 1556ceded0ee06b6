"""Small random checkpoints, made with transformers, and comparisons against it."""

import contextlib
import copy
import json
import os

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

REAL = os.environ.get("GRETA_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
BOS, EOS = 256, 257
TINY = dict(
    vocab_size=300,
    hidden_size=96,
    intermediate_size=200,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    max_position_embeddings=512,
    initializer_range=0.1,
    bos_token_id=BOS,
    eos_token_id=EOS,
)
SMOLLM2_360M = dict(
    vocab_size=49152,
    hidden_size=960,
    intermediate_size=2560,
    num_hidden_layers=32,
    num_attention_heads=15,
    num_key_value_heads=5,
    head_dim=64,
    max_position_embeddings=8192,
    initializer_range=0.03,
    rope_theta=1e5,
    rms_norm_eps=1e-5,
    tie_word_embeddings=True,
)


def save_random(folder, dtype="bfloat16", shard="10GB", family="llama", **changes):
    """With a tokenizer of one token a byte. None drops an option. Returns the model in float32."""
    torch.manual_seed(0)
    options = {k: v for k, v in copy.deepcopy(TINY | changes).items() if v is not None}
    config = transformers.AutoConfig.for_model(family, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize_vectors(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load(folder)


@torch.no_grad()
def randomize_vectors(model):
    """Norms, biases and scales start as constants, which hide mix-ups. Some are buffers."""
    for name, values in model.state_dict().items():
        if values.is_floating_point() and (values.ndim == 1 or name.endswith("_bias")):
            values += 0.2 * torch.randn_like(values)
        if name.endswith("A_log"):  # Some heads are to remember over several chunks.
            values -= torch.linspace(0, 7, len(values))
        if name.endswith("gate_up_proj_bias"):  # Some of gpt-oss's inputs are to reach its limit.
            values *= 20


def load(model, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


class _SumsInFloat32(torch.overrides.TorchFunctionMode):
    """PyTorch multiplies bfloat16 that way too, but very slowly on a CPU without AVX-512."""

    def __torch_function__(self, function, types, given=(), named=None):
        if function is torch.nn.functional.linear and given[0].dtype == torch.bfloat16:
            return function(*(x if x is None else x.float() for x in given)).bfloat16()
        return function(*given, **named or {})


def logits(model, ids):
    widened = model.dtype == torch.bfloat16 and model.device.type == "cpu"
    with torch.no_grad(), _SumsInFloat32() if widened else contextlib.nullcontext():
        return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu().numpy()


def log_softmax(x):
    return torch.log_softmax(torch.from_numpy(x).double(), dim=-1).numpy()


def mean_kl(reference, other):
    total = 0.0
    for start in range(0, len(reference), 128):
        p, q = (log_softmax(x[start : start + 128]) for x in (reference, other))
        total += (np.exp(p) * (p - q)).sum()
    return total / len(reference)


def edit_json(path, **changes):
    """None removes a key."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in merged.items() if v is not None}))


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def assert_decoding_matches(llm, reference, tolerance, prompt=50, tokens=40):
    ids = random_ids(prompt)
    options = dict(max_tokens=tokens, temperature=1, logprobs=True, ignore_eos=True)
    (answer,) = llm.generate([ids], **options)
    scores = log_softmax(logits(reference, ids + answer.token_ids[:-1]))[prompt - 1 :]
    expected = scores[range(tokens), answer.token_ids]
    np.testing.assert_allclose(answer.logprobs, expected, atol=tolerance)


def random_ids(count, seed=0, vocabulary=256):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()
