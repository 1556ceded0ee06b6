"""Loads a model: opens its checkpoint, budgets memory and uploads the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral

from greta.errors import InvalidArgument, Unsupported
from greta.intents import Numerics
from greta.intents.formats import FORMATS
from greta.intents.quantisers import QUANTISERS
from greta.llm import budget, template
from greta.llm.checkpoints import Checkpoint, ModelName, open_checkpoint
from greta.llm.drafting import Drafting, DraftSource
from greta.llm.layers.state import Capacity
from greta.llm.model import Model
from greta.llm.parameters import Parameters
from greta.llm.partition import Partitioner
from greta.llm.placement import Placement
from greta.llm.tokenizer import Tokenizer
from greta.llm.upload import Upload


@dataclass(frozen=True)
class Loaded:
    name: str
    model: Model
    tokenizer: Tokenizer | None
    stop_tokens: frozenset[int]
    sampling: Mapping[str, float]  # what the checkpoint recommends
    context: int  # the most tokens of one sequence
    capacity: Capacity  # what the cache is to hold
    drafting: Drafting | None


def load(
    model: ModelName,
    placement: Placement,
    *,
    numerics: Numerics = "invariant",
    revision: str | None = None,
    quantize: str | None = None,
    cache_format: str | None = None,
    speculate: ModelName = "off",
    context: int | None = None,
    sequences: int = 1,
    prefill_chunk: int = 512,
    cache_tokens: int | None = None,
    usual_cache_tokens: int = 0,
) -> Loaded:
    """The KV cache holds `cache_tokens` if given. Otherwise it holds at least one context, and up
    to `usual_cache_tokens` if memory allows.

    All checks run before anything is allocated on a device.
    """
    counts = {"context": 1 if context is None else context, "prefill_chunk": prefill_chunk}
    for name, value in counts.items():
        if not isinstance(value, Integral) or value < 1:
            raise InvalidArgument(f"{name} is {value!r}, but must be a whole number from 1")
    if quantize is not None and (quantize := str(quantize).lower()) not in QUANTISERS:
        raise InvalidArgument(
            f"quantize is {quantize!r}, but must be {' or '.join(QUANTISERS)}; other formats come "
            "as GGUF files"
        )
    cache_format = _checked_cache_format(cache_format, numerics)
    checkpoint = model if isinstance(model, Checkpoint) else open_checkpoint(model, revision)
    if cache_format:
        config = checkpoint.config.map(lambda block: block.for_quantised_cache())
        checkpoint = replace(checkpoint, config=config)
    config, tokenizer = checkpoint.config, checkpoint.tokenizer
    if context is not None and context > config.max_positions:
        raise InvalidArgument(
            f"context is {context}, but {checkpoint.name} has only {config.max_positions} positions"
        )
    for _, block in config.sublayers():
        if numerics == "portable" and block.beyond_portable:
            raise Unsupported(
                f'{checkpoint.name} is {block.beyond_portable}, which numerics="portable" does not '
                'cover; use "invariant"'
            )
    parameters = Parameters(checkpoint)
    if quantize and parameters.is_quantised:
        raise InvalidArgument(f"{checkpoint.name} is quantised already; leave out quantize")

    source = DraftSource(speculate, checkpoint, quantize, sequences)
    keys = FORMATS[cache_format] if cache_format else parameters.cache_format(quantize)
    partitioner = Partitioner(
        checkpoint.name,
        parameters,
        budget.Needs(config, 0, keys, int(prefill_chunk), sequences),
        quantize,
        [] if parameters.is_quantised else list(QUANTISERS),
        None if context is None else int(context),
        cache_tokens,
    )
    placement, context, capacity = source.fit(partitioner, placement, usual_cache_tokens)
    if tokenizer and tokenizer.can_chat:
        template.prepare()
    outer, head, *weights = Upload(checkpoint, parameters, placement, quantize).groups()
    loaded = Model(config.within(context), placement, outer, head, weights, keys, numerics)
    return Loaded(
        checkpoint.name,
        loaded,
        tokenizer,
        checkpoint.stop_tokens,
        checkpoint.sampling,
        context,
        capacity,
        source.load(loaded),
    )


def _checked_cache_format(name: str | None, numerics: str) -> str | None:
    if name is None:
        return None
    if (name := str(name).lower()) != "q8_0":
        raise InvalidArgument(f"cache_format is {name!r}, but must be q8_0, or be left out")
    if numerics == "portable":
        raise Unsupported('numerics="portable" does not cover a q8_0 cache; leave out cache_format')
    return name
