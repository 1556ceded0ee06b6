"""Tile selection for Vulkan's kernels. Tiles do not affect the bits; `chains` and `fan` do."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from greta.compilers import slang
from greta.drivers.protocol import DeviceInfo
from greta.intents.formats import FORMATS, GROUP
from greta.kernels import tuning
from greta.kernels.operands import tiles
from greta.kernels.tuning import Problem, Search

_FEW_KEYS = 4096
_INLINE_DEPTH = 8192  # A longer row's digits would take so much shared memory that occupancy drops.
_NARROW, _MIDDLING, _WIDE = 512, 4096, 16_384  # columns
_ONE_WAVE = 128**3  # output elements: 128 tiles of 128 x 128, about one per SM of a Hopper
_BYTE_MATRIX_RESULTS = 96 * 16 * 32  # With fewer outputs, dot products are faster on a Hopper.


class MatrixTile(NamedTuple):
    """The symbols of tile_matrix.slang."""

    DOWN: int
    ACROSS: int
    TALL: int
    WIDE: int
    STEP: int = 1
    BUFFERS: int = 1

    def rows(self, device: DeviceInfo) -> int:
        return self.DOWN * self.TALL * (device.matrix_size or 0)

    def columns(self, device: DeviceInfo) -> int:
        return self.ACROSS * self.WIDE * (device.matrix_size or 0)

    def fits(self, device: DeviceInfo, problem: Problem) -> bool:
        threads, parts = self.DOWN * self.ACROSS * device.subgroup_size, 4 * self.STEP
        sides = self.rows(device), self.columns(device)
        return (
            threads <= device.threads
            and all(side * parts % threads == 0 for side in sides)
            and 16 * self.BUFFERS * sum(sides) * (parts + 1) <= device.shared_memory
            and tiles(problem.depth, GROUP) % self.STEP == 0
        )


class StreamTile(NamedTuple):
    """The symbols of stream.slang. With INLINE, the kernel quantises its single row of x itself.
    With MATRIX, linear_dot_matrix.slang runs instead, which counts EACH in fragments and ignores
    THREADS."""

    ROWS: int
    EACH: int
    AHEAD: int = 0
    INLINE: int = 0
    THREADS: int = 128
    MATRIX: int = 0

    def columns(self, device: DeviceInfo, problem: Problem) -> int:
        if self.MATRIX:
            return self.EACH * (device.matrix_size or 0)
        return self.THREADS // chains(problem) * self.EACH

    def fits(self, device: DeviceInfo, problem: Problem) -> bool:
        if problem.rows < self.ROWS or (self.ROWS > 1 and "experts" in problem.kernel):
            return False
        if self.MATRIX:
            return self._fits_matrices(device, problem)
        return (
            (not self.INLINE or (self.ROWS == 1 and "dots" in problem.kernel))
            and device.threads >= self.THREADS
            and self._shared_bytes(problem) <= device.shared_memory
            and self.columns(device, problem) > 1
        )

    def _shared_bytes(self, problem: Problem) -> int:
        """An upper bound on the shared memory of stream.slang and the kernel that includes it."""
        sums, length, parts = self.ROWS * self.EACH, chains(problem), fan(problem)
        chained = 4 * self.THREADS // length * (min(sums, 16) * (length + parts) + sums * parts)
        if "dots" not in problem.kernel:
            return chained + 36 * self.ROWS * length
        rounding = 80 * tiles(problem.depth, GROUP) + 4 * (512 + 32)
        return chained + 64 + self.INLINE * rounding

    def _fits_matrices(self, device: DeviceInfo, problem: Problem) -> bool:
        if not (device.matrix_size and device.byte_matrix_depth and problem.kernel == "dots"):
            return False
        groups, columns = fan(problem), self.columns(device, problem)
        sub_block = FORMATS[problem.format].sub_block
        levels = columns * (groups * (2 + (sub_block < device.byte_matrix_depth)) + 1)
        digits = 2 * self.ROWS * (2 * groups + 1)
        scales = 2 * GROUP // sub_block * groups * (columns // 4 + 1)
        steps = (1 + GROUP // sub_block) * groups * (self.ROWS // 4 + 1)
        vectors = max(levels + digits + scales + steps, groups * self.ROWS * (columns // 4 + 1))
        return (
            self.ROWS % device.matrix_size == 0
            and groups <= device.subgroups
            and 16 * vectors + 64 <= device.shared_memory
        )


class AttentionTile(NamedTuple):
    """The symbols of attention_matrix.slang."""

    SUBGROUPS: int
    HELD: bool


class DecodeTile(NamedTuple):
    """The symbols of attention_decode.slang, and BATCH of attention_merge.slang."""

    HEADS: int  # A thread has registers for the accumulators of at most four heads.
    AHEAD: bool
    BATCH: int


def chains(problem: Problem) -> int:
    """The split-K factor of a decode matmul: the number of partial sums (chains) per output. A
    narrow matmul needs many to fill a GPU. It affects the bits, so it must not depend on the number
    of rows."""
    if "dots" in problem.kernel:
        return 64 if problem.depth >= max(4096, _width(problem)) else 32
    return 32 if _width(problem) >= _WIDE else 128


def fan(problem: Problem) -> int:
    """The number of parts in the first level of the split-K reduction: part p adds the chains whose
    index is p modulo this number. It affects the bits too. linear_dot_matrix.slang has a subgroup
    per part, and enough shared memory for 16 only if a group has a single scale."""
    if "dots" not in problem.kernel:
        return chains(problem) // 16
    return 16 if chains(problem) == 64 and FORMATS[problem.format].sub_block == GROUP else 8


def is_measured(device: DeviceInfo) -> bool:
    return "H100" in device.name or "H200" in device.name


def has_few_registers(device: DeviceInfo) -> bool:
    """A Mesa too old for cooperative matrices may also limit RDNA 3 to 128 registers a thread."""
    return not (device.matrix_size or is_measured(device))


def attention_tile(device: DeviceInfo) -> AttentionTile:
    return AttentionTile(8, HELD=True) if is_measured(device) else AttentionTile(4, HELD=False)


def decode_tile(device: DeviceInfo, queries: int, keys: int) -> DecodeTile:
    """With few keys, a workgroup's latency matters most. `queries` is rows times heads."""
    if is_measured(device) and keys <= _FEW_KEYS:
        return DecodeTile(2 if queries <= 128 else 4, False, 8)
    return DecodeTile(4, not has_few_registers(device), 16)


