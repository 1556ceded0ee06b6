"""What is compared with what, and the ratio that greta aims for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import ops, shapes
from benchmarks.models import Model
from benchmarks.sides import base
from benchmarks.sides.base import BANDWIDTH, COMPILED, GRETA, LLAMA_CPP
from benchmarks.works import Decode, Embed, Prefill, Trial, Work

LARGE, SMALL = Model(shapes.LLAMA_8B, "bf16"), Model(shapes.LLAMA_1B, "bf16")
LARGE_Q4, SMALL_Q4 = Model(shapes.LLAMA_8B, "q4_k_m"), Model(shapes.LLAMA_1B, "q4_k_m")
EXPERTS_Q4 = Model(shapes.QWEN_30B, "q4_k_m")
NEWER = (
    Model(shapes.QWEN_9B, "q4_k_m"),
    Model(shapes.QWEN_35B, "q4_k_m"),
    Model(shapes.GPT_OSS_20B, "mxfp4"),
)
PROMPTS = 512, 4096
ROW_COUNTS = {"1-16": (1, 4, 16), "512-8192": (512, 2048, 8192)}
PROJECTIONS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)  # the 8B's
_CHAINS = "chain", "rows"


class Case(NamedTuple):
    """Its ratio is our rate over the fastest peer's."""

    ours: Trial
    peers: tuple[Trial, ...]


class Row(NamedTuple):
    """Its ratio is the geometric mean of its cases'."""

    name: str
    target: float
    cases: tuple[Case, ...]

    @property
    def trials(self) -> list[Trial]:
        return [trial for case in self.cases for trial in (case.ours, *case.peers)]

    def tiny(self) -> "Row":
        def shrink(trial: Trial) -> Trial:
            return Trial(trial.side, trial.work.tiny())

        cases = (Case(shrink(ours), tuple(map(shrink, peers))) for ours, peers in self.cases)
        return self._replace(cases=tuple(cases))


def _row(name: str, target: float, works: Sequence[Work], *peers: str, ours: str = GRETA) -> Row:
    cases = (Case(Trial(ours, w), tuple(Trial(peer, w) for peer in peers)) for w in works)
    return Row(name, target, tuple(cases))


def _split() -> Row:
    case = Case(Trial(base.GRETA_SPLIT, Decode(LARGE)), (Trial(GRETA, Decode(LARGE)),))
    return Row(f"split/{LARGE.name}", 0.9, (case,))


def _cuda() -> Iterator[Row]:
    batch = Decode(LARGE, tokens=32, sequences=64, depth=1024)
    decoding = [
        _row("decode/8b-bf16/bandwidth", 0.85, [Decode(LARGE)], BANDWIDTH),
        _row("decode/8b-bf16/peers", 1.05, [Decode(LARGE)], COMPILED, LLAMA_CPP),
        _row("decode/1b-bf16", 1.2, [Decode(SMALL)], COMPILED, LLAMA_CPP),
        _row("decode/8b-q4_k_m", 1.5, [Decode(LARGE_Q4)], LLAMA_CPP),
        _row("decode/1b-q4_k_m", 1.3, [Decode(SMALL_Q4)], LLAMA_CPP),
        _row("batch/8b-bf16", 1.05, [batch], COMPILED),
        _row("attention/decode", 0.75, [ops.DecodeAttention(32768)], BANDWIDTH),
    ]
    yield from decoding
    attention = [ops.CausalAttention(tokens) for tokens in (2048, 4096, 8192, 16384)]
    yield _row("attention/prefill/flash", 1.4, attention, base.FLASH)
    yield _row("attention/prefill/cudnn", 0.85, attention, base.CUDNN)
    for model, target, peer in (LARGE, 1.0, COMPILED), (LARGE_Q4, 2.0, LLAMA_CPP):
        for tokens in PROMPTS:
            yield _row(f"prefill/{model.name}/{tokens}", target, [Prefill(model, tokens)], peer)
    for model in NEWER:
        yield _row(f"decode/{model.name}", 1.25, [Decode(model)], LLAMA_CPP)
        yield _row(f"prefill/{model.name}/512", 1.2, [Prefill(model, 512)], LLAMA_CPP)
    for name, op, sizes, targets, peer in (
        ("gemm", ops.Product, PROJECTIONS, (1.1, 0.95), base.CUBLAS),
        ("fused/linear", ops.FusedLinear, [(4096, 4096)], (1.1, 1.0), base.EPILOGUE),
        ("fused/mlp", ops.GatedMLP, [(14336, 4096)], (1.1, 1.0), base.EPILOGUE),
    ):
        for (span, counts), target in zip(ROW_COUNTS.items(), targets, strict=True):
            works = [op(rows, *size) for size in sizes for rows in counts]
            yield _row(f"{name}/{span}", target, works, peer)
    norms = [ops.Norm(kind, 32768, 4096) for kind in ("rms_norm", "layer_norm")]
    yield _row("norm", 0.85, norms, BANDWIDTH)
    for kind in _CHAINS:
        yield _row(f"maths/{kind}", 0.95, [ops.Chain(kind, 16384, 4096)], COMPILED)
    for span, counts in ROW_COUNTS.items():
        pairs = (
            (ops.UsersEpilogue(rows, 4096, 4096), ops.Product(rows, 4096, 4096)) for rows in counts
        )
        cases = (Case(Trial(GRETA, fused), (Trial(GRETA, plain),)) for fused, plain in pairs)
        yield Row(f"maths/epilogue/{span}", 0.97, tuple(cases))
    yield _row("attention/masked", 1.0, [ops.MaskedAttention(n) for n in (2048, 4096)], base.SDPA)
    yield _row("host", 0.8, [ops.EagerCall(1, 256, 256)], base.EAGER)
    yield _split()
    for name, target, (case,) in decoding:
        shared = case._replace(ours=Trial(base.GRETA_SHARED, case.ours.work))
        yield Row(f"shared/{name}", round(0.9 * target, 3), (shared,))


