"""The GEMM microkernel: an MR x NR register tile of accumulators takes one rank-1 update for each step of K.

The two loops over tiles (BLIS's macrokernel) are in the same function. Sizes and strides are arguments, so one copy
serves a whole program.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from hlow.backends.cpu.emitters.gemm.lookahead import Lookahead
from hlow.backends.cpu.emitters.gemm.tiles import Tile
from hlow.buffers.alignment import ALIGNMENT
from hlow.codegen.indices import value_of
from hlow.indexing import Index
from hlow.ir import DType
from hlow.ir.dtypes import S16, S32, S64
from hlow.ir.records import NamedTuple
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel, Variable, kernel_of
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class Word(NamedTuple):
    """What one lane of a tile takes from each operand in a step: an element, or two 16-bit integers."""

    dtype: DType  # also that of the sums
    elements: int = 1

    @property
    def element(self) -> DType:
        return S16 if self.elements == 2 else self.dtype


class Rows(NamedTuple):
    """Rows of the left operand, in any layout: a word's offset is its row's offset plus its step's."""

    start: Pointer
    row_offsets: Pointer
    height: Index
    step_offsets: Pointer
    steps: Index
    next_tile: int = 0  # a guess at how far away the next tile's rows are


class MicroPanels(NamedTuple):
    """Columns of the right operand, in micro-panels of NR each."""

    start: Pointer
    step_stride: int
    panel_stride: int
    number: Index


class Sums(NamedTuple):
    """A row-major block, with room for whole vectors."""

    start: Pointer
    stride: Index | int
    terms: Index  # how many each sum has so far


def multiply(
    k: Kernel, word: Word, tile: Tile, rows: Rows, panels: MicroPanels, sums: Sums, lookahead: Lookahead | None = None
) -> None:
    """Add the product of each row and each micro-panel to the sums. Offsets and strides are in words."""
    name = f"microkernel.{word.element}.{tile.rows}x{tile.columns}{'.prefetching' if lookahead else ''}"
    cursors = [lookahead.cursor] if lookahead else []
    _call(k, name, partial(_multiply, word, tile), *rows, *panels, *sums, *cursors)


def multiply_narrow(k: Kernel, dtype: DType, tile: Tile, rows: Rows, columns: MicroPanels, sums: Sums) -> None:
    """The same with vectors along K. Each panel is one column, and steps come in whole vectors."""
    name = f"narrow_microkernel.{dtype}.{tile.rows}x{tile.columns}"
    left = rows.start, rows.row_offsets, rows.height, rows.step_offsets, rows.steps
    _call(k, name, partial(_multiply_narrow, dtype, tile), *left, columns.start, columns.panel_stride, *sums)


def transpose(k: Kernel, dtype: DType, lines: Pointer, stride: int, steps: Index, panel: Pointer, width: int) -> None:
    """Pack a micro-panel from `width` lines, each of which holds a column. Both have room for whole vectors."""
    _call(k, f"transpose.{dtype}", partial(_transpose, dtype), lines, panel, stride, steps, width)


def _call(k: Kernel, name: str, emit: Callable[..., None], *arguments: Pointer | Index | int) -> None:
    k.call_outlined(name, emit, *[x if isinstance(x, Pointer) else value_of(k, Index.of(x), S64) for x in arguments])


def _multiply(
    word: Word, tile: Tile, k: Kernel,
    left: Pointer, row_offsets: Pointer, height: Value, step_offsets: Pointer, steps: Value, next_tile: Value,
    right: Pointer, step_stride: Value, panel_stride: Value, panels: Value,
    sums: Pointer, sum_stride: Value, terms: Value, cursor: Pointer | None = None,
) -> None:  # fmt: skip
    dtype, lanes = word.dtype, k.target.lanes(word.dtype)
    columns = range(0, tile.columns, lanes)
    # A ragged last vector is loaded from further back, so as to stop where the columns do, and moved down at the end.
    overlap = -tile.columns % lanes
    with k.loop(0, height, tile.rows) as top, k.loop(0, panels) as panel:
        numbers, rows = _rows_of_tile(dtype, tile, left, row_offsets, top, height)
        corner = sums.at(panel * tile.columns, dtype)
        addresses = [corner.at(i * sum_stride, dtype).at(j, dtype) for i in numbers for j in columns]
        # While this tile is summed, prefetch its part of the sums, and one more cache line of each of the next rows.
        # With a lookahead the rows are few, and both are in the cache.
        if cursor is None:
            for wanted in addresses + [row.at(next_tile, dtype).at(panel * ALIGNMENT) for row in rows]:
                wanted.prefetch()
        accumulators = [k.variable(k.constant(0, dtype, lanes)) for _ in addresses]
        with Lookahead(cursor).steps(steps) if cursor else k.loop(0, steps) as step:
            offset = step_offsets.at(step, S64).load(S64)
            line = right.at(panel * panel_stride, dtype).at(step * step_stride, dtype)
            ys = [line.at(min(j, tile.columns - lanes), dtype).load(dtype, lanes) for j in columns]
            for i, row in enumerate(rows):
                x = row.at(offset, dtype).load(dtype).splat(lanes)
                for y, total in zip(ys, accumulators[i * len(ys) :]):
                    total.set(_multiply_add(word, x, y, total.get()))
        if overlap:
            for total in accumulators[len(columns) - 1 :: len(columns)]:
                total.set(shuffles.shuffle(total.get(), None, [(i + overlap) % lanes for i in range(lanes)]))
        _add_to(addresses, accumulators, terms)


