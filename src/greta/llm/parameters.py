"""The tensors that a config calls for, found and checked before any goes to the device."""

from collections import ChainMap, Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from greta.dtypes import Array
from greta.errors import ModelError
from greta.intents.blocks import Blocks
from greta.intents.formats import FORMATS, PLAIN, Format
from greta.llm.checkpoints import Checkpoint
from greta.llm.checkpoints.base import Stored
from greta.llm.layers import Sublayer
from greta.llm.layers.state import Pages
from greta.llm.layers.tensors import (
    Converted,
    ExpertProjections,
    Floats,
    Group,
    Projections,
    Stack,
    Table,
    Vector,
    Wanted,
    spans,
)
from greta.runtime.layout import Shape

Values = Array | Blocks


class Part(NamedTuple):
    """Everything that determines the size of one part of a matrix on a device."""

    format: str
    shape: Shape
    exact: bool

    def format_with(self, quantize: str | None) -> str:
        return self.format if self.exact else quantize or self.format


Footprint: TypeAlias = Counter[Part]


class Matrix(NamedTuple):
    """The source of one `Weight`. Its parts are stacked by rows, or are one for each expert."""

    name: str
    parts: Sequence[Values]
    experts: bool = False
    exact: bool = False  # It is small and sensitive to rounding, so it is never quantised.

    def formats(self, quantize: str | None = None) -> list[str]:
        return [_format(part, None if self.exact else quantize) for part in self.parts]

    @property
    def footprint(self) -> Footprint:
        return Counter(Part(_format(part, None), part.shape, self.exact) for part in self.parts)


