"""Small models that are the same on every host, and their runs in the NumPy reference."""

import hashlib

import numpy as np

import greta
from greta.intents import Attention, ExpertLinear, Linear, Norm, RoPE, blocks, quantisers
from greta.intents.formats import FORMATS
from greta.intents.portable import experts, ops
from greta.llm.checkpoints.base import Checkpoint, Stored
from greta.llm.families.llama import LLAMA
from greta.llm.families.qwen import QWEN2_MOE
from greta.llm.layers import Experts
from greta.llm.settings import Settings

SETTINGS = dict(
    vocab_size=100,
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    max_position_embeddings=128,
    rope_scaling=dict(rope_type="yarn", factor=2, original_max_position_embeddings=64),
)
# Without biases, all but its experts takes the Llama's kernels, which are slow to compile.
SPARSE = dict(
    num_experts=6,
    num_experts_per_tok=3,
    moe_intermediate_size=96,
    shared_expert_intermediate_size=256,
    qkv_bias=False,
)
# The format of most matrices, and of the others.
RECIPES = {
    "bf16": ("bf16", {}),
    "quantised": ("q4_0", {"blk.0.ffn_down": "q4_k", "blk.1.ffn_down": "q6_k", "output": "q8_0"}),
    "experts": ("bf16", {f"blk.{i}.ffn_{x}_exps": "q4_0" for i in (0, 1) for x in ("gate", "up")}),
}
PROMPT = [(7 * i * i + 3) % 100 for i in range(12)]
SAMPLING = dict(temperature=0.9, top_k=40, top_p=0.95, min_p=0.01, seed=9)
TOKENS = 4
DIGESTS = {
    "bf16": "9b9174bc4b23c094194570a0e92f491876efdeb6fdbdfd64dde5b61af529c37e",
    "quantised": "edfabc4c4b36885efccd0df0752d522d77613f1947c440bebb2e3dff4dca63f3",
    "experts": "9591c1da9df8480aac38bd698c035adc40cc0991348d9a050162082ec93330d4",
}


def noise(name, count, dtype):
    """NumPy's generators may change between versions."""
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(size), dtype)


def _tensor(name, format, shape):
    entry, count = FORMATS[format], int(np.prod(shape))
    if len(shape) == 1:
        return noise(name, count, "<i2") * np.float32(2**-17) + 1
    if entry.dtype is not None:
        return (noise(name, count, "<i2") * np.float32(2**-17)).astype(entry.dtype).reshape(shape)
    count //= entry.block
    fields = {
        field: noise(name + field, count * size, "u1").reshape(count, size)
        for field, size in entry.stored.items()
    }
    step = 2.0 ** -(16 + sum(entry.planes) + entry.factor_bits)
    scales = noise(name, count * (1 + entry.offsets), "<i2") * step
    fields["scales"] = scales.astype(np.float16).view(np.uint8).reshape(count, -1)
    return greta.Blocks(format, np.hstack(list(fields.values())), shape)


def checkpoint(recipe):
    family, settings = (QWEN2_MOE, SETTINGS | SPARSE) if recipe == "experts" else (LLAMA, SETTINGS)
    config, (usual, others) = family.read(Settings(recipe, settings)), RECIPES[recipe]
    tensors = {
        f"{name}.weight": Stored(name, _tensor(name, others.get(name, usual), shape))
        for name, shape in ((k.removesuffix(".weight"), v) for k, v in config.shapes().items())
    }
    return Checkpoint(name=recipe, config=config, tensors=tensors)


def encoded(matrix):
    if isinstance(matrix, greta.Blocks):
        return blocks.split(FORMATS[matrix.format], matrix.data)
    format = greta.intents.formats.resolve(matrix.dtype)
    return blocks.split(format, quantisers.encode(format, matrix))


