"""The `speculate` option: finds a draft model or an MTP head, and budgets its memory."""

import os
from contextlib import nullcontext, suppress
from typing import NamedTuple

from greta.errors import InvalidArgument, ModelError, OutOfMemory
from greta.llm.budget import Needs
from greta.llm.checkpoints import Checkpoint, ModelName, open_checkpoint
from greta.llm.layers.state import PAGE_SIZE, Capacity, pages_for
from greta.llm.model import Model
from greta.llm.parameters import Parameters
from greta.llm.partition import Fit, Partitioner
from greta.llm.placement import Placement
from greta.llm.upload import Upload
from greta.ops.weight import packed_nbytes
from greta.runtime.device import Device

MOST = 7  # the most tokens that a draft model proposes for a request in one step
CHUNK = 256  # a draft model's prefill chunk, in tokens
# These bound the draft model's KV cache, whatever the target's context and batch size.
_CONTEXT, _SEQUENCES = 2048, 4

MODES = ("auto", "off", "lookup", "mtp")


class Draft(NamedTuple):
    model: Model
    capacity: Capacity
    sequences: int
    context: int


class Drafting(NamedTuple):
    draft: Draft | None  # Without one, drafts are looked up in the context.
    backs_off: bool


class DraftSource:
    """Resolves `speculate`. Under "auto", a damaged or oversized MTP head falls back to look-up."""

    def __init__(
        self, speculate: ModelName, target: Checkpoint, quantize: str | None, sequences: int
    ) -> None:
        if not isinstance(speculate, str | os.PathLike | Checkpoint) or speculate == "":
            raise InvalidArgument(
                f"speculate is {speculate!r:.80}, but must be {', '.join(MODES)} or a model"
            )
        mode = speculate.strip().lower() if isinstance(speculate, str) else None
        self._mode, self._target = mode if mode in MODES else None, target
        self._insists = self._mode in ("mtp", None)
        self._candidate: _Candidate | None = None
        with nullcontext() if self._insists else suppress(ModelError):
            if draft := target.mtp_head() if self._mode else _matching(speculate, target):
                self._candidate = _Candidate(draft, quantize, sequences)
        if self._insists and not self._candidate:
            raise InvalidArgument(
                f"{target.name} has no MTP head that greta can run; give speculate lookup, or a "
                "smaller model"
            )

    def fit(self, partitioner: Partitioner, wanted: Placement, usual_cache_tokens: int) -> Fit:
        """Fit the target with room for drafts, without changing its placement. In every mode, the
        default context leaves room for the model's own MTP head and draft slots, so that no mode
        refuses a prompt that another accepts."""
        alone, config = partitioner.fit(wanted, usual_cache_tokens), self._target.config
        if not self._candidate and not config.recurrent:
            return alone
        beside = self._candidate.nbytes if self._candidate else lambda *_: 0
        least = 1 if self._insists else alone.context / 2
        with suppress(OutOfMemory):
            both = partitioner.fit(alone.placement, usual_cache_tokens, beside)
            same_bits = config.within(both.context) == config.within(alone.context)
            if same_bits and both.context >= least:
                return alone._replace(context=both.context) if self._mode == "off" else both
        if self._candidate and self._insists:
            devices = alone.placement.devices
            raise OutOfMemory(
                f"speculate asks for {self._candidate.name}, which does not fit beside "
                f"{self._target.name} on {devices[-1].id}: it needs "
                f"{beside(devices[-1], len(devices) == 1):,} bytes more; name a shorter context or "
                "a smaller draft model, or give speculate lookup"
            )
        self._candidate = None
        return alone

    def load(self, target: Model) -> Drafting | None:
        if self._mode == "off" or not target.config.generates:
            return None
        draft = None
        with nullcontext() if self._insists else suppress(ModelError, OutOfMemory):
            if self._candidate and self._mode != "lookup":
                draft = self._candidate.load(target)
        return Drafting(draft, backs_off=self._mode == "auto")


class _Candidate:
    """A draft model before it is loaded. It goes to the device that has the model's last layer."""

    def __init__(self, checkpoint: Checkpoint, quantize: str | None, sequences: int) -> None:
        self.name, self._checkpoint = checkpoint.name, checkpoint
        self._parameters = Parameters(checkpoint)
        self._quantize = None if self._parameters.is_quantised else quantize
        self._format = self._parameters.cache_format(self._quantize)
        self._sequences = min(sequences, _SEQUENCES)
        self._context = min(checkpoint.config.max_positions, _CONTEXT)
        # Large enough that no sequence is ever preempted.
        pages = self._sequences * pages_for(self._context + PAGE_SIZE)
        self._capacity = Capacity(pages, pages, self._sequences * (MOST + 2))

    def nbytes(self, device: Device, has_embeddings: bool) -> int:
        p, config = self._parameters, self._checkpoint.config
        lent = {*p.head.matrices, *["token_embd"] * has_embeddings} if config.mtp_input else set()
        own = p.footprint - p.footprint_of(lent)
        weights = sum(
            count * packed_nbytes(device, part.format_with(self._quantize), part.shape)
            for part, count in own.items()
        )
        needs = Needs(config, weights, self._format, CHUNK, self._sequences)
        return needs.total(self._context, self._capacity)

    def load(self, target: Model) -> Draft:
        """Drafts cannot change the result, so they always use the faster numerics."""
        config = self._checkpoint.config.within(self._context)
        placement = Placement((target.device,), (len(config.layers),))
        lent = target.tables_on(target.device) if config.mtp_input else {}
        upload = Upload(self._checkpoint, self._parameters, placement, self._quantize, lent)
        outer, head, *weights = upload.groups()
        model = Model(config, placement, outer, head, weights, self._format, "invariant")
        target.gives_states = model.gives_states
        return Draft(model, self._capacity, self._sequences, self._context)


def _matching(name: ModelName, target: Checkpoint) -> Checkpoint:
    try:
        draft = name if isinstance(name, Checkpoint) else open_checkpoint(name)
    except ModelError as error:
        raise ModelError(f"speculate must be {', '.join(MODES)} or a model: {error}") from None
    if reason := _mismatch(draft, target):
        raise InvalidArgument(
            f"{draft.name} cannot draft for {target.name}, as {reason}; give speculate a smaller "
            "model of the same family, or lookup"
        )
    return draft


def _mismatch(draft: Checkpoint, target: Checkpoint) -> str | None:
    """Why `draft` cannot draft for `target`, or None. Vocabularies may differ in padding."""
    for each in (draft, target):
        if not each.config.generates:
            return f"{each.name} generates no text"
    sizes = draft.config.vocabulary, target.config.vocabulary
    ours, theirs = draft.tokenizer, target.tokenizer
    if not ours or not theirs:
        unlike = f"their vocabularies have {sizes[0]:,} and {sizes[1]:,} tokens"
        return None if sizes[0] == sizes[1] else unlike
    for token in range(min(*sizes, ours.size, theirs.size)):
        if (own := ours.spelling(token)) != (other := theirs.spelling(token)):
            if ours.is_added(token) and theirs.is_added(token):
                continue  # Fine-tunes rename these, and such a draft is merely wrong.
            if ours.token_bytes(token) != theirs.token_bytes(token):
                return f"token {token} is {own!r:.40} in one vocabulary, {other!r:.40} in the other"
    return None
