"""Where a GEMM's register tile, MR x NR, is chosen: the block of the result that the microkernel keeps in registers."""

from __future__ import annotations

from hlow.analysis.matmuls import MatMul
from hlow.backends.cpu import tuning
from hlow.indexing.rounding import ceil_div
from hlow.ir.records import NamedTuple
from hlow.llvm.target import Target
from hlow.options import Options


class Tile(NamedTuple):
    rows: int  # MR
    columns: int  # NR


def choose_tile(matmul: MatMul, target: Target, options: Options) -> Tile:
    """The usual tile for the target, unless another wastes much less on this shape."""
    lanes = target.lanes(matmul.accumulator)
    usual = tuning.GEMM_USUAL_MR, target.vector_registers // 8
    spare = 1 if matmul.accumulator.is_float and target.has_fma else 2  # for a row's element, and for a product
    every_width = range(1, tuning.GEMM_MOST_NR_VECTORS + 1)
    widths = [n for n in every_width if n * lanes == matmul.panel_width] or every_width
    fitting = [
        (rows, vectors)
        for vectors in widths
        for rows in range(1, tuning.GEMM_MOST_MR + 1)
        if (rows + 1) * vectors + spare <= target.vector_registers
    ]

    def cost(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        whole, rest = divmod(ceil_div(matmul.columns, lanes), vectors)
        row_of_tiles = whole * _step_cost(rows, vectors) + (_step_cost(rows, rest) if rest else 0)
        margin = 1 if shape == usual else tuning.GEMM_NEW_MICROKERNEL_MARGIN
        return ceil_div(matmul.rows, rows) * row_of_tiles * margin

    rows, vectors = min(fitting, key=cost)
    return Tile(options.dot_tile_rows or rows, (options.dot_tile_vectors or vectors) * lanes)


def _step_cost(rows: int, vectors: int) -> float:
    """Half cycles for one step: bound by multiply-adds, by loads, by the second-level cache or by latency."""
    return max(rows * vectors, rows + vectors + 1, 3 * vectors, tuning.GEMM_FMAS_IN_FLIGHT) + 0.1 * (rows + 2 * vectors)


def narrow_tile(matmul: MatMul, target: Target, options: Options) -> Tile:
    """The tile of a matmul with a few columns, each of which takes a whole vector."""
    rows = (target.vector_registers - 2) // matmul.columns - 1
    return Tile(options.dot_tile_rows or min(rows, tuning.GEMM_USUAL_MR), matmul.columns)
