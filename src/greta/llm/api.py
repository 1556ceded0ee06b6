"""`greta.LLM`."""

import os
from collections.abc import Generator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from greta.dtypes import Array
from greta.errors import Closed, InvalidArgument
from greta.intents.base import Numerics, check_numerics
from greta.kernels import tuning
from greta.llm.checkpoints import Checkpoint, ModelName, open_checkpoint
from greta.llm.client import Client
from greta.llm.engine import Engine, Job, Update
from greta.llm.engine.job import check_range
from greta.llm.loading import load
from greta.llm.placement import DeviceName, Layers, Placement, Split
from greta.llm.prompter import Prompter
from greta.ops.planner import family
from greta.runtime import internal
from greta.runtime.closing import Closing

if TYPE_CHECKING:
    from greta.llm.receipts.recorder import Recorder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MAX_BATCH = 64


class _Sizes(NamedTuple):
    """Defaults for devices with at least `memory_bytes` of dedicated memory."""

    memory_bytes: int
    max_batch: int
    prefill_chunk: int
    cache_tokens: int


_SIZES = (
    _Sizes(70 << 30, 256, 4096, 262144),
    _Sizes(30 << 30, MAX_BATCH, 2048, 65536),
    _Sizes(0, MAX_BATCH, 512, 16384),
)


class LLM(Client, Closing):
    """A language model on a device, from a GGUF file, a folder or a name on the Hugging Face hub.

    `quantize`, "q8_0", "q4_0" or "fp8", shrinks float weights as they load, and
    `cache_format="q8_0"` halves the KV cache. `numerics="portable"` gives the same bits on every
    device. No other option changes a bit, but for `context` with "dynamic" or "longrope" RoPE:

    - `context` is the most tokens of a prompt and its answer: by default what fits, and at most
      4,096 on shared memory;
    - `max_batch` is how many sequences run at once, and `prefill_chunk` how many prompt tokens;
    - `cache_tokens` is the size of the KV cache, which all sequences share;
    - `speculate` says where the drafts come from that let a step give several tokens: "lookup" in
      the context, "mtp" for the checkpoint's own head, a smaller model with the same vocabulary, or
      "off". "auto" takes the head or else the look-up, for as long as that saves time;
    - `graphs=False` launches a step's kernels one by one, and not as the driver's own graph.

    `split`, such as "rocm:all" or a list of devices, puts consecutive layers on each. `layers` says
    how many; by default that follows from free memory. `experts_device="cpu"` keeps and computes
    the experts there. Over like devices, the bits are those of one. `device` is then the first.

    `receipt` names a file that records every answer, for `greta check --receipt`. It is complete
    after `close`, or once the program has ended.

    Any thread may call it, and calls that overlap share their steps. `generate` lists the options
    of sampling.
    """

    def __init__(
        self,
        model: ModelName = DEFAULT_MODEL,
        device: DeviceName = "auto",
        *,
        numerics: Numerics = "invariant",
        revision: str | None = None,
        quantize: str | None = None,
        cache_format: str | None = None,
        context: int | None = None,
        max_batch: int | None = None,
        prefill_chunk: int | None = None,
        cache_tokens: int | None = None,
        graphs: bool | None = None,
        split: Split | None = None,
        layers: Layers | None = None,
        experts_device: DeviceName | None = None,
        speculate: ModelName = "auto",
        receipt: str | os.PathLike[str] | None = None,
    ) -> None:
        check_numerics(numerics)
        if graphs not in (None, False, True):
            raise InvalidArgument(f"graphs is {graphs!r:.80}, but must be True or False")
        if max_batch is not None:
            check_range("max_batch", max_batch, 1, 1024, whole=True)
        if cache_tokens is not None:
            check_range("cache_tokens", cache_tokens, 1, whole=True)
            if isinstance(context, Integral) and cache_tokens < context:
                raise InvalidArgument(
                    f"cache_tokens is {cache_tokens}, but must hold the context of {context}"
                )
        self._recorder: Recorder | None = None
        if receipt is not None:
            options = dict(numerics=numerics, quantize=quantize, cache_format=cache_format)
            model, self._recorder = _recording(receipt, model, revision, options)
        placement = Placement.open(device, split, layers, experts_device)
        own = min(
            0 if info.shares_host_memory else info.memory_bytes
            for info in map(internal.info, placement.all_devices)
        )
        usual = next(sizes for sizes in _SIZES if own >= sizes.memory_bytes)
        max_batch = max_batch or usual.max_batch
        chunk = usual.prefill_chunk if prefill_chunk is None else prefill_chunk
        loaded = load(
            model,
            placement,
            numerics=numerics,
            revision=revision,
            quantize=quantize,
            cache_format=cache_format,
            speculate=speculate,
            context=context,
            sequences=int(max_batch),
            prefill_chunk=chunk,
            cache_tokens=None if cache_tokens is None else int(cache_tokens),
            usual_cache_tokens=usual.cache_tokens,
        )
        self._placement = loaded.model.placement
        self.device = self._placement.devices[0]
        self._prompter = Prompter(
            loaded.name,
            min(loaded.context, int(cache_tokens or loaded.context)),
            loaded.model.config,
            loaded.tokenizer,
            loaded.sampling,
        )
        self._open: Engine | None = Engine(loaded, int(max_batch), int(chunk))
        if graphs is not None:
            for stream in self._open.runner.streams:
                stream._native_graphs = graphs
        if self._recorder:
            self._recorder.admit(self.context, self._placement.layout)

    def _suggests_tuning(self) -> bool:
        """True once per card, if neither greta's tables nor the user have tuned its tiles."""
        search = family(self.device).search if self._engine.model.numerics != "portable" else None
        whole = self._placement.layout.is_whole  # `greta bench --tune` takes no split model.
        return whole and tuning.should_suggest(search, internal.info(self.device))

    @property
    def draft_tokens(self) -> int:
        """How many draft tokens have been verified."""
        return self._engine.speculator.drafted

    @property
    def draft_tokens_accepted(self) -> int:
        """How many draft tokens have been accepted."""
        return self._engine.speculator.accepted

    def logits(self, token_ids: Sequence[int]) -> Array:
        """Float32 [tokens, vocabulary]: row i scores the token after token i."""
        self._prompter.check_generates()
        return self._engine.logits(self._prompter.ids(token_ids, room=0))

    def close(self) -> None:
        """Free the weights and the cache, and complete the receipt."""
        self._open = None
        if self._recorder:
            self._recorder.close()

    @property
    def _engine(self) -> Engine:
        if self._open is None:
            raise Closed(f"the model {self.name} was used after it was closed")
        return self._open

    def _run(self, jobs: Sequence[Job]) -> Generator[tuple[int, Update], None, None]:
        return self._recorder.run(self._engine, jobs) if self._recorder else self._engine.run(jobs)


def _recording(
    receipt: str | os.PathLike[str], model: ModelName, revision: str | None, options: dict[str, Any]
) -> "tuple[Checkpoint, Recorder]":
    from greta.llm.receipts import destination, recorder  # imported late, for faster start-up

    path = destination.writable(receipt)  # A bad path fails before any download.
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
    return checkpoint, recorder.Recorder(path, checkpoint, {**options, "revision": revision})
