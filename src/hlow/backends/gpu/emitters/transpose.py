"""The transpose emitter: tiles in shared memory let both reads and writes coalesce. In XLA: TransposeFusion."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hlow.backends.gpu.emitters.strategy import Frame, Job, Phase, Strategy, below
from hlow.backends.gpu.tuning import TRANSPOSE_MIN_SIDE
from hlow.codegen.indices import counting, lane_indices
from hlow.indexing import Index, delinearize, linearize
from hlow.indexing.rounding import ceil_div
from hlow.ir import Computation, Node, Op, Shape
from hlow.ir.graph import post_order


class Transposition(NamedTuple):
    """A transpose's result as [outer, rows, middle, columns], where its operand is contiguous along the rows."""

    outer: int
    rows: int
    middle: int
    columns: int


def strategy(job: Job) -> Strategy | None:
    found = _transposes(job.fusion)
    if not found:
        return None
    sizes = max(found, key=lambda each: sum(x.dtype.itemsize for x in found[each]))
    nodes, itemsizes = found[sizes], [x.dtype.itemsize for x in found[sizes]]
    lanes = math.gcd(max(4 // max(itemsizes), 1), sizes.rows, sizes.columns)  # narrow elements pack into words
    side = job.tuning.transpose_side * lanes
    while side >= TRANSPOSE_MIN_SIDE * lanes and side * (side + lanes) * sum(itemsizes) > job.target.shared_bytes:
        side //= 2
    if side < TRANSPOSE_MIN_SIDE * lanes:
        return None
    grid = (sizes.outer, ceil_div(sizes.rows, side), sizes.middle, ceil_div(sizes.columns, side))

    def emit(frame: Frame) -> None:
        with frame.tiles(math.prod(grid)) as tile:
            _emit_tile(frame, nodes, sizes, delinearize(tile, grid), side, lanes)

    threads = min(job.tuning.threads, side * side // lanes)
    return Strategy("transpose", [Phase(emit, threads, job.blocks_for(math.prod(grid), threads))])


def _emit_tile(
    frame: Frame, nodes: Sequence[Node], sizes: Transposition, corner: Sequence[Index], side: int, lanes: int
) -> None:
    """Each transpose's operand is computed on the way into its tile, and the rest of the fusion on the way out."""
    outer, top, middle, left = corner[0], corner[1] * side, corner[2], corner[3] * side
    # Threads read lines that are `lanes` apart. Those lie together, padded by a word against bank conflicts.
    tiles = [frame.thread.shared(Shape(x.dtype, (lanes, side // lanes, side + lanes))) for x in nodes]
    with _cells(frame, side, lanes, (left, sizes.columns), (top, sizes.rows)) as (j, i, column, row):
        offset = linearize((outer, row, middle, column), sizes)
        for node, tile in zip(nodes, tiles):
            tile[j % lanes, j // lanes, i] = frame.element(node, delinearize(offset, node.dims))
    frame.thread.barrier()
    with _cells(frame, side, lanes, (top, sizes.rows), (left, sizes.columns)) as (i, j, row, column):
        offset = linearize((outer, row, middle, column), sizes)
        for node, tile in zip(nodes, tiles):
            frame.element.assume(node, tile[j % lanes, j // lanes, i])
        frame.store_results(offset, math.prod(sizes))
    frame.thread.barrier()


@contextmanager
def _cells(
    frame: Frame, side: int, lanes: int, slow: tuple[Index, int], fast: tuple[Index, int]
) -> Iterator[tuple[Index, Index, Index, Index]]:
    """Visit a tile's cells that lie in the array, given its (corner, size) on each axis; threads run along `fast`.

    Gives the slow and the fast index within the tile, and then both within the array.
    """
    k, across, (lane,) = frame.k, side // lanes, lane_indices(lanes)
    x, height = frame.thread.id % across, frame.thread.threads // across
    with below(k, fast[0] // lanes + x, fast[1] // lanes) as run, counting(k, 0, side // height) as sweep:
        y = sweep * height + frame.thread.id // across
        with below(k, slow[0] + y, slow[1]) as line:
            yield y, x * lanes + lane, line, run * lanes + lane


def _transposes(fusion: Computation) -> dict[Transposition, list[Node]]:
    """The transposes of stored arrays whose elements go straight to the same offset in a result."""
    straight, found = {fusion.root}, dict[Transposition, list[Node]]()
    for node in reversed(fusion.nodes):
        if not straight.issuperset(fusion.users[node]):
            continue
        if node.op.elementwise or node.op is Op.RESHAPE:
            straight.add(node)
        elif node.op is Op.TRANSPOSE and _moves_stored_data(node) and (sizes := _normalised(node)):
            found.setdefault(sizes, []).append(node)
    return found


def _moves_stored_data(node: Node) -> bool:
    return any(x.op is Op.PARAMETER and 2 * x.shape.size >= node.shape.size for x in post_order(node.operands))


def _normalised(node: Node) -> Transposition | None:
    """Axes of size 1 are dropped, and those that stay neighbours merged."""
    dims, permutation = node.operands[0].dims, node.attrs["dimensions"]
    kept = [d for d, n in enumerate(dims) if n > 1]
    runs: list[list[int]] = []
    for d in (kept.index(d) for d in permutation if d in kept):
        if runs and runs[-1][-1] + 1 == d:
            runs[-1].append(d)
        else:
            runs.append([d])
    sizes = [math.prod(dims[kept[d]] for d in run) for run in runs]
    minor = next((i for i, run in enumerate(runs) if run[-1] == len(kept) - 1), -1)
    if minor in (-1, len(runs) - 1) or min(sizes[minor], sizes[-1]) < TRANSPOSE_MIN_SIDE:
        return None
    return Transposition(math.prod(sizes[:minor]), sizes[minor], math.prod(sizes[minor + 1 : -1]), sizes[-1])
