"""Steering, drawing and scoring tokens on CUDA and HIP."""

from typing import Any

from greta import dtypes
from greta.intents import Sample, Score, Steer
from greta.intents.sample import SETTINGS
from greta.kernels import operands
from greta.kernels.logits import sample
from greta.kernels.operands import dense, next_power_of_two, tiles
from greta.kernels.table import Encoder, Kernel, with_portable
from greta.kernels.triton.launch import Options, launch
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_STEER_BLOCK = 1024


def _shape(work: Encoder, vocabulary: int) -> tuple[int, Options]:
    """The block size and launch options. One thread block reads a whole row, so it is made as large
    as possible."""
    each = 8 if work.info.backend == "rocm" else 16  # logits a thread; AMD's registers hold no more
    block = next_power_of_two(vocabulary, 256, 1024 * each)
    return block, Options(
        next_power_of_two(block // each // work.info.subgroup_size), aligned=False
    )


def _sample(work: Encoder, intent: Sample, out: Tensor, **given: Any) -> None:
    struct = sample(work, out, **given)
    block, options = _shape(work, intent.vocabulary)
    shortlist = tiles(intent.vocabulary, 2)
    launch(
        work,
        "logits.sample",
        out.size,
        options,
        logits=struct.logits,
        stride=struct.logits.strides[0],
        out=Out(out),
        logprobs=None if struct.logprobs is None else Out(struct.logprobs),
        settings=tuple(getattr(struct, name) for name in SETTINGS),
        shortlists=Out(work.empty((out.size, shortlist), dtypes.float32)),
        vocabulary=intent.vocabulary,
        SHORTLIST=shortlist,
        BLOCK=block,
        BLOCKS=next_power_of_two(tiles(intent.vocabulary, block)),
        PORTABLE=intent.numerics == "portable" or None,
    )


def _score(
    work: Encoder,
    intent: Score,
    out: tuple[Tensor, Tensor],
    logits: Tensor,
    tokens: Tensor,
    counts: Tensor,
) -> None:
    logits = operands.rows(work, logits)
    block, options = _shape(work, intent.vocabulary)
    launch(
        work,
        "logits.score",
        len(logits),
        options,
        logits=logits,
        stride=logits.strides[0],
        tokens=dense(work, tokens, dtypes.int32),
        counts=dense(work, counts, dtypes.int32),
        best=Out(out[1]),
        out=Out(out[0]),
        vocabulary=intent.vocabulary,
        alternatives=intent.alternatives,
        BLOCK=block,
        PORTABLE=intent.numerics == "portable" or None,
    )


def _steer(
    work: Encoder, intent: Steer, out: Tensor, logits: Tensor, slots: Tensor, **tables: Tensor
) -> None:
    logits = operands.rows(work, logits)
    launch(
        work,
        "logits.steer",
        len(logits) * tiles(intent.vocabulary, _STEER_BLOCK),
        Options(aligned=False),
        0,
        3 * out.nbytes,
        logits=logits,
        stride=logits.strides[0],
        slots=dense(work, slots, slots.dtype),
        tables=tuple(dense(work, tables[name], tables[name].dtype) for name in intent.operands[2:]),
        out=Out(out),
        entries=len(tables["bias"]),
        vocabulary=intent.vocabulary,
        BLOCK=_STEER_BLOCK,
    )


KERNELS = with_portable(
    Kernel(
        Sample,
        "sample",
        "vector",
        "one thread block a row; thresholds by a search of eight ways",
        _sample,
    ),
    Kernel(
        Score, "score", "vector", "one thread block a row; one pass for each alternative", _score
    ),
    Kernel(Steer, "steer", "vector", "one pass", _steer),
)