def _vulkan() -> Iterator[Row]:
    for model in LARGE_Q4, LARGE, EXPERTS_Q4, SMALL_Q4, SMALL:
        target = 1.5 if model in (LARGE_Q4, EXPERTS_Q4) else 1.25
        yield _row(f"decode/{model.name}", target, [Decode(model)], LLAMA_CPP)
        for tokens in PROMPTS[:1] if model == EXPERTS_Q4 else PROMPTS:
            name, works = f"prefill/{model.name}/{tokens}", [Prefill(model, tokens)]
            yield _row(
                f"{name}/khr", 1.3 if model == EXPERTS_Q4 else 1.5, works, base.LLAMA_CPP_KHR
            )
            yield _row(f"{name}/best", 1.0, works, LLAMA_CPP)
    for model in NEWER:
        yield _row(f"decode/{model.name}", 1.25, [Decode(model)], LLAMA_CPP)
        yield _row(f"prefill/{model.name}/512/khr", 1.2, [Prefill(model, 512)], base.LLAMA_CPP_KHR)
    for model in LARGE_Q4, LARGE, SMALL_Q4, SMALL:
        for depth in 8192, 32768:
            deep = Decode(model, tokens=32, depth=depth)
            yield _row(f"deep/{model.name}/{depth}", 1.3, [deep], LLAMA_CPP)
        # Four rows in 1.3 times the time of one are a rate of 3.08 times its.
        for sequences, target in (4, 3.08), (16, 10 if model.format == "bf16" else 8):
            batch = Trial(GRETA, Decode(model, tokens=32, sequences=sequences))
            case = Case(batch, (Trial(GRETA, Decode(model)),))
            yield Row(f"batch/{model.name}/{sequences}", target, (case,))
    for name, work in ("decode", Decode(LARGE_Q4)), ("prefill", Prefill(LARGE_Q4, 512)):
        peer = base.LLAMA_CPP_PLAIN
        yield _row(f"plain/{name}/{LARGE_Q4.name}", 1.1, [work], peer, ours=base.GRETA_PLAIN)
    yield _split()
    sides = base.LLAMA_CPP_HOST_EXPERTS, base.GRETA_HOST_EXPERTS
    yield _row(f"split/{EXPERTS_Q4.name}", 1.1, [Decode(EXPERTS_Q4, 64)], sides[0], ours=sides[1])
    for kind in _CHAINS:
        yield _row(f"maths/{kind}", 0.8, [ops.Chain(kind, 16384, 4096)], BANDWIDTH)


def _cpu() -> Iterator[Row]:
    smol = [Model(shapes.SMOL_360M, format) for format in ("bf16", "q8_0", "q4_k_m")]
    for model in *smol, SMALL_Q4:
        target = 1.15 if model.format == "bf16" else 1.3
        yield _row(f"decode/{model.name}", target, [Decode(model)], LLAMA_CPP)
        yield _row(f"prefill/{model.name}/llama.cpp", 1.3, [Prefill(model, 512)], LLAMA_CPP)
        if model in smol:
            ours, peer = (
                Trial(GRETA, Prefill(model, 512)),
                Trial(base.FLOAT32, Prefill(smol[0], 512)),
            )
            yield Row(f"prefill/{model.name}/pytorch", 1.0, (Case(ours, (peer,)),))
    hybrid = Model(shapes.QWEN_08B, "q4_k_m")
    yield _row(f"decode/{hybrid.name}", 1.2, [Decode(hybrid)], LLAMA_CPP)
    yield _row(f"prefill/{hybrid.name}/llama.cpp", 1.2, [Prefill(hybrid, 512)], LLAMA_CPP)
    yield _row("embed/minilm", 1.0, [Embed(256)], base.FLOAT32)
    yield _row("host", 0.333, [ops.EagerCall(1, 32, 32)], base.EAGER)
    large = [Decode(LARGE_Q4, tokens=32)]  # for many cores; either target will do
    yield _row(f"large/{LARGE_Q4.name}/llama.cpp", 1.1, large, LLAMA_CPP)
    yield _row(f"large/{LARGE_Q4.name}/bandwidth", 0.8, large, BANDWIDTH)


SUITES = {"cuda": list(_cuda()), "vulkan": list(_vulkan()), "cpu": list(_cpu())}
SUITES["rocm"] = SUITES["cuda"]
