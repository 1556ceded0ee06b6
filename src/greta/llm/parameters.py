"""The tensors that a config calls for, found and checked before any goes to the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import ModelError
from greta.intents.blocks import Blocks
from greta.intents.formats import FORMATS
from greta.llm.checkpoints import Checkpoint
from greta.llm.config import Layer

M = TypeVar("M")
V = TypeVar("V")
Values = Array | Blocks
_FLOATS = {entry.dtype: name for name, entry in FORMATS.items() if entry.dtype is not None}


class Matrix(NamedTuple):
    """What becomes one `Weight`. Its parts are stacked by rows, or are an expert each."""

    name: str
    parts: Sequence[Values]
    experts: bool = False
    exact: bool = False  # It is small and touchy, so it is never quantised.

    def formats(self, quantize: str | None = None) -> list[str]:
        own = (p.format if isinstance(p, Blocks) else _FLOATS[p.dtype] for p in self.parts)
        return [name if self.exact else quantize or name for name in own]


@dataclass
class Group(Generic[M, V]):
    """A layer's parameters, or those outside the layers, by GGUF's names less ".weight"."""

    matrices: dict[str, M] = field(default_factory=dict)
    vectors: dict[str, V] = field(default_factory=dict)


class Parameters:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._config = checkpoint, checkpoint.config
        self._unread = set(checkpoint.tensors)
        self.outer = self._outer()
        self.layers = [self._layer(f"blk.{i}.", x) for i, x in enumerate(self._config.stack)]
        self._refuse_unread()
        checkpoint.release_pages()

    @property
    def matrices(self) -> Iterator[Matrix]:
        return (
            matrix for group in (self.outer, *self.layers) for matrix in group.matrices.values()
        )

    def cache_dtype(self, quantize: str | None) -> DType:
        """That of the weights which make the keys, or float16 if they are quantised."""
        dtype = FORMATS[self.layers[0].matrices["attn_qkv"].formats(quantize)[1]].dtype
        return dtypes.float16 if dtype is None else dtype

    def _outer(self) -> Group[Matrix, Array]:
        c, group = self._config, Group[Matrix, Array]()
        table, head = "token_embd.weight", "output.weight"
        if c.tied_embeddings and not self._has(table) and self._has(head):
            table = head  # Exports keep either name, or both.
        embeddings = self._take(table, c.vocabulary, c.hidden)
        group.matrices["token_embd"] = Matrix(table, [embeddings])
        if not c.tied_embeddings or (self._has(head) and table != head):
            # A fine-tune may have trained the two apart, and left the config as it was.
            output = self._take(head, c.vocabulary, c.hidden)
            if not (c.tied_embeddings and self._same(embeddings, output)):
                group.matrices["output"] = Matrix(head, [output])
        if c.learned_positions:
            positions = self._take("position_embd.weight", c.max_positions, c.hidden)
            group.matrices["position_embd"] = Matrix("position_embd", [positions], exact=True)
        self._norm(group, "", "output_norm", c.hidden)
        return group

    def _layer(self, at: str, layer: Layer) -> Group[Matrix, Array]:
        c, group = self._config, Group[Matrix, Array]()
        q, kv, wide = c.heads * c.head_dim, c.kv_heads * c.head_dim, layer.intermediate
        qkv = {"attn_q": q, "attn_k": kv, "attn_v": kv}
        parts = {
            "attn_qkv": self._pieces(at, "attn_qkv", qkv, "weight", c.hidden),
            "attn_output": [self._take(f"{at}attn_output.weight", c.hidden, q)],
        }
        if layer.experts:
            self._experts(group, at, layer.experts.count, wide)
        else:
            inward = {"ffn_gate": wide, "ffn_up": wide} if c.gated else {"ffn_up": wide}
            pieces = self._pieces(at, "ffn_up", inward, "weight", c.hidden)
            parts |= {name: [piece] for name, piece in zip(inward, pieces, strict=True)}
            parts["ffn_down"] = [self._take(f"{at}ffn_down.weight", c.hidden, wide)]
        for name, pieces in parts.items():
            group.matrices[name] = Matrix(at + name, pieces)
            if name in c.biased:
                rows = qkv if name == "attn_qkv" else {name: len(pieces[0])}
                biases = self._pieces(at, name, rows, "bias")
                group.vectors[f"{name}.bias"] = np.concatenate([_floats(b) for b in biases])

        norms = dict.fromkeys(("attn_norm", "ffn_norm"), c.hidden)
        if c.post_norms:
            norms |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), c.hidden)
        if c.head_norms:
            norms |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), c.head_dim)
        for name, size in norms.items():
            self._norm(group, at, name, size)
        return group

    def _experts(self, group: Group[Matrix, Array], at: str, count: int, wide: int) -> None:
        """Files hold a tensor for each expert, or one for all, or one for all gates and ups."""
        hidden = self._config.hidden
        # In float32, as a near tie between two experts turns on the last bits.
        router = _floats(self._take(f"{at}ffn_gate_inp.weight", count, hidden))
        group.matrices["ffn_gate_inp"] = Matrix(f"{at}ffn_gate_inp", [router], exact=True)
        shapes = {"ffn_gate": (wide, hidden), "ffn_up": (wide, hidden), "ffn_down": (hidden, wide)}
        for index, (name, shape) in enumerate(shapes.items()):
            if self._has(fused := f"{at}ffn_gate_up_exps.weight") and name != "ffn_down":
                both = self._take(fused, count, 2 * wide, hidden)
                parts = [both[e][index * wide : (index + 1) * wide] for e in range(count)]
            elif self._has(stacked := f"{at}{name}_exps.weight"):
                every = self._take(stacked, count, *shape)
                parts = [every[e] for e in range(count)]
            else:
                parts = [self._take(f"{at}{name}.{e}.weight", *shape) for e in range(count)]
            group.matrices[name] = Matrix(at + name, parts, experts=True)

    def _norm(self, group: Group[Matrix, Array], at: str, name: str, size: int) -> None:
        weights = _floats(self._take(f"{at}{name}.weight", size))
        group.vectors[name] = weights + np.float32(self._config.norm_offset)
        if self._config.norm == "layer":
            group.vectors[f"{name}.bias"] = _floats(self._take(f"{at}{name}.bias", size))

    def _pieces(
        self, at: str, fused: str, rows: dict[str, int], kind: str, *rest: int
    ) -> list[Values]:
        """Tensors that a file holds apart, or as the rows of one that is called `fused`."""
        bounds = [0, *accumulate(rows.values())]
        stored = self._checkpoint.tensors.get(f"{at}{fused}.{kind}")
        if stored is None or (fused in rows and stored.values.shape[:1] != (bounds[-1],)):
            return [self._take(f"{at}{name}.{kind}", size, *rest) for name, size in rows.items()]
        whole = self._take(f"{at}{fused}.{kind}", bounds[-1], *rest)
        return [whole[first:last] for first, last in pairwise(bounds)]

    def _has(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def _take(self, name: str, *shape: int) -> Values:
        model = self._checkpoint.name
        if not self._has(name):
            raise ModelError(
                f"{model} lacks the tensor {self._checkpoint.spell(name)}, which its config calls "
                "for; check that its files are all there, and of one model"
            )
        own_name, values = self._checkpoint.tensors[name]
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
        used = ("token_embd", "output", *(f"blk.{i}." for i in range(self._config.layers)))
        if stray := sorted(name for name in self._unread if name.startswith(used)):
            own_name = self._checkpoint.tensors[stray[0]].name
            raise ModelError(
                f"{self._checkpoint.name} has the tensor {own_name!r}, for which its config has no "
                "place; greta does not support this variant of the model"
            )


def _floats(values: Values) -> Array:
    return values.decode() if isinstance(values, Blocks) else values.astype(np.float32)