def _multiply_narrow(
    dtype: DType, tile: Tile, k: Kernel,
    left: Pointer, row_offsets: Pointer, height: Value, step_offsets: Pointer, steps: Value,
    right: Pointer, column_stride: Value,
    sums: Pointer, sum_stride: Value, terms: Value,
) -> None:  # fmt: skip
    lanes = k.target.lanes(dtype)
    with k.loop(0, height, tile.rows) as top:
        numbers, rows = _rows_of_tile(dtype, tile, left, row_offsets, top, height)
        accumulators = [[k.variable(k.constant(0, dtype, lanes)) for _ in range(tile.columns)] for _ in rows]
        with k.loop(0, steps, lanes) as step:
            offset = step_offsets.at(step, S64).load(S64)
            ys = [right.at(column_stride * j, dtype).at(step, dtype).load(dtype, lanes) for j in range(tile.columns)]
            for row, of_row in zip(rows, accumulators):
                x = row.at(offset, dtype).load(dtype, lanes)
                for y, total in zip(ys, of_row):
                    total.set(k.multiply_add(x, y, total.get()))
        lines = [k.variable(_lane_sums([total.get() for total in of_row])) for of_row in accumulators]
        _add_to([sums.at(i * sum_stride, dtype) for i in numbers], lines, terms)


def _lane_sums(vectors: list[Value]) -> Value:
    """A vector whose first lanes hold the sum of each of these."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] + vectors[-1:])
        vectors = [
            shuffles.shuffle(x, y, range(0, 2 * lanes, 2)) + shuffles.shuffle(x, y, range(1, 2 * lanes, 2))
            for x, y in pairs
        ]
    return vectors[0]


def _rows_of_tile(
    dtype: DType, tile: Tile, left: Pointer, row_offsets: Pointer, top: Value, height: Value
) -> tuple[list[Value], list[Pointer]]:
    """Their numbers and addresses. The last row is repeated to fill its tile."""
    row_offsets.readonly = True
    numbers = [left.k.min(top + i, height - 1) for i in range(tile.rows)]
    return numbers, [left.at(row_offsets.at(i, S64).load(S64), dtype) for i in numbers]


def _add_to(addresses: list[Pointer], accumulators: list[Variable], terms: Value) -> None:
    """Each block of K is summed from zero, which keeps the error of a long sum small."""
    with kernel_of(terms).when(terms > 0):
        for address, total in zip(addresses, accumulators):
            total.set(total.get() + address.load(total.dtype, total.lanes))
    for address, total in zip(addresses, accumulators):
        address.store(total.get())


def _multiply_add(word: Word, x: Value, y: Value, total: Value) -> Value:
    k = x.kernel
    if word.elements == 1:
        return k.multiply_add(x, y, total)
    symbol = "@llvm.x86." + {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[x.lanes]
    x, y = (words.bitcast(S16, 2 * words.lanes) for words in (x, y))
    return total + k.here(S32, total.lanes, k.call_text(total.type, symbol, x, y))


def _transpose(
    dtype: DType, k: Kernel, lines: Pointer, panel: Pointer, stride: Value, steps: Value, width: Value
) -> None:
    side = min(k.target.lanes(dtype), 8)
    with k.loop(0, width, side) as column, k.loop(0, steps, side) as step:
        source, address = lines.at(column * stride + step, dtype), panel.at(step * width + column, dtype)
        square = [source.at(stride * i, dtype).load(dtype, side) for i in range(side)]
        for i, row in enumerate(shuffles.transpose(square)):
            address.at(width * i, dtype).store(row)
