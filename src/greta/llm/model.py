"""A model on its devices: its embeddings, its layers in turn, and its head."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

from greta.intents import Numerics, Phase
from greta.intents.formats import Format
from greta.llm.config import Config
from greta.llm.layers.forward import Inputs, Pass
from greta.llm.layers.state import Capacity, Recurrent
from greta.llm.layers.tensors import Group, Weights
from greta.llm.placement import Placement
from greta.ops.elementwise import add, mul
from greta.ops.fuse import fuse
from greta.ops.kv_cache import KVCache
from greta.ops.maths import tanh
from greta.ops.products import linear
from greta.ops.rows import embedding
from greta.ops.weight import Weight
from greta.runtime.device import Device
from greta.runtime.relay import Relay
from greta.runtime.tensor import Tensor

__all__ = ["Cache", "Inputs", "Model"]


@dataclass(frozen=True)
class Cache:
    """The state of every sublayer, in their order."""

    capacity: Capacity
    states: Sequence[KVCache | Recurrent | None]  # Two sublayers may share one.

    @property
    def pools(self) -> list[Tensor]:
        distinct = {id(state): state for state in self.states if state}
        return [pool for state in distinct.values() for pool in state.pools]


@fuse
def _softcap(x: Tensor, cap: float) -> Tensor:
    return tanh(x / cap) * cap


class Model:
    def __init__(
        self,
        config: Config,
        placement: Placement,
        outer: Weights,
        head: Weights,
        weights: Sequence[Weights],
        cache_format: Format,
        numerics: Numerics,
    ) -> None:
        """`outer` is what comes before the layers, and `weights` has a group for each sublayer."""
        self.config, self.cache_format, self.numerics = config, cache_format, numerics
        self.placement = placement
        self.device = placement.devices[-1]  # holds the LM head, and so the logits
        # Whether decode steps return hidden states, for an MTP head.
        self.gives_states = bool(config.mtp_input)
        self._outer, self._head, self._weights = outer, head, weights
        self._prefixes, self._blocks = zip(*config.sublayers(), strict=True)
        self._stages = [  # of each sublayer
            stage
            for stage, layers in enumerate(placement.stages)
            for layer in layers
            for _ in config.layers[layer].blocks
        ]
        # Whether each sublayer comes after the last stateful one, so that no later token needs it.
        keeping = max((at for at, block in enumerate(self._blocks) if block.state), default=-1)
        self._trailing = [at > keeping for at in range(len(self._blocks))]

    @property
    def formats(self) -> tuple[str, ...]:
        """The weights' formats, the most common first."""
        groups = (self._outer.matrices | self._head.matrices, *(w.matrices for w in self._weights))
        counts = Counter(name for group in groups for m in group.values() for name in m.formats)
        return tuple(name for name, _ in counts.most_common())

    @property
    def bytes_per_token(self) -> int:
        """The bytes of weights that one decode step reads."""
        return sum(self.bytes_read().values())

    def bytes_read(self) -> Counter[Device]:
        """The bytes of weights that one decode step reads on each device."""
        read = Counter({self.device: sum(m.nbytes for m in self._head.matrices.values())})
        for block, w in zip(self._blocks, self._weights, strict=True):
            for name, matrix in w.matrices.items():
                read[matrix.device] += int(block.bytes_read(Group({name: matrix})))
        return read

    def named_tensors(self, cache: Cache) -> Iterator[tuple[str, Weight | Tensor]]:
        """The weights by their names, and the cache's pools by their layer's."""
        groups = (self._outer, self._head, *self._weights)
        for prefix, w in zip(("", "", *self._prefixes), groups, strict=True):
            for table in (w.matrices, w.vectors):
                yield from ((prefix + name, table[name]) for name in table)
        for prefix, state in zip(self._prefixes, cache.states, strict=True):
            yield from ((prefix.rstrip("."), pool) for pool in (state.pools if state else ()))

    def tables_on(self, device: Device) -> dict[str, Weight]:
        """The embedding table and the LM head, as far as they are on that device."""
        tables = {"token_embd": self._outer.matrices["token_embd"]} | self._head.matrices
        return {name: table for name, table in tables.items() if table.device is device}

    def new_cache(self, capacity: Capacity) -> Cache:
        devices = self.placement.devices
        own = {
            prefix: block.state.allocate(devices[stage], self.cache_format, capacity)
            for (prefix, block), stage in zip(self.config.sublayers(), self._stages, strict=True)
            if block.state
        }
        states = [
            own[prefix] if block.state else own.get(f"blk.{block.kv_source}.")
            for prefix, block in self.config.sublayers()
        ]
        return Cache(capacity, states)

    def forward(
        self,
        inputs: Inputs,
        cache: Cache,
        phase: Phase,
        relay: Relay | None = None,
        preceding: Tensor | None = None,
        last_only: bool = False,
    ) -> Tensor:
        """The residual stream after the last layer: float32 [rows, tokens, hidden].

        The inputs are on the first device. A split model needs a running relay. An MTP head needs
        `preceding`, the hidden state before each token. With `last_only`, the result has just each
        row's last token, and the others stop after the last sublayer that writes to the cache.
        """
        c, tables, run = self.config, self._outer.matrices, Pass(phase, self.numerics)
        x = embedding(inputs.ids, tables["token_embd"], numerics=self.numerics)
        if c.embedding_scale != 1:
            mul(x, c.embedding_scale, out=x)
        if c.learned_positions:
            places = embedding(inputs.positions, tables["position_embd"], numerics=self.numerics)
            add(x, places, out=x)
        if c.token_types:
            add(x, self._outer.vectors["token_types"], out=x)
        if c.input_norm:
            x = c.input_norm(x, self._outer, "token_embd_norm", run)
        if c.mtp_input:
            assert preceding is not None
            x = c.mtp_input(x, preceding, self._outer, run)
        own = [c.layer_embeddings(x, inputs.ids, self._outer, run)] if c.layer_embeddings else []
        parts = zip(self._stages, self._trailing, strict=True)
        sublayers = zip(parts, self._blocks, self._weights, cache.states, strict=True)
        for (stage, trailing), members in groupby(sublayers, key=itemgetter(0)):
            if trailing and last_only:
                x, inputs, own = x[:, -1:].contiguous(), inputs.last(), [y[:, -1:] for y in own]
            if stage != (relay.place if relay else 0):
                assert relay
                x, *rest = relay.carry(stage, x, *inputs, *own)
                inputs, own = Inputs(*rest[: len(inputs)]), rest[len(inputs) :]
            run = Pass(phase, self.numerics, own[0] if own else None, relay)
            for _, block, w, state in members:
                x = block(x, w, state, inputs, run)
        return x

    def states(self, x: Tensor) -> Tensor:
        """The hidden states after the final norm, for pooling or for an MTP head."""
        norm, run = self.config.output_norm, Pass("prefill", self.numerics)
        return norm(x, self._head, "output_norm", run) if norm else x

    def logits(self, x: Tensor, phase: Phase) -> Tensor:
        c, run = self.config, Pass(phase, self.numerics)
        assert c.output_norm
        x, options = c.output_norm.before_product(x, self._head, "output_norm", run)
        scale = None if c.logit_scale == 1 else c.logit_scale
        (head,) = self._head.matrices.values()
        y = linear(x, head, scale=scale, phase=phase, numerics=self.numerics, **options)
        return _softcap(y, c.logit_softcap, out=y) if c.logit_softcap else y
