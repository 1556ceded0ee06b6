"""The Slang kernels, compiled to SPIR-V on first use."""

from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import Checksum, Embedding, Norm, RoPE, RoPECache, Sample, Score, Steer
from greta.intents.portable.arithmetic import tidy
from greta.intents.products import UNPACKED
from greta.kernels import arguments, layouts, logits, objections
from greta.kernels import structs as shared
from greta.kernels.operands import dense, tiles
from greta.kernels.slang import attention, delta, elementwise, experts, portable, products, staging
from greta.kernels.slang.launch import THREADS, aligned, launch, numerics
from greta.kernels.slang.structs import WholeHeadRope
from greta.kernels.slang.tiling import SEARCH
from greta.kernels.table import Encoder, Kernel, KernelFamily, with_portable
from greta.runtime.tensor import Tensor


def _checksum(work: Encoder, intent: Checksum, out: Tensor, x: Tensor) -> None:
    struct = shared.Checksum(x=x, out=out, words=intent.WORDS)
    launch(work, "checksum", len(x), struct, THREADS=THREADS, WORDS=intent.WORDS)


def _norm(work: Encoder, intent: Norm, out: Tensor, **given: Tensor) -> None:
    struct = arguments.norm(work, intent, out, **given)
    symbols: dict[str, Any] = dict(
        X_TYPE=dtypes.CODES[struct.x.dtype],
        OUT_TYPE=dtypes.CODES[struct.out.dtype],
        ALIGNED=aligned(struct.x, struct.out, struct.weight, struct.bias),
    )
    launch(work, "norm", len(struct.x), struct, steady=True, THREADS=THREADS, **symbols)


def _embedding(work: Encoder, intent: Embedding, out: Tensor, ids: Tensor, table: Any) -> None:
    for struct, format in arguments.embedding(work, out, ids, table):
        plain = format == UNPACKED
        symbols = {"TABLE_TYPE": dtypes.CODES[table.dtype]} if plain else products.decoder(format)
        symbols |= numerics(intent) | {"OUT_TYPE": dtypes.CODES[out.dtype]}
        symbols["ALIGNED"] = aligned(struct.out, struct.table if plain else None)
        workgroups = ids.size * tiles(struct.dim, 8 * THREADS)
        launch(
            work, "embedding", workgroups, struct, nbytes=2 * out.nbytes, THREADS=THREADS, **symbols
        )


def _needs_whole_heads(intent: RoPE) -> bool:
    return isinstance(intent, RoPECache) and (intent.norm_eps is not None or intent.quantised)


def _rope(work: Encoder, intent: RoPE, out: Tensor, **given: Tensor) -> None:
    batch, heads, tokens, dim = out.shape
    struct, threads = arguments.rope(work, intent, out, **given), THREADS
    symbols = numerics(intent)
    if isinstance(intent, RoPECache) and _needs_whole_heads(intent):
        norms = {x: dense(work, given.get(x), dtypes.float32) for x in ("q_norm", "k_norm")}
        scales = {name: given.get(name) for name in ("key_scales", "value_scales")}
        struct = struct.into(WholeHeadRope, **norms, **scales)
        threads = max(THREADS // (dim // 2), 1) * (dim // 2)
        if intent.norm_eps is not None:
            symbols["EPS"] = f"{intent.norm_eps:.9e}"
        if intent.quantised:
            symbols["QUANTISED"] = True
    pools = 1 if "k" in given and "v" not in given else 2
    workgroups = batch * tokens * tiles((heads + pools * struct.kv_heads) * dim // 2, threads)
    scale = tidy(intent.scale) if intent.numerics == "portable" else intent.scale
    launch(
        work,
        "rope",
        workgroups,
        struct,
        nbytes=16 * workgroups * threads,
        THREADS=threads,
        TYPE=dtypes.CODES[struct.type],
        DIM=dim,
        POOLS=pools,
        PAIRS=intent.rotary_dim // 2,
        INTERLEAVED=bool(intent.interleaved),
        SCALE=f"{scale:.9e}",
        **symbols,
    )


def _rope_objection(intent: RoPE, device: DeviceInfo) -> str | None:
    if intent.numerics == "portable":
        return objections.to_plain_rope(intent, device)
    if _needs_whole_heads(intent) and intent.head_dim > 2 * min(device.threads, 2 * THREADS):
        return "a workgroup has too few threads for the pairs of a head"
    return None


def _sample(work: Encoder, intent: Sample, out: Tensor, **given: Any) -> None:
    threads = 1024 if work.info.threads >= 1024 else THREADS
    passes = 70  # at most: two bisections of 32, and a few more
    nbytes = 4 * passes * out.size * intent.vocabulary
    launch(
        work,
        "sample",
        out.size,
        logits.sample(work, out, **given),
        nbytes=nbytes,
        THREADS=threads,
        **numerics(intent),
    )


def _steer(work: Encoder, intent: Steer, out: Tensor, **given: Tensor) -> None:
    workgroups = len(out) * tiles(intent.vocabulary, THREADS)
    struct = logits.steer(work, out, **given)
    launch(
        work,
        "steer",
        workgroups,
        struct,
        nbytes=3 * out.nbytes,
        THREADS=THREADS,
        **numerics(intent),
    )


def _score(work: Encoder, intent: Score, out: tuple[Tensor, Tensor], **given: Tensor) -> None:
    threads = 1024 if work.info.threads >= 1024 else THREADS
    struct, nbytes = logits.score(work, out, **given), out[0].shape[1] * given["logits"].nbytes
    launch(work, "score", len(out[0]), struct, nbytes=nbytes, THREADS=threads, **numerics(intent))


_IN_ANY_NUMERICS = [
    Kernel(RoPE, "rope", "fused vector", "one thread a pair, in float32", _rope, _rope_objection),
    Kernel(Embedding, "embedding", "vector", "one thread eight values", _embedding),
    Kernel(Sample, "sample", "vector", "one workgroup a row; thresholds by bisection", _sample),
    Kernel(Steer, "steer", "fused vector", "one thread a logit", _steer),
    Kernel(Score, "score", "vector", "one workgroup a row; a pass an alternative", _score),
]

FAMILY = KernelFamily(
    pack=layouts.row_after_row,
    search=SEARCH,
    kernels=[
        *products.KERNELS,
        *experts.KERNELS,
        *attention.KERNELS,
        *delta.KERNELS,
        *staging.KERNELS,
        Kernel(Norm, "norm", "vector", "one workgroup a row, in float32", _norm),
        *with_portable(*_IN_ANY_NUMERICS),
        *portable.KERNELS,
        Kernel(Checksum, "checksum", "vector", "one workgroup a row", _checksum),
        *elementwise.KERNELS,
    ],
)
