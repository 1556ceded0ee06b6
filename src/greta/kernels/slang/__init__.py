"""The Slang kernels, compiled to SPIR-V on first use."""

from typing import Any

from greta.intents import Checksum, Embedding, Norm, RoPE, Sample, Score, Softmax, Steer
from greta.intents.base import Summing
from greta.intents.portable.arithmetic import tidy
from greta.intents.products import UNPACKED
from greta.kernels import arguments, elementwise, layouts, logits
from greta.kernels.arguments import Struct
from greta.kernels.operands import tiles
from greta.kernels.slang import attention, experts, portable, products
from greta.kernels.slang.launch import THREADS, launch
from greta.kernels.table import Encoder, Family, Kernel, with_portable
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out


def _numerics(intent: Summing) -> dict[str, Any]:
    """The symbol of the kernels that serve both."""
    return {"PORTABLE": True} if intent.numerics == "portable" else {}


def _elementwise(work: Encoder, struct: Struct) -> None:
    launch(work, "elementwise", tiles(struct["count"], THREADS), struct, THREADS=THREADS)


def _checksum(work: Encoder, intent: Checksum, out: Tensor, x: Tensor) -> None:
    launch(work, "checksum", len(x), dict(x=x, out=Out(out)), THREADS=THREADS, WORDS=intent.WORDS)


def _normalise(work: Encoder, intent: Norm | Softmax, out: Tensor, **given: Tensor) -> None:
    struct = arguments.normalise(work, intent, out, **given)
    launch(
        work,
        "rows",
        out.size // intent.dim,
        struct,
        THREADS=THREADS,
        SOFTMAX=isinstance(intent, Softmax),
    )


def _embedding(work: Encoder, intent: Embedding, out: Tensor, ids: Tensor, table: Any) -> None:
    for struct, format in arguments.embedding(work, out, ids, table):
        symbols = ({} if format == UNPACKED else products.decoder(format)) | _numerics(intent)
        launch(
            work, "embedding", ids.size, struct, nbytes=2 * out.nbytes, THREADS=THREADS, **symbols
        )


def _rope(work: Encoder, intent: RoPE, out: Tensor, **given: Tensor) -> None:
    batch, heads, tokens, dim = out.shape
    struct = arguments.rope(work, intent, out, **given)
    groups = batch * tokens * tiles((heads + 2 * struct["kv_heads"]) * dim // 2, THREADS)
    scale = tidy(intent.scale) if intent.numerics == "portable" else intent.scale
    launch(
        work,
        "rope",
        groups,
        struct,
        nbytes=16 * groups * THREADS,
        THREADS=THREADS,
        PAIRS=intent.rotary_dim // 2,
        INTERLEAVED=bool(intent.interleaved),
        SCALE=f"{scale:.9e}",
        **_numerics(intent),
    )


def _sample(work: Encoder, intent: Sample, out: Tensor, **given: Any) -> None:
    threads = 1024 if work.info.threads >= 1024 else THREADS
    passes = 70  # at most: two bisections of 32, and a few more
    nbytes = 4 * passes * out.size * intent.vocabulary
    launch(
        work,
        "sample",
        out.size,
        arguments.sample(work, out, **given),
        nbytes=nbytes,
        THREADS=threads,
        **_numerics(intent),
    )


def _steer(work: Encoder, intent: Steer, out: Tensor, **given: Tensor) -> None:
    groups = len(out) * tiles(intent.vocabulary, THREADS)
    struct = logits.steer(work, out, **given)
    launch(
        work, "steer", groups, struct, nbytes=3 * out.nbytes, THREADS=THREADS, **_numerics(intent)
    )


def _score(work: Encoder, intent: Score, out: Tensor, **given: Tensor) -> None:
    threads = 1024 if work.info.threads >= 1024 else THREADS
    struct, nbytes = logits.score(work, out, **given), out.shape[1] * given["logits"].nbytes
    launch(work, "score", len(out), struct, nbytes=nbytes, THREADS=threads, **_numerics(intent))


_IN_ANY_NUMERICS = [
    Kernel(RoPE, "fused vector", "one thread a pair, in float32", _rope),
    Kernel(Embedding, "vector", "one workgroup a token", _embedding),
    Kernel(Sample, "vector", "one workgroup a row; thresholds by bisection", _sample),
    Kernel(Steer, "fused vector", "one thread a logit", _steer),
    Kernel(Score, "vector", "one workgroup a row; a pass an alternative", _score),
]

FAMILY = Family(
    pack=layouts.row_after_row,
    kernels=[
        *products.KERNELS,
        *experts.KERNELS,
        *attention.KERNELS,
        Kernel(Norm, "vector", "one workgroup a row, in float32", _normalise),
        Kernel(Softmax, "vector", "one workgroup a row, in float32", _normalise),
        *with_portable(*_IN_ANY_NUMERICS),
        *portable.KERNELS,
        Kernel(Checksum, "vector", "one workgroup a row", _checksum),
        *elementwise.kernels(_elementwise),
    ],
)
