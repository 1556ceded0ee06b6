"""Tile tables, by architecture.

A product's tile decides speed alone: every tile of a list gives the same bits, so it may follow the
number of rows. What decides bits (the matrix instruction, split-K, and all of
attention's tile) follows only the intent and the device.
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
from greta.kernels.operands import tiles
from greta.kernels.triton.layout import STEP, TURN

Weights: TypeAlias = Literal["float32", "16-bit", "8-bit", "quantised"]


class Tile(NamedTuple):
    rows: int
    columns: int  # of the gate and the up weight together, if there are both
    depth: int
    warps: int
    stages: int
    persistent: int = 0  # If set, so many thread blocks an SM walk through the tiles, fed by TMA.
    part: int = 0  # If set, the most rows that one dot takes.
    streamed: bool = False  # Its warps share out the depth of one panel of quantised weights.
    specialised: bool = False  # On Hopper, further warps fetch for it.

    @property
    def part_rows(self) -> int:
        return min(self.part or self.rows, next_power_of_two(self.rows + 1) // 2)


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    splits: int = 1  # the most ways in which a row's keys are split (split-KV)
    run: int = 1  # how many blocks in a row go to one split
    fill: int = 0  # thread blocks an SM that work on the splits; it has no bearing on the bits
    registers: int = 0  # a limit for each thread, on NVIDIA


@dataclass(frozen=True)
class Table:
    products: Mapping[Weights, Sequence[Tile]]  # the largest first
    fill: Mapping[Weights, int]  # thread blocks for each SM that keep a decode step's memory busy
    prefill: AttentionTile  # for heads of 128 in 16 bits
    decode: AttentionTile
    wide: AttentionTile  # the largest that heads of over 256 leave room for
    masked: AttentionTile | None = None  # in the place of `prefill`, with its keys and its bits
    dies: int = 1


_FLOAT8 = {"sm_90": dtypes.float8, "gfx942": dtypes.float8_fnuz}
_LOAD_COST = 100  # of a value of either operand, in multiplications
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
            Tile(128, 256, 64, 8, 4, persistent=1),
            Tile(128, 128, 64, 8, 5, persistent=1),
            Tile(192, 128, 64, 8, 5, specialised=True),
            Tile(96, 128, 64, 8, 5, specialised=True),
            Tile(96, 64, 64, 4, 5, specialised=True),
            Tile(64, 128, 128, 4, 4, specialised=True),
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
    fill={"8-bit": 1, "quantised": 11},
    prefill=AttentionTile(64, 64, 4, 3),
    decode=AttentionTile(16, 64, 4, 2, splits=64, run=2, fill=2, registers=128),
    wide=AttentionTile(16, 32, 8, 1),
    masked=AttentionTile(128, 64, 8, 3),
)

# With more rows in a dot, Triton would set waves side by side, and each would need all weights.
_CDNA_DECODED = tuple(Tile(rows, 128, 64, 4, 2, part=32) for rows in (128, 64, 32))

# 64 KiB of LDS holds one step of both operands, and the next waits in registers. A wave has 64
# lanes, so four fill a compute unit. With 304 of those, a decode step needs split-K.
_CDNA = Table(
    products={
        "float32": _FLOAT32,
        "16-bit": (
            Tile(256, 128, 64, 8, 2),  # The other way round, it spills when it adds a residual.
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

    A list keeps to one matrix instruction. Blackwell's own takes 64 columns of each weight and four
    warps, so there no tile is smaller.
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
    """Blackwell's matrix units for data centres take their operands from there."""
    return target.startswith(("sm_10", "sm_11"))


def next_power_of_two(count: int, least: int = 1, most: int = 2**30) -> int:
    """The least that holds `count`, within bounds."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)


_restraints: list[None] = []


@contextmanager
def shared_only() -> Iterator[None]:
    """Inside, NVIDIA's cards get only the code that AMD's do. The bits are the same."""
    _restraints.append(None)
    try:
        yield
    finally:
        _restraints.pop()


def hopper_features(device: DeviceInfo) -> bool:
    """Whether kernels use dependent launch, TMA and inline PTX."""
    return device.backend == "cuda" and int(device.target[3:]) >= 90 and not _restraints


def kind(format: str, device: DeviceInfo) -> Weights:
    if (dtype := formats.resolve(format).dtype) is None:
        return "quantised" if operand_type(device, format) == dtypes.float16 else "8-bit"
    return "float32" if dtype == dtypes.float32 else "16-bit"


def table(device: DeviceInfo) -> Table:
    written = {"sm_90": _HOPPER, "gfx942": _CDNA, "gfx90a": _CDNA}.get(device.target)
    return written or _derived(device.target, device.subgroup_size, device.shared_memory)


def operand_type(device: DeviceInfo, format: str) -> DType:
    """In which the matrix units get weights of that format, and their rows."""
    entry = formats.resolve(format)
    if entry.by_row and device.target in _FLOAT8:
        return _FLOAT8[device.target]
    return dtypes.float16 if entry.dtype is None else entry.dtype


def has_mfma(device: DeviceInfo) -> bool:
    return device.target.startswith("gfx9")


def product(device: DeviceInfo, weights: Weights, rows: int, columns: int) -> Tile:
    """The tile with which the busiest SM is done first. A few rows of quantised weights stream."""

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
    """Into how many pieces the depth is cut, at multiples of STEP."""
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
    """16x16 wastes less on few rows, and draws less power at the same rate. In float32 it reads
    twice the operands of 32x32 for each product, which then counts."""
    if not has_mfma(device):
        return 0
    return 32 if operand == dtypes.float32 and phase == "prefill" and columns >= 1024 else 16


def attention(device: DeviceInfo, intent: Attention) -> AttentionTile:
    chosen = table(device)
    tile = chosen.decode if intent.phase == "decode" else chosen.prefill
    if intent.window:  # More splits than it has runs would be empty.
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
    """A mask's tiles take shared memory too, which leaves an SM one thread block of three stages.
    So that block is twice as tall, or else has two stages."""
    chosen = table(device)
    if chosen.masked and tile == chosen.prefill:
        return chosen.masked
    return tile._replace(stages=min(tile.stages, 2))


def attention_mfma(device: DeviceInfo, intent: Attention) -> int:
    """With 32x32, the first dot's result is laid out as the second's operand."""
    if not has_mfma(device):
        return 0
    tile = attention(device, intent)
    return (
        32 if tile.rows >= 32 * tile.warps and min(intent.head_dim, intent.v_head_dim) > 32 else 16
    )