def matrix_tile(device: DeviceInfo, problem: Problem) -> MatrixTile:
    usual = next(tile for tile in _matrix_tiles(device, problem) if tile.fits(device, problem))
    return tuning.tile(SEARCH, device, problem, usual)


def _matrix_tiles(device: DeviceInfo, problem: Problem) -> Iterator[MatrixTile]:
    """Candidate tiles, best first. The last fits any device and any problem.

    The tiles for unmeasured cards leave room for two workgroups on a compute unit of RDNA 3.
    """
    results = problem.rows * _width(problem)
    if device.software:  # A software driver compiles large tiles slowly.
        yield MatrixTile(2, 2, 2, 2)
    elif "experts" in problem.kernel or _width(problem) >= _WIDE:
        if problem.rows <= 32:
            yield MatrixTile(2, 2, 1, 4, STEP=2)
    elif problem.rows <= 32:
        yield MatrixTile(2, 2, 1, 2, STEP=4)
    if is_measured(device) and "experts" not in problem.kernel:
        if results > _ONE_WAVE and problem.rows >= 128:
            yield MatrixTile(2, 2, 4, 4, STEP=2)
        elif results > _ONE_WAVE // 2 and problem.rows >= 128:
            yield MatrixTile(4, 2, 2, 4, STEP=2)
        elif results <= _ONE_WAVE // 2:
            yield MatrixTile(2, 2, 2, 2, STEP=4)
    yield MatrixTile(2, 2, 2, 4, STEP=2)
    yield MatrixTile(2, 2, 2, 4)
    yield MatrixTile(2, 2, 2, 2)


