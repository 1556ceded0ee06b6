"""Replaying a receipt, and checking that the run matches it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from greta import identity, telemetry
from greta.errors import DeviceUnavailable, InvalidArgument, ModelError, OutOfMemory
from greta.llm import LLM, listing
from greta.llm.api import MAX_BATCH
from greta.llm.checkpoints import Checkpoint, open_checkpoint
from greta.llm.dialects import AnswerFormat
from greta.llm.engine import Job, Sampling
from greta.llm.placement import Layout, Placement
from greta.llm.prompter import Prompter
from greta.llm.receipts import witness
from greta.llm.receipts.contents import Answer, Receipt, Score, Setup, Step
from greta.llm.receipts.witness import Evidence
from greta.runtime.device import Device

_AT_ONCE = 1024  # answers that the engine is given. Each may hold a compiled grammar as it waits.


class Verdict(NamedTuple):
    identical: bool
    report: str


def machine(device: Device) -> dict[str, str | None]:
    """The hardware and software facts that must match for `invariant` to give the same bits."""
    return identity.facts(device.id, "invariant")


def checkpoint_of(setup: Setup, model: str | None, revision: str | None) -> Checkpoint:
    """Open the receipt's model, or `model` if given. Files are matched by hash, not by name."""
    try:
        checkpoint = (
            open_checkpoint(model, revision)
            if model
            else open_checkpoint(setup.model, revision or setup.revision)
        )
    except ModelError as error:
        if model:
            raise
        raise ModelError(f"{error}. If the receipt's model is elsewhere, add --model") from None
    found = identity.digests(checkpoint.files)
    if "greta_code" not in setup.machine:  # The first release listed fewer files.
        found = {name: digest for name, digest in found.items() if name not in listing.LATER}
    odd = {
        name
        for ours, theirs in ((found, setup.files), (setup.files, found))
        for name, digest in ours.items()
        if digest not in theirs.values()
    }
    if odd:
        at = f" at revision {setup.revision}" if setup.revision else ""
        raise ModelError(
            f"{checkpoint.name} is not the receipt's model, as they differ in "
            f"{', '.join(sorted(odd))}; give --model a whole copy of {setup.model}{at}"
        )
    return checkpoint


def context_for(receipt: Receipt, checkpoint: Checkpoint) -> int:
    """No more than the answers need, so that a small machine can replay a large one's run."""
    needed = max(len(answer.job.prompt) + len(answer.tokens) for answer in receipt.answers)
    if needed > (context := receipt.setup.context):
        raise InvalidArgument(
            f"the receipt has an answer that ends at token {needed:,}, beyond its context of "
            f"{context:,}; copy it again"
        )
    alike = checkpoint.config.within(needed) == checkpoint.config.within(context)
    return needed if alike else context


def placement_of(setup: Setup) -> Placement:
    """The receipt's own if this machine has its devices, and otherwise the usual device."""
    if setup.layout:
        with suppress(DeviceUnavailable):
            return Placement.open(**setup.layout.options())
    return Placement.open()


def replay(receipt: Receipt, checkpoint: Checkpoint, placement: Placement) -> Verdict:
    """Answers run in batches. The report is that of running them one by one, in order."""
    llm, answers = _load(receipt, checkpoint, placement), receipt.answers
    jobs = list(_jobs(llm._prompter, answers))
    done, total = 0, sum(answer.size for answer in answers)

    def advance(count: int) -> None:
        nonlocal done
        telemetry.emit("check.stepping", done=(done := done + count), total=total)

    for start in range(0, len(jobs), _AT_ONCE):
        batch = slice(start, start + _AT_ONCE)
        if found := _first_difference(llm, jobs[batch], answers[batch], advance):
            index, (place, difference) = start + found[0], found[1]
            of = f" of answer {index + 1}" * (len(answers) > 1)
            meaning = _meaning(receipt.setup, jobs[index], llm._placement.layout)
            return Verdict(False, f"{place}{of} differs: {difference}\n{meaning}")
    return Verdict(True, "identical")


def _load(receipt: Receipt, checkpoint: Checkpoint, placement: Placement) -> LLM:
    load = partial(
        LLM,
        checkpoint,
        **placement.options(),
        numerics=receipt.setup.numerics,  # type: ignore[arg-type]
        quantize=receipt.setup.quantize,
        cache_format=receipt.setup.cache_format,
        context=context_for(receipt, checkpoint),
    )
    with suppress(OutOfMemory):  # A batch takes memory that a small machine may lack.
        return load(max_batch=min(len(receipt.answers), MAX_BATCH))
    return load(max_batch=1)


