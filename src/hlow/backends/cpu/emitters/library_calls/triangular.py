"""Real triangular solves (TRSM) and Cholesky factors (POTRF), left-looking, in register tiles.

Seen by rows, as this file sees them, they solve T X = B, and find the U of A = U'U. Both work on a packed panel of
columns, a few rows at a time: first take from those rows what the rows above them account for, which is a GEMM update
and nearly all of the work, and then substitute within the tile.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import lanes
from hlow.backends.cpu.emitters.library_calls.lanes import Int, Vectors, multiply_subtract
from hlow.backends.cpu.emitters.strategy import Frame, Phase, Strategy
from hlow.indexing.rounding import ceil_div, round_up
from hlow.ir import Node
from hlow.ir.dtypes import S32, S64
from hlow.ir.library_calls import LibraryCall
from hlow.llvm import shuffles
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.target import Target
from hlow.llvm.values import Value

_TILE_ROWS = 4  # of two vectors each: enough to hide a multiply-add's latency; it must divide every panel's width


def strategy(hero: Node, call: LibraryCall, target: Target) -> Strategy | None:
    if call.dtype.is_complex:
        return None
    m, n, itemsize = call.sizes["m"], call.sizes["n"], call.dtype.itemsize
    width = 2 * target.lanes(call.dtype)
    if call.name == "cholesky" and n <= tuning.SOLVER_LARGEST_CHOLESKY:
        size = round_up(n, width)
        phase = Phase(partial(_Cholesky.emit, hero, call, width), call.batch, size**3 / width)
        return Strategy("tiled cholesky", [phase], local_bytes=size * (size + 1) * itemsize)
    beats_blas = n <= tuning.SOLVER_LARGEST_WIDE_SOLVE or m <= tuning.SOLVER_FEW_PANELS * width
    if call.name == "triangular_solve" and beats_blas:
        width = min(width, m)
        phase = Phase(partial(_solve, hero, call, width), call.batch * ceil_div(m, width), n * (n + 16))
        return Strategy("tiled triangular solve", [phase], local_bytes=n * width * itemsize)
    return None


def _gemm_update(
    k: Kernel, tile: Sequence[Value], panel: Vectors, count: Int, factor: Callable[[int, Int], Value]
) -> list[Value]:
    """Each row i of a tile, less `factor(i, j)` times each of the first `count` rows j of the panel."""
    sums = [k.variable(row) for row in tile]
    for j in lanes.loop(k, 0, count):
        above = panel[j]
        for i, total in enumerate(sums):
            total.set(multiply_subtract(total.get(), above, factor(i, j)))
    return [total.get() for total in sums]


def _solve(hero: Node, call: LibraryCall, width: int, frame: Frame) -> None:
    k, dtype, has = frame.k, call.dtype, call.options.__contains__
    n, m = hero.operands[1].dims[1:]
    a, b = lanes.operand_buffers(frame, hero)
    panels, panel = ceil_div(m, width), Vectors.packed(frame.local, dtype, width)
    # An upper triangle is a lower one, read backwards.
    first, sign = (0, 1) if has("lower") == has("transpose") else (n - 1, -1)
    down, across = (sign, sign * n) if has("transpose") else (sign * n, sign)
    height = _TILE_ROWS * (2 if width <= k.target.lanes(dtype) else 1)

    def solve_rows(triangle: Pointer, given: Vectors, found: Vectors, top: Int, count: int) -> None:
        def factor(i: int, j: Int) -> Value:
            return triangle.at(top * down, dtype).at(j * across, dtype).at(i * down, dtype).load(dtype)

        tile = _gemm_update(k, [given.after(top)[i] for i in range(count)], panel, top, factor)
        for i in range(count):
            for j in range(i):
                tile[i] = multiply_subtract(tile[i], tile[j], factor(i, top + j))
            tile[i] = tile[i] if has("unit") else tile[i] / factor(i, top + i)
            found.after(top)[i] = tile[i]
            if n > count:
                panel.after(top)[i] = tile[i]

    for unit in lanes.units(frame, call.batch * panels):
        # The last panel overlaps its neighbour, and writes the same values there.
        item, left = unit // panels, lanes.at_most(k, unit % panels * width, m - width)
        triangle = a.pointer.at(item * n * n + first * (n + 1), dtype)
        start = item * n * m + first * m + left
        given, found = (Vectors(x.pointer.at(start, dtype), dtype, width, sign * m) for x in (b, frame.outputs[0]))
        solve_rows(triangle, given, found, 0, n % height)
        for tile in lanes.loop(k, 0, n // height):
            solve_rows(triangle, given, found, tile * height + n % height, height)


class _Cholesky:
    """Factors a copy that is packed in panels, and made up to a whole number of them with zeros."""

    def __init__(self, frame: Frame, call: LibraryCall, width: int) -> None:
        self.k, self.dtype, self.width = frame.k, call.dtype, width
        self.n = call.sizes["n"]
        self.size = round_up(self.n, width)
        self.roots = Vectors.packed(frame.local.at(self.size**2, self.dtype), self.dtype, 1)
        self.memory = frame.local

    @staticmethod
    def emit(hero: Node, call: LibraryCall, width: int, frame: Frame) -> None:
        self = _Cholesky(frame, call, width)
        (a,) = lanes.operand_buffers(frame, hero)
        factor, info = frame.outputs
        for item in lanes.units(frame, call.batch):
            given, found = (x.pointer.at(item * self.n**2, self.dtype) for x in (a, factor))
            self.pack(given)
            info.pointer.at(item, S32).store(self.factor())
            self.unpack(given, found)

    def panel(self, number: Int) -> Vectors:
        return Vectors.packed(self.memory, self.dtype, self.width).after(number * self.size)

    def column(self, number: Int, lane: Int) -> Vectors:
        return Vectors(self.panel(number).pointer.at(lane, self.dtype), self.dtype, 1, self.width)

    def each_piece(self, visit: Callable[[Int, Int, int], None]) -> None:
        """Visit each row's part in each panel that reaches the upper triangle: row, panel, and the columns there."""
        whole, rest = divmod(self.n, self.width)
        for row in lanes.loop(self.k, 0, self.n):
            for number in lanes.loop(self.k, row // self.width, whole):
                visit(row, number, self.width)
            if rest:
                visit(row, whole, rest)

    def pack(self, a: Pointer) -> None:
        def copy(row: Int, number: Int, count: int) -> None:
            piece = a.at(row * self.n + number * self.width, self.dtype).load(self.dtype, count)
            zeros = [self.k.constant(0, self.dtype, self.width - count)] if count < self.width else []
            self.panel(number)[row] = shuffles.join([piece, *zeros])

        self.each_piece(copy)
        for row in lanes.loop(self.k, self.n, round_up(self.n, _TILE_ROWS)):
            self.panel(self.n // self.width)[row] = self.k.constant(0, self.dtype)

    def unpack(self, a: Pointer, factor: Pointer) -> None:
        def copy(row: Int, number: Int, count: int) -> None:
            at, diagonal = row * self.n + number * self.width, self.k.as_value(row - number * self.width, S64)
            is_upper = self.k.vector(range(count), S32) >= diagonal.cast(S32)
            piece = shuffles.part(self.panel(number)[row], 0, count)
            to = factor.at(at, self.dtype)
            to.store(self.k.select(is_upper, piece, to.load(self.dtype, count)))

        factor.copy_from(a, self.n**2 * self.dtype.itemsize)
        self.each_piece(copy)

    def factor(self) -> Value:
        """Returns LAPACK's `info`."""
        k, width = self.k, self.width
        failure = k.variable(k.constant(self.size, S64))
        with k.loop(0, self.size // width) as number, k.loop(0, k.min((number + 1) * width, self.n), _TILE_ROWS) as top:
            panel, home = self.panel(number), top // width

            def factor(i: int, j: Int) -> Value:
                return self.column(home, top % width).after(j).pointer.at(i, self.dtype).load(self.dtype)

            tile = _gemm_update(k, [panel.after(top)[i] for i in range(_TILE_ROWS)], panel, top, factor)
            for i in range(_TILE_ROWS):
                for j in range(i):
                    tile[i] = multiply_subtract(tile[i], tile[j], factor(i, top + j))
                with k.when(home.eq(number)):
                    panel.after(top)[i] = tile[i]
                    pivot = factor(i, top + i)
                    failure.set(k.min(failure.get(), k.select(pivot > 0, self.size, top + i)))
                    self.roots.after(top)[i] = k.intrinsic("sqrt", pivot)
                panel.after(top)[i] = tile[i] = tile[i] / self.roots.after(top)[i]
        return k.select(failure.get() < self.n, failure.get() + 1, 0).cast(S32)