def reference_logits(model, ids):
    c, positions = model.config, np.arange(len(ids))
    given = {name.removesuffix(".weight"): x.values for name, x in model.tensors.items()}
    table = given["token_embd"]
    cache = np.float16 if isinstance(table, greta.Blocks) else table.dtype

    def linear(x, name, activation=None, **more):
        intent = Linear(in_features=x.shape[1], out_features=1, activation=activation)
        return ops.linear(intent, x, encoded(given[name]), **more)

    def norm(x, name):
        return ops.norm(Norm(dim=c.hidden, eps=c.output_norm.eps), x, given[name])

    def dense(x, at, suffix, activation, **more):
        up = encoded(given[f"{at}ffn_up{suffix}"])
        wide = linear(x, f"{at}ffn_gate{suffix}", activation, up=up)
        return linear(wide, f"{at}ffn_down{suffix}", **more)

    def each(x, choices, names, activation=None):
        count, rows, depth = given[names[0]].shape
        sizes = dict(experts=count, top_k=choices.shape[1], out_features=rows, in_features=depth)
        stacks = ([encoded(given[name][e]) for e in range(count)] for name in names)
        return experts.expert_linear(
            ExpertLinear(**sizes, activation=activation), x, choices, *stacks
        )

    def sparse(x, at, block, residual):
        router, gate = (given[f"{at}ffn_gate_inp{suffix}"] for suffix in ("", "_shexp"))
        whole = encoded(np.vstack([router, gate]).astype(np.float32))
        logits = ops.linear(Linear(in_features=c.hidden, out_features=1), x, whole)
        shared = experts.add_shared(
            dense(x, at, "_shexp", block.activation), logits[:, -1:], residual
        )
        choices, shares = experts.route(block.routing, logits[:, :-1])
        wide = each(
            x[:, None], choices, [at + "ffn_gate_exps", at + "ffn_up_exps"], block.activation
        )
        return experts.mix(each(wide, choices, [at + "ffn_down_exps"]), shares, shared)

    x = encoded(table).decode()[ids]
    for index, (a, mlp, _) in enumerate(c.layers):
        at, rope = f"blk.{index}.", a.rope
        normed = norm(x, at + "attn_norm")
        q, k, v = (
            linear(normed, f"{at}attn_{name}").reshape(len(x), -1, a.head_dim).swapaxes(0, 1)
            for name in "qkv"
        )
        turn = RoPE(head_dim=a.head_dim, frequencies=rope.frequencies, scale=rope.scale)
        q, k = (ops.rope(turn, y, positions) for y in (q, k))
        attend = Attention(heads=a.heads, kv_heads=a.kv_heads, head_dim=a.head_dim, causal=True)
        mixed = ops.attention(attend, q, k.astype(cache), v.astype(cache))
        x = linear(mixed.swapaxes(0, 1).reshape(len(x), -1), at + "attn_output", residual=x)
        normed = norm(x, at + "ffn_norm")
        if isinstance(mlp, Experts):
            x = sparse(normed, at, mlp, residual=x)
        else:
            x = dense(normed, at, "", mlp.activation, residual=x)
    return linear(norm(x, "output_norm"), "output")


def _digest(logits, tokens, logprobs):
    parts = (logits.astype("<f4"), np.array(tokens, "<i4"), np.array(logprobs, "<f4"))
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def reference_digest(recipe):
    """Of the prompt's logits, the tokens that are drawn after it, and their log probabilities."""
    model, ids, logprobs = checkpoint(recipe), list(PROMPT), []
    for _ in range(TOKENS):
        logits = reference_logits(model, ids)
        ids.append(ops.sample(logits[-1], **SAMPLING, position=len(ids)))
        logprobs.append(ops.log_probabilities(logits[-1])[ids[-1]])
    return _digest(logits[: len(PROMPT)], ids[len(PROMPT) :], logprobs)


def digest(recipe, device, **placement):
    with greta.LLM(
        checkpoint(recipe), device, numerics="portable", max_batch=1, **placement
    ) as llm:
        options = dict(max_tokens=TOKENS, logprobs=True, ignore_eos=True)
        (answer,) = llm.generate([PROMPT], **options, **SAMPLING)
        return _digest(llm.logits(PROMPT), answer.token_ids, answer.logprobs)
