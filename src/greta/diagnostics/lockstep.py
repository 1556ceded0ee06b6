"""Running a model on two devices in lockstep, to find the first op whose bits differ."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from greta import identity, telemetry
from greta.diagnostics import replay
from greta.diagnostics.replay import Verdict
from greta.dtypes import Array
from greta.errors import InvalidArgument, ModelError
from greta.intents import Phase, RoPECache
from greta.llm import LLM
from greta.llm.checkpoints import Checkpoint
from greta.llm.engine import Job, Sampling
from greta.llm.layers.state import PAGE_SIZE, Capacity, pages_for
from greta.llm.model import Inputs
from greta.llm.receipts.contents import Receipt
from greta.ops.elementwise import fill
from greta.ops.planner import Plan
from greta.ops.replay import observers
from greta.ops.rows import sample
from greta.runtime.device import Device
from greta.runtime.tensor import Tensor

_CHUNK = 128  # prompt tokens at a time. The host keeps every op's output, from both devices.


class Trial(NamedTuple):
    """What both devices are to run."""

    checkpoint: Checkpoint
    numerics: str
    quantize: str | None
    context: int
    answers: Sequence[tuple[Job, list[int]]]  # each with its tokens, or [] to sample them
    cache_format: str | None = None

    @classmethod
    def of_receipt(cls, receipt: Receipt, checkpoint: Checkpoint) -> "Trial":
        context = replay.context_for(receipt, checkpoint)
        answers = [(a.job._replace(limit=len(a.tokens)), a.tokens) for a in receipt.answers]
        s = receipt.setup
        return cls(checkpoint, s.numerics, s.quantize, context, answers, s.cache_format)

    @classmethod
    def usual(cls, checkpoint: Checkpoint, numerics: str, quantize: str | None) -> "Trial":
        """A random prompt longer than one block of keys, sampled with every filter on."""
        config = checkpoint.config
        context = min(80, config.max_positions)
        steps = -(-context // 10)
        prompt = np.random.default_rng(0).integers(config.vocabulary, size=context - steps).tolist()
        sampling = Sampling(temperature=1, top_k=200, top_p=0.95, min_p=0.001)
        return cls(checkpoint, numerics, quantize, context, [(Job(prompt, sampling, steps), [])])


class _Op(NamedTuple):
    name: str
    plan: Plan
    written: dict[str, Array]


def check_comparable(numerics: str, one: Device, other: Device) -> None:
    facts = identity.unlike(replay.machine(one), replay.machine(other))
    if numerics == "invariant" and facts:
        raise InvalidArgument(
            f"invariant numerics repeat only on the same hardware, so {one.id} and {other.id} need "
            f"not agree.{facts}\nWith --numerics portable they must."
        )


def compare(trial: Trial, one: Device, other: Device) -> Verdict:
    sides = [_Side(trial, device) for device in (one, other)]
    done, total = count(1), sum(max(job.limit, 1) for job, _ in trial.answers)
    for number, (job, tokens) in enumerate(trial.answers, 1):
        prompt, steps = job.prompt, job.limit
        ids = sides[0].llm._prompter.ids([*prompt, *tokens], room=steps - len(tokens))
        for start, stop, phase in _spans(len(prompt), steps):
            ours, theirs = (side.run(job, ids[start:stop], start, phase) for side in sides)
            for index, (a, b) in enumerate(zip(ours, theirs, strict=True), 1):
                if difference := _difference(a, b):
                    step = f"step {max(0, stop - len(prompt)) + 1}"
                    step += f" of answer {number}" * (len(trial.answers) > 1)
                    where = f"op {index} of {len(ours)} in {phase} from position {start}"
                    lines = [f"{a.name} differs, at {step} ({where})", difference]
                    return Verdict(False, "\n".join([*lines, a.plan.explain(), b.plan.explain()]))
            if stop >= len(prompt):
                if (drawn := ours[-1].written["result"].item()) < 0:
                    raise ModelError("the model's logits are not finite, on either device")
                if stop == len(ids):
                    ids.append(drawn)
                telemetry.emit("check.stepping", done=next(done), total=total)
    return Verdict(True, "identical")


def _spans(prompt: int, steps: int) -> Iterator[tuple[int, int, Phase]]:
    for start in range(0, prompt, _CHUNK):
        yield start, min(start + _CHUNK, prompt), "prefill"
    for start in range(prompt, prompt + steps - 1):
        yield start, start + 1, "decode"


def _difference(ours: _Op, theirs: _Op) -> str | None:
    for name, a in ours.written.items():
        b, bits = theirs.written[name], f"u{a.itemsize}"
        if (odd := a.view(bits) != b.view(bits)).any():
            at = tuple(map(int, np.unravel_index(odd.argmax(), odd.shape)))
            first, second = (
                f"{x[at].item():.9g} ({x.view(bits)[at]:#x}) on {op.plan.device.id}"
                for x, op in ((a, ours), (b, theirs))
            )
            return (
                f"Of the {odd.size:,} values of its {name}, {odd.sum():,} differ. The first, at "
                f"{list(at)}, is {first} and {second}."
            )
    return None


class _Side:
    """One device's model, run without the engine, whose padding would be compared too."""

    def __init__(self, trial: Trial, device: Device) -> None:
        self._trial, self._device = trial, device
        self.llm = LLM(
            trial.checkpoint,
            device,
            numerics=trial.numerics,  # type: ignore[arg-type]
            quantize=trial.quantize,
            cache_format=trial.cache_format,
            context=trial.context,
            max_batch=1,
            prefill_chunk=_CHUNK,
        )
        self._model, pages = self.llm._engine.model, pages_for(self.llm.context)
        self._cache = self._model.new_cache(Capacity(pages, pages, slots=1))
        self._names = {id(value): name for name, value in self._model.named_tensors(self._cache)}
        for pool in self._cache.pools:
            fill(pool, 0)

    def run(self, job: Job, ids: list[int], start: int, phase: Phase) -> list[_Op]:
        """The last op draws the next token."""
        stop, s = start + len(ids), job.sampling
        inputs = Inputs.of_rows(self._device, np.array([ids]), start, self._cache.capacity.pages)
        ops: list[_Op] = []

        def observe(plan: Plan, operands: dict[str, Any], result: Tensor) -> None:
            written = {"result": result}
            if isinstance(plan.intent, RoPECache):
                pages = slice(start // PAGE_SIZE, pages_for(stop))
                written |= {x: operands[x][pages] for x in plan.intent.written if x in operands}
            owner = next(filter(None, (self._names.get(id(x)) for x in operands.values())), None)
            name = type(plan.intent).__name__ + (f" of {owner}" if owner else "")
            ops.append(_Op(name, plan, {key: x.numpy() for key, x in written.items()}))

        observers.append(observe)
        try:
            hidden = self._model.forward(inputs, self._cache, phase)
            sample(
                self._model.logits(hidden[:, -1], phase),
                temperature=s.temperature,
                top_k=s.top_k,
                top_p=s.top_p,
                min_p=s.min_p,
                seed=s.seed,
                choice=job.choice,
                position=stop,
                numerics=self._trial.numerics,  # type: ignore[arg-type]
            )
        finally:
            observers.remove(observe)
        return ops
