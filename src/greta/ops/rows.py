"""Ops that work a row at a time."""

from greta.intents import Embedding, Norm, Numerics, Sample, Softmax
from greta.ops.describe import shape_of
from greta.ops.planner import plan
from greta.ops.replay import op
from greta.ops.weight import Weight
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor


@op
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    *,
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis."""
    dim = shape_of("rms_norm", "x", x, "..., dim")[-1]
    intent = Norm(dim=dim, eps=eps, dtype=x.dtype, numerics=numerics)
    return plan(intent, x.device)(x, weight, out=out, stream=stream)


@op
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last axis."""
    dim = shape_of("layer_norm", "x", x, "..., dim")[-1]
    intent = Norm(dim=dim, kind="layer", eps=eps, dtype=x.dtype, numerics=numerics)
    return plan(intent, x.device)(x, weight, bias, out=out, stream=stream)


@op
def softmax(
    x: Tensor,
    axis: int = -1,
    *,
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`exp(x) / sum(exp(x))` along an axis."""
    shape_of("softmax", "x", x, "..., dim")
    rows = x.transpose(axis, -1)
    intent = Softmax(dim=rows.shape[-1], dtype=x.dtype, numerics=numerics)
    into = out.transpose(axis, -1) if isinstance(out, Tensor) and out.ndim == x.ndim else out
    result = plan(intent, x.device)(rows, out=into, stream=stream)
    return result.transpose(axis, -1) if out is None else out


@op
def embedding(
    ids: Tensor,
    table: Weight | Tensor,
    *,
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`table[ids]`, in float32 from a Weight. An id out of range gives a row of NaN."""
    shape_of("embedding", "ids", ids)
    intent = Embedding(dtype=ids.dtype, numerics=numerics)
    return plan(intent, ids.device)(ids, table, out=out, stream=stream)


@op
def sample(
    logits: Tensor,
    *,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
    min_p: Tensor | float = 0.0,
    seed: Tensor | int = 0,
    choice: Tensor | int = 0,
    position: Tensor | int = 0,
    logprobs: Tensor | None = None,
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """An int32 token for each row of logits [..., vocabulary]; -1 for a row with NaN or +inf.

    A setting is one number, or a tensor with one for each row. Temperature 0 is greedy. The random
    number depends on `seed`, `choice` and `position` alone. `logprobs`, a float32 tensor, receives
    each token's log probability under the unfiltered logits.
    """
    vocabulary = shape_of("sample", "logits", logits, "..., vocabulary")[-1]
    intent = Sample(vocabulary=vocabulary, dtype=logits.dtype, numerics=numerics)
    settings = (temperature, top_k, top_p, min_p, seed, choice, position)
    return plan(intent, logits.device)(logits, *settings, logprobs, out=out, stream=stream)
