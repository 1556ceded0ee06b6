"""The types of a kernel argument, and how a struct of them is packed and declared."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar, get_args, get_type_hints

import numpy as np

from greta import dtypes
from greta.dtypes import DType
from greta.expressions import program
from greta.runtime.tensor import Tensor
from greta.runtime.work import Argument, Out

S = TypeVar("S")


@dataclass(frozen=True, eq=False)
class Type:
    cpp: str
    slang: str
    size: int  # bytes per item
    pack: Callable[[Any], Argument]
    items: int = 1  # More than one makes an array in C++, and a vector in Slang.
    members: Mapping[str, "Type"] = field(default_factory=dict)  # if it is a struct itself
    listed: bool = False  # a variable-length array, which is therefore the last field


class Field(NamedTuple):
    name: str
    type: Type
    offset: int

    def end(self, listed: int) -> int:
        return self.offset + self.type.size * (listed if self.type.listed else self.type.items)


class Struct:
    """A kernel's arguments. Each subclass is a dataclass whose fields have the types below."""

    @classmethod
    @cache
    def layout(cls) -> tuple[Field, ...]:
        hints = get_type_hints(cls, include_extras=True)
        return tuple(laid_out({name: get_args(hint)[1] for name, hint in hints.items()}))

    def into(self, wider: type[S], **fields: Any) -> S:
        """A copy as the struct `wider`, with `fields` added or overridden."""
        return wider(**vars(self) | fields)

    def packed(self) -> dict[str, Argument]:
        packed = {}
        for name, type_, _ in self.layout():
            try:
                packed[name] = type_.pack(getattr(self, name))
            except (TypeError, AttributeError) as error:
                raise TypeError(f"{type(self).__name__}.{name} is {type_.cpp}: {error}") from None
        return packed

    @property
    def listed(self) -> int:
        """The length of the trailing variable-length array, or 0 if there is none."""
        last = self.layout()[-1]
        return len(getattr(self, last.name)) if last.type.listed else 0


def laid_out(types: Mapping[str, Type]) -> Iterator[Field]:
    """The fields with their offsets, aligned as in C. A variable-length array goes last."""
    offset = 0
    for name, type_ in sorted(types.items(), key=lambda item: item[1].listed):
        offset += -offset % min(type_.size, 8)
        yield (placed := Field(name, type_, offset))
        offset = placed.end(0)


def short_name(dtype: DType) -> str:
    """The type's name in the generated DType enums, such as bf16 or u8."""
    return f"{'bf' if dtype == dtypes.bfloat16 else dtype.kind}{8 * dtype.itemsize}"


def _words(count: int) -> Type:
    def pack(values: tuple[int, ...]) -> Argument:
        if len(values) != count:
            raise TypeError(f"it has {count} items, not {len(values)}")
        return tuple(map(operator.index, values))

    return Type("uint32_t", f"uint{count}", 4, pack, items=count)


def _pointer(cpp: str, slang: str, *allowed: DType, written: bool = False) -> Type:
    def pack(x: Tensor | None) -> Argument:
        if x is not None and x.dtype not in (allowed or dtypes.CODES):
            raise TypeError(f"a tensor of {x.dtype} will not do")
        return Out(x) if written and x is not None else x

    return Type(cpp, slang, 8, pack)


def _struct(name: str, pack: Callable[[Any], Argument], **members: Type) -> Type:
    return Type(name, name, list(laid_out(members))[-1].end(0), pack, members=members)


def _written(view: Type) -> Type:
    def pack(x: Tensor) -> Argument:
        return (Out(x), *view.pack(x)[1:])  # type: ignore[index]

    return Type(view.cpp, view.slang, view.size, pack, members=view.members)


def _listed(item: Type) -> Type:
    def pack(values: tuple[Any, ...]) -> Argument:
        return tuple(map(item.pack, values))

    return Type(item.cpp, item.slang, item.size, pack, members=item.members, listed=True)


def _rows(x: Tensor | None) -> Argument:
    return (None, 0, 0) if x is None else (x, dtypes.CODES[x.dtype], x.strides[0])


def _matrices(x: Tensor) -> Argument:
    return (x, dtypes.CODES[x.dtype], *_THREE.pack(x.strides))  # type: ignore[misc]


def _term(x: Tensor | float) -> Argument:
    if not isinstance(x, Tensor):
        return (None, 0, program.bits(x, "float"))
    return (x, dtypes.CODES[x.dtype], x.strides[0] if x.ndim == 2 else 0)


