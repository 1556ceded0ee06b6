"""Recording a run in a receipt, and holding another run to it."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from greta import identity, telemetry
from greta.errors import DeviceUnavailable, InvalidArgument, ModelError
from greta.llm import LLM, listing, sources
from greta.llm.checkpoints import Checkpoint, open_checkpoint
from greta.llm.client import Client
from greta.llm.engine import Job, Sampling, Update
from greta.llm.placement import Layout, Placement
from greta.llm.receipts import file as receipts
from greta.llm.receipts.file import Answer, Receipt, Step
from greta.runtime.device import Device


class Verdict(NamedTuple):
    identical: bool
    report: str


def machine(device: Device) -> dict[str, str | None]:
    """Where `invariant` promises the same bits."""
    return identity.facts(device.id, "invariant")


class Recorder(Client):
    """Stands in for a model, and writes the receipt anew after each answer."""

    def __init__(
        self,
        llm: LLM,
        path: Path,
        sampling: Sampling,
        revision: str | None,
        numerics: str,
        quantize: str | None,
        cache_format: str | None = None,
    ) -> None:
        self._llm, self._prompter, self._path = llm, llm._prompter, path
        source = sources.locate(llm.name, revision)
        if path.exists() and any(map(path.samefile, source.files)):
            raise InvalidArgument(f"{path} is part of the model; name another file for the receipt")
        layout = llm._placement.layout
        self.receipt = Receipt(
            model=source.name,
            revision=source.revision,
            files=identity.digests(source.files),
            numerics=numerics,
            quantize=quantize and quantize.lower(),
            cache_format=cache_format and cache_format.lower(),
            context=llm.context,
            sampling=sampling,
            machine=identity.of_layout(layout, "invariant"),
            layout=None if layout.is_whole else layout,
        )

    def save(self) -> None:
        if self.receipt.steps:
            receipts.write(self._path, self.receipt)

    def _run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Update], None, None]:
        for index, job in enumerate(jobs):
            self.receipt.answers.append(answer := Answer(job.prompt, []))
            with closing(_witnessed(self._llm, job)) as updates:
                for update, steps in updates:
                    answer.steps.extend(steps)
                    yield index, update
        self.save()


def _witnessed(llm: LLM, job: Job) -> Generator[tuple[Update, list[Step]], None, None]:
    digests: deque[str] = deque()
    run = llm._engine.run([job], lambda _, logits: digests.append(receipts.digest(logits)))
    with closing(run):
        for _, update in run:
            yield update, [Step(token, digests.popleft()) for token in update.tokens]


def checkpoint_of(receipt: Receipt, model: str | None, revision: str | None) -> Checkpoint:
    """From where the receipt says, or from `model`. Contents count, and names do not."""
    try:
        checkpoint = (
            open_checkpoint(model, revision)
            if model
            else open_checkpoint(receipt.model, revision or receipt.revision)
        )
    except ModelError as error:
        if model:
            raise
        raise ModelError(f"{error}. If the receipt's model is elsewhere, add --model") from None
    found = identity.digests(checkpoint.files)
    if "greta_code" not in receipt.machine:  # The first release listed fewer files.
        found = {name: digest for name, digest in found.items() if name not in listing.LATER}
    odd = {
        name
        for ours, theirs in ((found, receipt.files), (receipt.files, found))
        for name, digest in ours.items()
        if digest not in theirs.values()
    }
    if odd:
        at = f" at revision {receipt.revision}" if receipt.revision else ""
        raise ModelError(
            f"{checkpoint.name} is not the receipt's model, as they differ in "
            f"{', '.join(sorted(odd))}; give --model a whole copy of {receipt.model}{at}"
        )
    return checkpoint


def context_for(receipt: Receipt, checkpoint: Checkpoint) -> int:
    """No more than the answers need, so that a small machine can replay a large one's run."""
    needed = max(len(prompt) + len(steps) for prompt, steps in receipt.answers)
    if needed > receipt.context:
        raise InvalidArgument(
            f"the receipt has an answer that ends at token {needed:,}, beyond its context of "
            f"{receipt.context:,}; copy it again"
        )
    alike = checkpoint.config.within(needed) == checkpoint.config.within(receipt.context)
    return needed if alike else receipt.context


def placement_of(receipt: Receipt) -> Placement:
    """The receipt's own if this machine has its devices, and otherwise the usual device."""
    if receipt.layout:
        with suppress(DeviceUnavailable):
            return Placement.open(**receipt.layout.options())
    return Placement.open()


def replay(receipt: Receipt, checkpoint: Checkpoint, placement: Placement) -> Verdict:
    llm = LLM(
        checkpoint,
        **placement.options(),
        numerics=receipt.numerics,  # type: ignore[arg-type]
        quantize=receipt.quantize,
        cache_format=receipt.cache_format,
        context=context_for(receipt, checkpoint),
        max_batch=1,
    )
    done, total = count(1), receipt.steps
    for number, answer in enumerate(receipt.answers, 1):
        again = _again(llm, receipt, answer)
        for at, (want, got) in enumerate(zip(answer.steps, again, strict=True), 1):
            if got != want:
                of = f" of answer {number}" * (len(receipt.answers) > 1)
                report = f"step {at}{of} differs: {_difference(want, got)}"
                return Verdict(False, f"{report}\n{_meaning(receipt, llm._placement.layout)}")
            telemetry.emit("check.stepping", done=next(done), total=total)
    return Verdict(True, "identical")


def _again(llm: LLM, receipt: Receipt, answer: Answer) -> Iterator[Step]:
    sampling = replace(receipt.sampling, max_tokens=len(answer.steps), ignore_eos=True)
    for _, steps in _witnessed(llm, llm._prompter.job(answer.prompt, sampling)):
        yield from steps


def _difference(want: Step, got: Step) -> str:
    logits = (
        "the logits are the same" if got.logits == want.logits else "the logits have other bits"
    )
    if got.token == want.token:
        return f"{logits}, though the token is still {got.token}"
    return f"{logits}, and the token is {got.token} where the receipt has {want.token}"


def _meaning(receipt: Receipt, layout: Layout) -> str:
    deciding = identity.of_layout(layout, receipt.numerics)
    if receipt.numerics == "invariant":
        deciding |= {fact: deciding.get(fact) for fact in identity.OF_UNLIKE_DEVICES}
    facts = identity.unlike({fact: receipt.machine.get(fact) for fact in deciding}, deciding)
    if facts and receipt.numerics == "invariant":
        return (
            "That shows no fault: invariant numerics repeat only on the same hardware and "
            f"software, and the receipt's are not these.{facts}\n"
            "A run with --numerics portable can be checked on any device."
        )
    if facts:
        return (
            f"With {receipt.numerics} numerics every device must agree, but greta's own code is "
            f"not the receipt's, and may be the cause.{facts}"
        )
    promise = "The hardware and software are like the receipt's"
    if receipt.numerics != "invariant":
        promise = f"With {receipt.numerics} numerics every device must agree"
    return f"{promise}, so a device computes wrongly, or the receipt was changed."
