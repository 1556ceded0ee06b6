"""The argument structs of the kernels that steer and score logits."""

from greta import dtypes
from greta.kernels.arguments import Struct
from greta.kernels.operands import dense
from greta.kernels.table import Encoder
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out


def steer(work: Encoder, out: Tensor, logits: Tensor, slots: Tensor, **tables: Tensor) -> Struct:
    return dict(
        logits=dense(work, logits, dtypes.float32),
        out=Out(out),
        slots=dense(work, slots, dtypes.int32),
        **{
            name: dense(work, tables[name], tables[name].dtype)
            for name in ("seen", "factors", "bias", "allowed")
        },
        slot_count=len(tables["bias"]),
        vocabulary=logits.shape[1],
    )


def score(
    work: Encoder, out: Tensor, logits: Tensor, tokens: Tensor, counts: Tensor, best: Tensor
) -> Struct:
    return dict(
        logits=dense(work, logits, dtypes.float32),
        out=Out(out),
        tokens=dense(work, tokens, dtypes.int32),
        counts=dense(work, counts, dtypes.int32),
        best=Out(best),
        alternatives=best.shape[1],
        vocabulary=logits.shape[1],
    )