def stream_tile(device: DeviceInfo, problem: Problem) -> StreamTile:
    usual = next(tile for tile in _stream_tiles(device, problem) if tile.fits(device, problem))
    return tuning.tile(SEARCH, device, problem, usual)


def _stream_tiles(device: DeviceInfo, problem: Problem) -> Iterator[StreamTile]:
    """Candidate tiles, best first."""
    rows, columns = 1 if "experts" in problem.kernel else problem.rows, problem.columns
    dots, wide = "dots" in problem.kernel, _width(problem) >= _WIDE
    if is_measured(device) and rows * _width(problem) >= _BYTE_MATRIX_RESULTS:
        yield _BYTE_MATRIX_TILES[0]
    if rows == 1 and dots:
        yield from _lone_row_tiles(problem)
    elif device.software:
        yield StreamTile(min(rows, 2), 2)
    elif rows == 1:
        yield StreamTile(1, 4 if columns > _MIDDLING and not wide else 2)
    elif has_few_registers(device):
        yield StreamTile(min(rows, 8), 2) if dots else StreamTile(min(rows, 4), 4)
    elif dots:
        small = columns <= 2 * _NARROW or (rows <= 4 and columns > _MIDDLING)
        yield StreamTile(min(rows, 4), 2) if small else StreamTile(min(rows, 8), 4)
    elif columns > _NARROW or rows > 4:
        most = (16 if is_measured(device) else 8) if wide else 4
        yield StreamTile(min(rows, most), 8)
    yield StreamTile(1, 2)


def _lone_row_tiles(problem: Problem) -> Iterator[StreamTile]:
    """Quantising x in every workgroup (INLINE) saves a launch, which pays if workgroups are few. It
    saves none for the experts' gated matmul, whose input is staged concurrently with the
    routing."""
    if _width(problem) < _WIDE:
        if problem.depth > _INLINE_DEPTH:
            yield StreamTile(1, 1, AHEAD=1, THREADS=256)
        beside_routing = "experts" in problem.kernel and problem.sides > 1
        yield StreamTile(1, 2, AHEAD=1, INLINE=int(not beside_routing), THREADS=256)
    yield StreamTile(1, 2, AHEAD=1)


def _width(problem: Problem) -> int:
    return problem.sides * problem.columns


_MATRIX_SHAPES = [(2, 2, 1, 2), (2, 2, 2, 2), (2, 2, 2, 4), (2, 2, 4, 2), (2, 2, 4, 4)]
_MATRIX_SHAPES += [(4, 2, 2, 4), (2, 4, 4, 2)]
_BYTE_MATRIX_TILES = [StreamTile(16, 2, MATRIX=1), StreamTile(16, 1, MATRIX=1)]


def _variants(device: DeviceInfo, problem: Problem, usual: Any) -> list[Any]:
    """The tiles to try. Each differs from the default in one respect, or in whether it uses the
    matrix units."""
    found: list[Any]
    if isinstance(usual, MatrixTile):
        found = [MatrixTile(*shape, *usual[4:]) for shape in _MATRIX_SHAPES]
        found += [usual._replace(STEP=s, BUFFERS=b) for s, b in ((1, 1), (1, 2), (2, 1), (4, 1))]
    elif usual.MATRIX:
        found = [StreamTile(8, 2), StreamTile(8, 4), *_BYTE_MATRIX_TILES]
    else:
        choices = {"EACH": (1, 2, 4, 8), "AHEAD": (0, 1, 2), "INLINE": (0, 1)}
        choices["THREADS"] = (128, 256, 512)
        choices["ROWS"] = (max(1, usual.ROWS // 2), min(16, 2 * usual.ROWS))
        changed = (usual._replace(**{name: x}) for name, values in choices.items() for x in values)
        found = [*_BYTE_MATRIX_TILES, *changed]
    return [tile for tile in dict.fromkeys(found) if tile != usual and tile.fits(device, problem)]


SEARCH = Search(_variants, lambda: slang.version(Path(__file__).parent), is_measured)
