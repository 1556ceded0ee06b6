"""What is compared with what, and the ratio that greta aims for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks import ops, shapes
from benchmarks.models import Model
from benchmarks.shapes import Experts
from benchmarks.sides import base
from benchmarks.sides.base import BANDWIDTH, COMPILED, GRETA, LLAMA_CPP, VLLM
from benchmarks.works import Decode, Embed, Prefill, Requests, Trial, Work

LARGE, SMALL = Model(shapes.LLAMA_8B, "bf16"), Model(shapes.LLAMA_1B, "bf16")
LARGE_Q4, SMALL_Q4 = Model(shapes.LLAMA_8B, "q4_k_m"), Model(shapes.LLAMA_1B, "q4_k_m")
LARGE_FP8 = Model(shapes.LLAMA_8B, "bf16", quantize="fp8")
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
    """One comparison, whose ratio is greta's rate over the fastest peer's."""

    ours: Trial
    peers: tuple[Trial, ...]


class Row(NamedTuple):
    """One row of the report, whose ratio is the geometric mean of its cases' ratios."""

    name: str
    target: float
    cases: tuple[Case, ...]
    h100_target: float | None = None  # replaces `target` on an H100, whose memory is slower

    @property
    def trials(self) -> list[Trial]:
        return [trial for case in self.cases for trial in (case.ours, *case.peers)]

    def on(self, device_name: str) -> "Row":
        """With the target for that device."""
        applies = self.h100_target and "H100" in device_name
        return self._replace(target=self.h100_target) if applies else self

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


def _portable(prefill_targets: Mapping[Model, float]) -> Iterator[Row]:
    for model, target in prefill_targets.items():
        works = ("decode", 0.85, Decode(model)), ("prefill", target, Prefill(model, 512))
        for name, aim, work in works:
            yield _row(
                f"portable/{name}/{model.name}", aim, [work], GRETA, ours=base.GRETA_PORTABLE
            )


def _share(name: str, work: Work, target: float, on_h100: float) -> Row:
    return _row(f"{name}/bandwidth", target, [work], BANDWIDTH)._replace(h100_target=on_h100)


def _engine() -> Iterator[Row]:
    """Whole models and attention on CUDA. The last part of a row's name identifies its peers."""
    for model, target in (LARGE, 1.1), (LARGE_Q4, 1.0), (LARGE_FP8, 1.0):
        yield _row(f"requests/{model.name}/vllm", target, [Requests(model)], VLLM)
    for model, target in (LARGE, 1.1), (LARGE_Q4, 1.15):
        batch = Decode(model, tokens=64, sequences=64, depth=1024)
        yield _row(f"batch/{model.name}/vllm", target, [batch], VLLM)
    for model, tokens, target in (
        (LARGE, 4096, 1.0),
        (LARGE, 16384, 1.0),
        (LARGE_Q4, 4096, 0.95),
        (LARGE_FP8, 4096, 1.0),
    ):
        yield _row(f"prefill/{model.name}/{tokens}/vllm", target, [Prefill(model, tokens)], VLLM)
    yield _share(f"decode/{LARGE.name}", Decode(LARGE), 0.85, on_h100=0.89)
    yield _share(f"decode/{LARGE_Q4.name}", Decode(LARGE_Q4), 0.52, on_h100=0.65)
    # These targets are absolute rates, as shares of 4,710 GB/s on an H200 and 3,240 on an H100:
    # 1,250 and 1,030 tokens/s for the 1B, and on both cards 400 (decode) and 18,000 (prefill) for
    # the MoE model.
    yield _share(f"decode/{SMALL.name}", Decode(SMALL), 0.657, on_h100=0.787)
    yield _share(f"decode/{EXPERTS_Q4.name}", Decode(EXPERTS_Q4), 0.164, on_h100=0.238)
    yield _share(f"prefill/{EXPERTS_Q4.name}/512", Prefill(EXPERTS_Q4, 512), 0.137, on_h100=0.199)
    for model, target in (LARGE, 1.05), (SMALL, 1.2):
        yield _row(f"decode/{model.name}/peers", target, [Decode(model)], COMPILED, LLAMA_CPP)
    for model, target in (LARGE_Q4, 1.5), (SMALL_Q4, 1.3), *((model, 1.25) for model in NEWER):
        yield _row(f"decode/{model.name}/llama.cpp", target, [Decode(model)], LLAMA_CPP)
    yield _row(f"prefill/{LARGE.name}/512/pytorch", 1.0, [Prefill(LARGE, 512)], COMPILED)
    for model, target in (LARGE_Q4, 2.0), *((model, 1.2) for model in NEWER):
        yield _row(f"prefill/{model.name}/512/llama.cpp", target, [Prefill(model, 512)], LLAMA_CPP)
    yield _row("attention/decode/bandwidth", 0.8, [ops.DecodeAttention(32768)], BANDWIDTH)
    attention = [ops.CausalAttention(tokens) for tokens in (2048, 4096, 8192, 16384)]
    yield _row("attention/prefill/flash", 1.4, attention, base.FLASH)
    yield _row("attention/prefill/cudnn", 0.95, attention, base.CUDNN)


def _cuda() -> Iterator[Row]:
    engine = list(_engine())
    yield from engine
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
    yield from _portable({LARGE: 0.054, LARGE_Q4: 0.12})  # 2,000 and 4,000 tokens/s on an H200
    yield from _shared(engine)


def _shared(rows: Iterable[Row]) -> Iterator[Row]:
    """Each distinct work of `rows`, on the kernels shared with AMD, against unrestricted greta."""
    named = {row.name.rpartition("/")[0]: [case.ours.work for case in row.cases] for row in rows}
    for name, works in named.items():
        work = works[0]
        dense = isinstance(work, Prefill) and not isinstance(work.model.shape.feed_forward, Experts)
        target = 0.75 if dense or isinstance(work, ops.CausalAttention) else 0.85
        yield _row(f"shared/{name}", target, works, GRETA, ours=base.GRETA_SHARED)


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
        # 3.08 = 4 / 1.3: a step of four sequences may take 1.3 times as long as a step of one.
        for sequences, target in (4, 3.08), (16, 10 if model.format == "bf16" else 8):
            batch = Trial(GRETA, Decode(model, tokens=32, sequences=sequences))
            case = Case(batch, (Trial(GRETA, Decode(model)),))
            yield Row(f"batch/{model.name}/{sequences}", target, (case,))
    for name, work in ("decode", Decode(LARGE_Q4)), ("prefill", Prefill(LARGE_Q4, 512)):
        peer = base.LLAMA_CPP_PLAIN
        yield _row(f"plain/{name}/{LARGE_Q4.name}", 1.1, [work], peer, ours=base.GRETA_PLAIN)
    yield from _portable({LARGE: 0.108, LARGE_Q4: 0.148})  # 1,500 and 2,000 tokens/s on an H200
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
    yield from _portable({smol[0]: 0.4, SMALL_Q4: 0.7})
    large = [Decode(LARGE_Q4, tokens=32)]  # for many cores; either target will do
    yield _row(f"large/{LARGE_Q4.name}/llama.cpp", 1.1, large, LLAMA_CPP)
    yield _row(f"large/{LARGE_Q4.name}/bandwidth", 0.8, large, BANDWIDTH)


SUITES = {"cuda": list(_cuda()), "vulkan": list(_vulkan()), "cpu": list(_cpu())}
SUITES["rocm"] = SUITES["cuda"]
