"""Tile tables, by architecture.

A matmul's tile affects only speed: all tiles of a list give the same bits, so the choice may depend
on the number of rows. Settings that affect the bits (the matrix instruction, split-K and
attention's tile) depend only on the intent and the device.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import DType
from greta.intents import Attention, Phase, formats
from greta.intents.attention import NARROW
from greta.kernels.operands import next_power_of_two, tiles
from greta.kernels.triton.layout import STEP, TURN

Weights: TypeAlias = Literal["float32", "16-bit", "8-bit", "quantised"]


class Tile(NamedTuple):
    """Hopper's own kernels read only `rows`, `columns` and `part`."""

    rows: int
    columns: int  # of the gate and the up weight together, if there are both
    depth: int
    warps: int
    stages: int
    persistent: bool = False  # Selects `hopper.persistent`, where TMA can read the operands.
    part: int = 0  # If set, the most rows that one dot takes.
    streamed: bool = False  # Selects the streaming kernel: split-K over warps, on one panel.
    specialised: bool = False  # Likewise, `hopper_products.specialised`.

    @property
    def part_rows(self) -> int:
        return min(self.part or self.rows, next_power_of_two(self.rows + 1) // 2)


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    splits: int = 1  # the most ways in which a row's keys are split (split-KV)
    run: int = 1  # how many consecutive blocks of keys go to one split
    fill: int = 0  # the target thread blocks per SM for split-KV; it does not affect the bits
    registers: int = 0  # a limit for each thread, on NVIDIA


@dataclass(frozen=True)
class Table:
    products: Mapping[Weights, Sequence[Tile]]  # the largest first
    fill: Mapping[Weights, int]  # thread blocks for each SM that keep a decode step's memory busy
    prefill: AttentionTile  # for heads of 128 in 16 bits
    decode: AttentionTile
    wide: AttentionTile  # the largest that heads of over 256 leave room for
    masked: AttentionTile | None = None  # replaces `prefill` under a mask, with the same bits
    dies: int = 1


_FLOAT8 = {"sm_90": dtypes.float8, "gfx942": dtypes.float8_fnuz}
_LOAD_COST = 100  # the cost of loading one operand value, in multiplications
_FLOAT32 = (Tile(64, 64, 16, 4, 2), Tile(16, 32, 32, 2, 2))

_HOPPER_PACKED = (
    *(Tile(rows, 128, 64, 8, 3, part=128, specialised=True) for rows in (256, 192)),
    Tile(128, 128, 64, 8, 3),
    *(Tile(rows, 128, 64, 4, 3) for rows in (96, 64, 48)),
    Tile(32, 128, 64, 4, 5),
    *(Tile(rows, 64, 64, 4, 4) for rows in (64, 32)),
)

# wgmma and mma.sync give the same sums, so tiles of either may stand in one list.
_HOPPER = Table(
    products={
        "float32": _FLOAT32,
        "16-bit": (
            Tile(128, 256, 64, 8, 4, persistent=True),
            Tile(128, 128, 64, 8, 5, persistent=True),
            Tile(192, 128, 64, 8, 5, specialised=True),
            Tile(96, 128, 64, 8, 5, specialised=True),
            Tile(96, 64, 64, 4, 5, specialised=True),
            Tile(64, 128, 128, 4, 4),
            Tile(64, 64, 128, 4, 6),
            Tile(32, 128, 128, 4, 4),
            Tile(32, 64, 128, 4, 8),
            Tile(16, 128, 128, 4, 4),
            Tile(16, 64, 128, 4, 6),
            Tile(8, 128, 128, 4, 3),
            Tile(8, 32, 256, 2, 5),
        ),
        # Only wgmma has FP8 units, and it takes 64 columns and four warps.
        "8-bit": (*_HOPPER_PACKED, Tile(16, 64, 64, 4, 4)),
        "quantised": (
            *_HOPPER_PACKED,
            Tile(16, 16, 64, 1, 1, streamed=True),
            Tile(8, 16, 64, 1, 1, streamed=True),
        ),
    },
    fill={"16-bit": 1, "8-bit": 1, "quantised": 11},
    prefill=AttentionTile(64, 64, 4, 3),
    decode=AttentionTile(16, 64, 4, 2, splits=64, fill=2, registers=128),
    wide=AttentionTile(16, 32, 8, 1),
    masked=AttentionTile(128, 64, 8, 3),
)

# With more rows per dot, Triton would spread the waves along M, and each would need all weights.
_CDNA_DECODED = tuple(Tile(rows, 128, 64, 4, 2, part=32) for rows in (128, 64, 32))

# 64 KiB of LDS holds one step of both operands, and the next waits in registers. A wave has 64
# lanes, so four fill a compute unit. With 304 CUs, a decode step needs split-K.
_CDNA = Table(
    products={
        "float32": _FLOAT32,
        "16-bit": (
            Tile(256, 128, 64, 8, 2),  # 128 x 256 spills when it adds a residual.
            Tile(128, 128, 64, 4, 2),
            Tile(64, 64, 128, 4, 2),
            Tile(16, 64, 256, 4, 2),
        ),
        "8-bit": (*_CDNA_DECODED, Tile(16, 64, 64, 4, 2)),
        "quantised": (*_CDNA_DECODED, Tile(16, 16, 64, 1, 1, streamed=True)),
    },
    fill={"16-bit": 2, "8-bit": 2, "quantised": 8},
    prefill=AttentionTile(128, 64, 4, 1),
    decode=AttentionTile(16, 64, 4, 1, splits=64, run=2, fill=2),
    wide=AttentionTile(64, 32, 4, 1),
    dies=8,
)


@cache
def _derived(target: str, lanes: int, shared_memory: int) -> Table:
    """For a card that we have not measured: tiles as large as its registers and memory allow.

    All tiles of a list must use the same matrix instruction. That of data-centre Blackwell needs 64
    columns of each weight and four warps, so there no tile is smaller.
    """
    nvidia, own_units = target.startswith("sm_"), has_tensor_memory(target)
    # Each lane of RDNA holds a whole row of an operand, which leaves less room for sums.
    rdna = lanes == 32 and not nvidia
    least_stages, most_stages = (3, 4) if nvidia else (2, 2)

    def fitted(rows: int, columns: int, packed: bool) -> Iterator[Tile]:
        most_sums = (32 if rdna else 128) // (2 if packed and not nvidia else 1)  # of a thread
        warps = 8 if rows * columns > 2 * lanes * most_sums else 4
        part = 32 if packed and lanes == 64 else 0  # as in _CDNA_DECODED
        for depth in (64,) if packed else (32,) if rdna else (256, 128, 64, 32):
            stage = TURN * (2 * rows + columns) if packed else 2 * depth * (rows + columns)
            stages = min(shared_memory // stage, most_stages)
            roomy = rows * columns <= warps * lanes * most_sums and (packed or stage <= 48 << 10)
            if roomy and not (part and rows > 128) and stages >= least_stages:
                yield Tile(rows, columns, depth, warps, stages, part=part)
                return

    shapes = [(256, 128), (128, 128), (64, 128), (32, 128), (16, 128 if own_units else 64)]
    plain, packed = (
        [t for shape in shapes for t in fitted(*shape, kind)] for kind in (False, True)
    )
    if not own_units:
        packed[-1] = Tile(16, 16, 64, 1, 1, streamed=True)
    keys, stages = (16, 1) if rdna else (64, 1 + nvidia)
    return Table(
        products={"float32": _FLOAT32, "16-bit": plain, "quantised": packed},
        fill={"16-bit": 2, "quantised": 3 if own_units else 8},
        prefill=AttentionTile(2 * lanes, keys, 8 if rdna else 4, stages),
        decode=AttentionTile(16, keys, 2 if nvidia else 4, stages, 64, 128 // keys, fill=2),
        wide=_CDNA.wide if lanes == 64 else AttentionTile(16, 32, 8, 1),
        dies=_CDNA.dies if lanes == 64 else 1,
    )


def has_tensor_memory(target: str) -> bool:
    """Whether the target is data-centre Blackwell, whose matrix units use tensor memory."""
    return target.startswith(("sm_10", "sm_11"))


_restraints: list[None] = []


@contextmanager
def shared_only() -> Iterator[None]:
    """Turn off `hopper_features`, so that NVIDIA's cards run the kernels that AMD's do. The bits
    are the same."""
    _restraints.append(None)
    try:
        yield
    finally:
        _restraints.pop()


def hopper_features(device: DeviceInfo) -> bool:
    """Whether kernels may use dependent launch, TMA and the PTX instructions added in sm_90."""
    return device.backend == "cuda" and int(device.target[3:]) >= 90 and not _restraints


def kind(format: str, device: DeviceInfo) -> Weights:
    if (dtype := formats.resolve(format).dtype) is None:
        return "quantised" if operand_type(device, format) == dtypes.float16 else "8-bit"
    return "float32" if dtype == dtypes.float32 else "16-bit"


def table(device: DeviceInfo) -> Table:
    written = {"sm_90": _HOPPER, "gfx942": _CDNA, "gfx90a": _CDNA}.get(device.target)
    return written or _derived(device.target, device.subgroup_size, device.shared_memory)


def operand_type(device: DeviceInfo, format: str) -> DType:
    """The type in which the matrix units multiply weights of that format, and their input."""
    entry = formats.resolve(format)
    if entry.by_row and device.target in _FLOAT8:
        return _FLOAT8[device.target]
    return dtypes.float16 if entry.dtype is None else entry.dtype


def has_mfma(device: DeviceInfo) -> bool:
    return device.target.startswith("gfx9")


def product(device: DeviceInfo, weights: Weights, rows: int, columns: int) -> Tile:
    """The tile with the least estimated time on the busiest SM. With few rows and quantised
    weights, a streaming tile is taken instead."""

    def cost(tile: Tile) -> float:
        waves = tiles(tiles(rows, tile.rows) * tiles(columns, tile.columns), device.sms)
        return waves * (tile.rows * tile.columns + _LOAD_COST * (tile.rows + tile.columns))

    listed = table(device).products[weights]
    if streamed := [tile for tile in listed if tile.streamed and rows <= tile.rows]:
        return streamed[-1]
    return min((tile for tile in listed if not tile.streamed), key=cost)


def split_k(
    device: DeviceInfo, weights: Weights, phase: Phase, sides: int, columns: int, depth: int
) -> int:
    """The split-K factor. Splits begin at multiples of STEP."""
    chosen = table(device)
    if phase != "decode" or weights not in chosen.fill:
        return 1
    wanted = chosen.fill[weights] * device.sms
    blocks = tiles(sides * columns, chosen.products[weights][-1].columns)
    return min(
        next_power_of_two(tiles(wanted, blocks), most=8),
        next_power_of_two(depth // STEP + 1, least=2) // 2,
    )


def product_mfma(device: DeviceInfo, operand: DType, phase: Phase, columns: int) -> int:
    """The MFMA size, or 0 without MFMA. 16x16 wastes less on few rows, and draws less power at the
    same rate. But it loads twice the operands of 32x32 per multiplication, which matters in
    float32."""
    if not has_mfma(device):
        return 0
    return 32 if operand == dtypes.float32 and phase == "prefill" and columns >= 1024 else 16


def attention(device: DeviceInfo, intent: Attention) -> AttentionTile:
    chosen = table(device)
    tile = chosen.decode if intent.phase == "decode" else chosen.prefill
    if intent.window:  # Splits beyond the window's number of runs would be empty.
        runs = tiles(intent.window, tile.run * tile.keys) + 1
        tile = tile._replace(splits=next_power_of_two(runs, most=tile.splits))
    if intent.wider_dim > 128 or intent.quantised or intent.kv_dtype == dtypes.float32:
        tile = tile._replace(registers=0)
    if intent.kv_dtype == dtypes.float32:
        return tile._replace(rows=16, keys=16, warps=4, stages=1)
    if intent.wider_dim > NARROW:
        rows, keys, warps, stages, *_ = chosen.wide
        tile = tile._replace(rows=min(tile.rows, rows), keys=keys, warps=warps, stages=stages)
        # Codes are decoded in registers, of which a tall tile has few to spare.
        return tile._replace(keys=16) if intent.quantised and tile.rows > 16 else tile
    if intent.quantised:  # Two warps have too few registers to decode a block.
        tile = tile._replace(warps=4)
    if intent.wider_dim > 128:
        return tile._replace(rows=min(tile.rows, 64), keys=32, warps=min(tile.warps, 4))
    return tile


def with_mask(device: DeviceInfo, tile: AttentionTile) -> AttentionTile:
    """The mask's tiles need shared memory too, so with three stages only one thread block fits on
    an SM. The tile is therefore made twice as tall, or else limited to two stages."""
    chosen = table(device)
    if chosen.masked and tile == chosen.prefill:
        return chosen.masked
    return tile._replace(stages=min(tile.stages, 2))


def attention_mfma(device: DeviceInfo, intent: Attention) -> int:
    """The MFMA size. With 32x32, the scores already have the layout of the second dot's operand."""
    if not has_mfma(device):
        return 0
    tile = attention(device, intent)
    return (
        32 if tile.rows >= 32 * tile.warps and min(intent.head_dim, intent.v_head_dim) > 32 else 16
    )