def _jobs(prompter: Prompter, answers: Sequence[Answer]) -> Iterator[Job]:
    """Equal settings become one object, as the engine then compiles their grammar once."""
    known: dict[str, tuple[Sampling, AnswerFormat | None]] = {}
    for number, (job, scores, steps) in enumerate(answers, 1):
        try:
            prompter.job(job.prompt, replace(job.sampling, max_tokens=len(steps)))
            prompter.check_known(job.answer, "the given answer")
            sampling = replace(job.sampling, prompt_logprobs=bool(scores and not job.answer))
            format = job.format and replace(job.format, dialect=prompter.text.dialect)
        except InvalidArgument as error:
            raise InvalidArgument(f"answer {number} of the receipt is wrong: {error}") from None
        sampling, format = known.setdefault(repr((sampling, format)), (sampling, format))
        yield job._replace(sampling=sampling, format=format)


class _Difference(NamedTuple):
    place: str
    how: str


class _Comparison:
    """One answer's replay, as it arrives. Scores come before steps."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._scores = self._steps = 0  # how many have agreed

    @property
    def agreed(self) -> int:
        return self._scores + self._steps

    def take(self, evidence: Evidence, ended: bool) -> _Difference | None:
        """An answer that was cut short may have fewer scores than its replay."""
        _, scores, steps = self._answer
        for score in evidence.scores[: len(scores) - self._scores]:
            if score != scores[self._scores]:
                return self._at_score(_of_scores(scores[self._scores], score))
            self._scores += 1
        if (ended or evidence.steps) and self._scores < len(scores):
            return self._at_score("there is no token for it")
        for step in evidence.steps:
            if step != steps[self._steps]:
                return self._at_step(_of_steps(steps[self._steps], step))
            self._steps += 1
        if ended and self._steps < len(steps):
            return self._at_step("the answer ends before it")
        return None

    def _at_score(self, how: str) -> _Difference:
        return _Difference(f"score {self._scores + 1}", how)

    def _at_step(self, how: str) -> _Difference:
        return _Difference(f"step {self._steps + 1}", how)


def _first_difference(
    llm: LLM, jobs: Sequence[Job], answers: Sequence[Answer], advance: Callable[[int], object]
) -> tuple[int, _Difference] | None:
    """The first differing answer's index, and how it differs.

    Once one answer differs, only earlier ones still matter.
    """
    pending, first = dict(enumerate(map(_Comparison, answers))), None
    with closing(witness.run(llm._engine, jobs)) as updates:
        for index, update, evidence in updates:
            if (comparison := pending.get(index)) is None:
                continue
            before = comparison.agreed
            if difference := comparison.take(evidence, ended=update.outcome is not None):
                first = index, difference
                pending = {earlier: each for earlier, each in pending.items() if earlier < index}
            elif update.outcome:
                del pending[index]
            advance(comparison.agreed - before)
            if not pending:
                break
    return first


def _of_scores(want: Score, got: Score) -> str:
    if got.logprob == want.logprob:
        return "the log probability is the same, but the likeliest tokens or their bits are not"
    return f"the log probability is {got.logprob:.9g} where the receipt has {want.logprob:.9g}"


def _of_steps(want: Step, got: Step) -> str:
    logits = (
        "the logits are the same" if got.logits == want.logits else "the logits have other bits"
    )
    if got.token == want.token:
        return f"{logits}, though the token is still {got.token}"
    return f"{logits}, and the token is {got.token} where the receipt has {want.token}"


def _meaning(setup: Setup, job: Job, layout: Layout) -> str:
    deciding = identity.of_layout(layout, setup.numerics)
    if setup.numerics == "invariant":
        deciding |= {fact: deciding.get(fact) for fact in identity.OF_UNLIKE_DEVICES}
    if job.has_grammar:
        deciding |= identity.of_grammars()
    facts = identity.unlike({fact: setup.machine.get(fact) for fact in deciding}, deciding)
    if facts and setup.numerics == "invariant":
        return (
            "That shows no fault: invariant numerics repeat only on the same hardware and "
            f"software, and the receipt's are not these.{facts}\n"
            "A run with --numerics portable can be checked on any device."
        )
    if facts:
        return (
            f"With {setup.numerics} numerics every device must agree, but greta's own code is "
            f"not the receipt's, and may be the cause.{facts}"
        )
    promise = "The hardware and software are like the receipt's"
    if setup.numerics != "invariant":
        promise = f"With {setup.numerics} numerics every device must agree"
    return f"{promise}, so a device computes wrongly, or the receipt was changed."