def is_by_row(x: Tensor | float) -> bool:
    """Whether an epilogue's operand has one value for all the columns of a row."""
    return isinstance(x, Tensor) and x.strides[1:] == (0,)


def by_row(terms: tuple[Tensor | float, ...]) -> int:
    """A mask with bit i set if operand i has one value per row."""
    return sum(is_by_row(x) << index for index, x in enumerate(terms))


def _strided(x: Tensor | np.uint64) -> Argument:
    if not isinstance(x, Tensor):
        return (x, 0, 1, 0, 0, 0, 0)
    return (x, dtypes.CODES[x.dtype], 0, _FOUR.pack(x.strides))


_WORD = Type("uint32_t", "uint", 4, operator.index)
_THREE, _FOUR = _words(3), _words(4)
_CODE = Type("DType", "DType", 4, lambda dtype: dtypes.CODES[dtype])
_ADDRESS = _pointer("char*", "Address")
_ROWS = _struct("Rows", _rows, address=_ADDRESS, type=_CODE, stride=_WORD)
_MATRICES = _struct(
    "Matrices",
    _matrices,
    address=_ADDRESS,
    type=_CODE,
    batch_stride=_WORD,
    row_stride=_WORD,
    column_stride=_WORD,
)
_STRIDED = _struct(
    "Operand", _strided, address=_ADDRESS, type=_CODE, is_number=_WORD, strides=_FOUR
)
VIEWS = (_ROWS, _MATRICES, _STRIDED)  # Each kernel family adds methods to these.

U32: TypeAlias = Annotated[int, _WORD]
U32x3: TypeAlias = Annotated[tuple[int, ...], _THREE]
U32x4: TypeAlias = Annotated[tuple[int, ...], _FOUR]
U64: TypeAlias = Annotated[int, Type("uint64_t", "uint64_t", 8, np.uint64)]
F32: TypeAlias = Annotated[float, Type("float", "float", 4, lambda x: np.float32(float(x)))]
Code: TypeAlias = Annotated[DType, _CODE]

# A pointer is null for an omitted operand. Kernels write only through the types named Out*.
_Pointee: TypeAlias = Tensor | None
_INTS = (dtypes.int32, dtypes.uint32)
Address: TypeAlias = Annotated[_Pointee, _ADDRESS]
Floats: TypeAlias = Annotated[_Pointee, _pointer("const float*", "float*", dtypes.float32)]
Ints: TypeAlias = Annotated[_Pointee, _pointer("const int32_t*", "int*", dtypes.int32)]
Words: TypeAlias = Annotated[_Pointee, _pointer("const uint32_t*", "uint*", *_INTS)]
Longs: TypeAlias = Annotated[
    _Pointee, _pointer("const uint64_t*", "uint64_t*", dtypes.int64, dtypes.uint64)
]
OutAddress: TypeAlias = Annotated[_Pointee, _pointer("char*", "Address", written=True)]
OutFloats: TypeAlias = Annotated[
    _Pointee, _pointer("float*", "float*", dtypes.float32, written=True)
]
OutInts: TypeAlias = Annotated[_Pointee, _pointer("int32_t*", "int*", dtypes.int32, written=True)]
OutWords: TypeAlias = Annotated[_Pointee, _pointer("uint32_t*", "uint*", *_INTS, written=True)]

# A matrix with contiguous rows, and a batch of matrices with any strides.
Rows: TypeAlias = Annotated[Tensor, _ROWS]
OptionalRows: TypeAlias = Annotated[_Pointee, _ROWS]
OutRows: TypeAlias = Annotated[Tensor, _written(_ROWS)]
Matrices: TypeAlias = Annotated[Tensor, _MATRICES]
# An epilogue's operands, as Rows. A vector has stride 0. A scalar has a null address, and its bits
# in the stride. Which operands have one value per row is passed separately (see `by_row`).
Terms: TypeAlias = Annotated[
    tuple[Tensor | float, ...], _listed(_struct("Rows", _term, **_ROWS.members))
]
# Tensors of four axes with any strides. A scalar has its bits in the address field.
Operands: TypeAlias = Annotated[tuple[Tensor | np.uint64, ...], _listed(_STRIDED)]
OutOperand: TypeAlias = Annotated[Tensor, _written(_STRIDED)]