class Parameters:
    """A checkpoint's tensors, matched against its config.

    A sublayer's tensors are looked up on demand, and not kept. Some are converted copies, which
    would take gigabytes for all layers of a large model.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self._tensors = ChainMap(dict(checkpoint.tensors))
        self._unread = set(checkpoint.tensors)
        self._projection_formats: dict[str, str] = {}
        self._examples: dict[Hashable, Mapping[str, Any]] | None = {}
        self._block: Sublayer | None = None  # the sublayer that is being read
        self._sublayers = list(self._config.sublayers())
        self.head, self.outer = _apart(self._outer(), self._config.generates)
        # For each layer, the footprint without its experts, and that of its experts.
        self.layer_footprints: list[tuple[Footprint, Footprint]] = []
        indices = iter(range(len(self._sublayers)))
        for layer in self._config.layers:
            footprints = Counter[Part](), Counter[Part]()
            self.layer_footprints.append(footprints)
            for block in layer.blocks:
                for name, matrix in self.sublayer(next(indices)).matrices.items():
                    footprints[name in block.expert_tensors].update(matrix.footprint)
        self._examples = None
        self._refuse_unread()
        checkpoint.release_pages()

    def sublayer(self, index: int) -> Group[Matrix, Array]:
        """The tensors of one sublayer. This is thread-safe."""
        reader = copy(self)
        prefix, reader._block = self._sublayers[index]
        reader._tensors = self._tensors.new_child()  # Converted tensors go into this child.
        group = reader._group(prefix, reader._block.tensors(self._config.hidden))
        if reader._tensors.maps[0]:
            self._checkpoint.release_pages()
        return group

    @cached_property
    def is_quantised(self) -> bool:
        return any(FORMATS[part.format].dtype is None for part in self.footprint)

    @property
    def has_experts(self) -> bool:
        return any(routed for _, routed in self.layer_footprints)

    @property
    def footprint(self) -> Footprint:
        """The footprint of the whole model on one device."""
        layers = (each for footprints in self.layer_footprints for each in footprints)
        return sum(layers, self.outer_footprint(True, True))

    def outer_footprint(self, first: bool, last: bool) -> Footprint:
        """What a device has outside its layers, if it has the first stage or the last."""
        matrices = (self.outer.matrices if first else {}) | (self.head.matrices if last else {})
        return self.footprint_of(matrices)

    def footprint_of(self, names: Iterable[str]) -> Footprint:
        """The footprint of the named matrices outside the layers."""
        matrices = self.outer.matrices | self.head.matrices
        return sum((matrices[name].footprint for name in names), Counter())

    def cache_format(self, quantize: str | None) -> Format:
        """The KV cache's format: that of the first key projection, or float16 if that is
        quantised."""
        states = ((at, block.state) for at, block in self._config.sublayers())
        makers = (at + state.keys_from for at, state in states if isinstance(state, Pages))
        formats = (FORMATS[quantize or self._projection_formats[name]] for name in makers)
        first = next(formats, FORMATS["f16"])
        return FORMATS["f16"] if first.dtype is None else first

    def _outer(self) -> Group[Matrix, Array]:
        c = self._config
        group = self._group("", c.outer_tensors())
        table, head = "token_embd.weight", "output.weight"
        if c.tied_embeddings and not self._has(table) and self._has(head):
            table = head  # Exports keep either name, or both.
        embeddings = self._take(table, c.vocabulary, c.hidden)
        group.matrices["token_embd"] = Matrix(table, [embeddings])
        if c.generates and (not c.tied_embeddings or (self._has(head) and table != head)):
            # A fine-tune may have untied the two without updating its config.
            output = self._take(head, c.vocabulary, c.hidden)
            if not (c.tied_embeddings and self._same(embeddings, output)):
                group.matrices["output"] = Matrix(head, [output])
        if c.learned_positions:
            positions = self._take("position_embd.weight", c.max_positions, c.hidden)
            group.matrices["position_embd"] = Matrix("position_embd", [positions], exact=True)
        if c.token_types:
            types = self._take("token_types.weight", c.token_types, c.hidden)
            group.vectors["token_types"] = _floats(types)[0]
        return group

    def _group(self, at: str, tensors: Iterable[Wanted]) -> Group[Matrix, Array]:
        group = Group[Matrix, Array]()
        for wanted in tensors:
            match wanted:
                case Vector():
                    for name, shape in wanted.shapes().items():
                        values = _floats(self._take(at + name, *shape))
                        group.vectors[name.removesuffix(".weight")] = values
                case Floats():
                    members = (self._take(at + n, *shape) for n, shape in wanted.members.items())
                    group.vectors[wanted.name] = np.concatenate(list(map(_floats, members)), -1)
                case Converted():
                    self._convert(at, wanted)
                case Projections():
                    self._add_projections(group, at, wanted)
                case ExpertProjections():
                    self._add_experts(group, at, wanted)
                case Table():
                    group.vectors[wanted.name] = np.array(wanted.values, np.float32)
        return group

    def _convert(self, at: str, wanted: Converted) -> None:
        """A tensor of an unexpected shape is left as it is, to be used or refused later."""
        if (stored := self._tensors.get(at + wanted.name)) and stored.values.shape == wanted.shape:
            self._unread.discard(at + wanted.name)
            for name, values in self._converted(wanted, stored.values).items():
                self._tensors[at + name] = Stored(stored.name, values)

    def _converted(self, wanted: Converted, values: Values) -> Mapping[str, Any]:
        """Validation needs only shapes and formats, so it converts one layer's tensor and reuses
        the result for all similar layers."""
        if self._examples is None:
            return wanted.convert(values)
        key = (
            self._block,
            wanted.name,
            values.format if isinstance(values, Blocks) else values.dtype,
        )
        if key not in self._examples:
            self._examples[key] = wanted.convert(values)
        return self._examples[key]

    def _add_projections(self, group: Group[Matrix, Array], at: str, wanted: Projections) -> None:
        rows, fused = wanted.rows, wanted.fused
        weights = self._pieces(at, fused, rows, "weight", wanted.columns)
        for name, values in weights.items():
            self._projection_formats[at + name] = _format(_parts(values)[0], None)
        optional = self._checkpoint.unlisted_biases and not wanted.exact
        biased = wanted.bias or (optional and any(self._has(f"{at}{n}.bias") for n in rows))
        biases = self._pieces(at, fused, rows, "bias") if biased else {}
        stacks = {fused: list(rows)} if fused and wanted.stacked else {n: [n] for n in rows}
        for name, members in stacks.items():
            parts = [part for n in members for part in _parts(weights[n])]
            parts = [_floats(part) if wanted.exact else part for part in parts]
            group.matrices[name] = Matrix(at + name, parts, exact=wanted.exact)
            if biased:
                bias = np.concatenate([_floats(biases[n]) for n in members])
                group.vectors[f"{name}.bias"] = bias

    def _add_experts(self, group: Group[Matrix, Array], at: str, wanted: ExpertProjections) -> None:
        """Files hold a tensor for each expert, or one for all, or one for all gates and ups."""
        count, columns = wanted.experts, wanted.columns
        total = sum(wanted.rows.values())
        for name, span in zip(wanted.rows, spans(*wanted.rows.values()), strict=True):
            shape = (wanted.rows[name], columns)
            if wanted.fused and self._has(fused := f"{at}{wanted.fused}{wanted.suffix}.weight"):
                whole = self._take(fused, count, total, columns)
                parts = [whole[e][span] for e in range(count)]
            elif self._has(stacked := f"{at}{name}{wanted.suffix}.weight"):
                whole = self._take(stacked, count, *shape)
                parts = [whole[e] for e in range(count)]
            else:
                parts = [self._take(f"{at}{name}.{e}.weight", *shape) for e in range(count)]
            group.matrices[name + wanted.suffix] = Matrix(at + name, parts, experts=True)

    def _pieces(
        self, at: str, fused: str | None, rows: Mapping[str, int], kind: str, *rest: int
    ) -> dict[str, Values]:
        """Tensors that a file stores separately, or as the rows of one tensor named `fused`."""
        total = sum(rows.values())
        stored = self._tensors.get(f"{at}{fused}.{kind}") if fused else None
        if stored is None or (fused in rows and stored.values.shape[:1] != (total,)):
            return {name: self._take(f"{at}{name}.{kind}", n, *rest) for name, n in rows.items()}
        whole = self._take(f"{at}{fused}.{kind}", total, *rest)
        return {name: whole[span] for name, span in zip(rows, spans(*rows.values()), strict=True)}

    def _has(self, name: str) -> bool:
        return name in self._tensors

    def _take(self, name: str, *shape: int) -> Values:
        model = self._checkpoint.name
        if not self._has(name):
            raise ModelError(
                f"{model} lacks the tensor {self._checkpoint.spell(name)}, which its config calls "
                "for; check that its files are all there, and of one model"
            )
        own_name, values = self._tensors[name]
        if values.shape != shape:
            raise ModelError(
                f"{own_name} of {model} has shape {values.shape}, but its config calls for "
                f"{shape}; check that its files are of one model"
            )
        self._unread.discard(name)
        return values

    def _same(self, a: Values, b: Values) -> bool:
        if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype == b.dtype):
            return False
        step = max(1, (32 << 20) // a[0].nbytes)
        for rows in (slice(first, first + step) for first in range(0, len(a), step)):
            if a[rows].tobytes() != b[rows].tobytes():
                return False
            self._checkpoint.release_pages()
        return True

    def _refuse_unread(self) -> None:
        """Extra heads, such as a value head from training, play no part in the logits."""
        used = ("token_embd", "output", *(prefix for prefix, _ in self._config.sublayers()))
        if stray := sorted(name for name in self._unread if name.startswith(used)):
            own_name = self._tensors[stray[0]].name
            raise ModelError(
                f"{self._checkpoint.name} has the tensor {own_name!r}, for which its config has no "
                "place; greta does not support this variant of the model"
            )


def _apart(
    outer: Group[Matrix, Array], generates: bool
) -> tuple[Group[Matrix, Array], Group[Matrix, Array]]:
    """Separate the final norm and LM head from the rest. Tied embeddings are in both."""
    names = [name for name in outer.vectors if name.startswith("output_norm")]
    head = Group[Matrix, Array](vectors={name: outer.vectors.pop(name) for name in names})
    if "output" in outer.matrices:
        head.matrices["output"] = outer.matrices.pop("output")
    elif generates:
        head.matrices["token_embd"] = outer.matrices["token_embd"]
    return head, outer


def _parts(values: Values | Stack) -> list[Values]:
    return values.parts if isinstance(values, Stack) else [values]


def _format(values: Values, quantize: str | None) -> str:
    return quantize or (values.format if isinstance(values, Blocks) else PLAIN[values.dtype].name)


def _floats(values: Values) -> Array:
    return values.decode() if isinstance(values, Blocks) else values.astype(np.float32)
