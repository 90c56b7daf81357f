"""Which elements of its operands an instruction reads, to make the element at a position.

Every position that comes out lies within its operand. Where an op has nothing to read (in padding, or in
another part of a concatenation) the position is clamped, and its bounds say when the value counts. So a load is
safe wherever it is moved, and no emitter has to carry a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlow.index.algebra import ZERO, Index, Position, delinearize, linearize
from hlow.ir import Dims, Node, Op
from hlow.ir.shapes import other_axes

# The value of an integer array's element, clamped to lie from 0 to a limit, as an index.
Lookup = Callable[[Node, Position, int], Index]


class Bound(NamedTuple):
    """The condition `low <= value <= high`."""

    value: Index
    low: int
    high: int

    @property
    def always(self) -> bool:
        return self.low <= self.value.low and self.value.high <= self.high

    @property
    def never(self) -> bool:
        return self.value.high < self.low or self.value.low > self.high or self.low > self.high


class Choice(NamedTuple):
    """An element to take if all its bounds hold."""

    operand: Node
    position: Position
    bounds: tuple[Bound, ...] = ()

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same element on every trip of every loop."""
        return not any(index.terms for index in self.position)


def moved(node: Node, at: Position, lookup: Lookup) -> Position:
    """For one of `MOVES`, the position in the first operand that `at` comes from."""
    source = node.operands[0]
    match node.op:
        case Op.BROADCAST:
            return tuple([at[d] for d in node.attrs["dimensions"]])
        case Op.RESHAPE:
            return reshaped(at, node.dims, source.dims)
        case Op.TRANSPOSE:
            return tuple([index for _, index in sorted(zip(node.attrs["dimensions"], at))])
        case Op.REVERSE:
            flipped = node.attrs["dimensions"]
            return tuple([node.dims[d] - 1 - index if d in flipped else index for d, index in enumerate(at)])
        case Op.SLICE:
            return tuple([index * stride + start for index, (start, _, stride) in zip(at, node.attrs["slice"])])
        case Op.DYNAMIC_SLICE:
            starts = window_starts(node.operands[1:], source.dims, node.dims, lookup)
            return tuple([index + start for index, start in zip(at, starts)])
    return _gathered(node, at, lookup)


MOVES = frozenset({Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.REVERSE, Op.SLICE, Op.DYNAMIC_SLICE, Op.GATHER})
CHOICES = frozenset({Op.PAD, Op.CONCATENATE, Op.DYNAMIC_UPDATE_SLICE})


def reshaped(at: Position, dims: Dims, new_dims: Dims) -> Position:
    """The same element in another shape. Runs of axes with equal sizes are mapped apart, to keep indices simple."""
    if dims == new_dims:
        return at
    position: list[Index] = []
    i = j = 0
    while j < len(new_dims):
        if new_dims[j] == 1:
            position.append(ZERO)
            j += 1
            continue
        i_end, j_end, size, new_size = i + 1, j + 1, dims[i], new_dims[j]
        while size != new_size:
            if size < new_size:
                size, i_end = size * dims[i_end], i_end + 1
            else:
                new_size, j_end = new_size * new_dims[j_end], j_end + 1
        position += delinearize(linearize(at[i:i_end], dims[i:i_end]), new_dims[j:j_end])
        i, j = i_end, j_end
    return tuple(position)


def window_starts(starts: Sequence[Node], dims: Dims, sizes: Dims, lookup: Lookup) -> Position:
    """The corner of a dynamic slice, clamped so that the slice fits."""
    return tuple([_start(start, (), n - size, lookup) for start, n, size in zip(starts, dims, sizes)])


def _start(node: Node, at: Position, limit: int, lookup: Lookup) -> Index:
    if limit == 0:
        return ZERO
    if node.op is Op.CONSTANT and node.shape.size == 1:
        return Index.of(min(max(int(node.attrs["value"].item()), 0), limit))
    return lookup(node, at, limit)


def index_part(indices: Node, vector_axis: int, batch: Position, part: int) -> Position:
    """Where a gather's or a scatter's indices hold one part of the index for `batch`."""
    if vector_axis == len(indices.dims):
        return batch
    return (*batch[:vector_axis], Index.of(part), *batch[vector_axis:])


def window_position(
    rank: int, window: dict[int, Index], batch: Position, vector_axis: int, batching: tuple[Dims, Dims]
) -> list[Index]:
    """A position in the array that is gathered from or scattered to, before the looked-up starts are added."""
    position = [window.get(d, ZERO) for d in range(rank)]
    for ours, theirs in zip(*batching):
        position[ours] = batch[theirs - (theirs > vector_axis)]
    return position


def _gathered(node: Node, at: Position, lookup: Lookup) -> Position:
    (source, indices), attrs = node.operands, node.attrs
    rank, vector_axis = len(source.dims), attrs["index_vector_dim"]
    batch = tuple([at[d] for d in other_axes(len(at), attrs["offset_dims"])])
    spanned = other_axes(rank, attrs["collapsed_slice_dims"], attrs["operand_batching_dims"])
    window = {d: at[offset] for d, offset in zip(spanned, attrs["offset_dims"])}
    batching = attrs["operand_batching_dims"], attrs["start_indices_batching_dims"]
    position = window_position(rank, window, batch, vector_axis, batching)
    for part, d in enumerate(attrs["start_index_map"]):
        limit = source.dims[d] - max(attrs["slice_sizes"][d], 1)
        position[d] += _start(indices, index_part(indices, vector_axis, batch, part), limit, lookup)
    return tuple(position)


def choices(node: Node, at: Position, lookup: Lookup) -> list[Choice]:
    """For one of `CHOICES`, the elements that may be the one at `at`. The first whose bounds hold is; else the last."""
    first, attrs = node.operands[0], node.attrs
    if node.op is Op.PAD:
        spread = [(index - low, interior + 1) for index, (low, _, interior) in zip(at, attrs["padding"])]
        options = [undilated(first, spread), Choice(node.operands[1], ())]
    elif node.op is Op.DYNAMIC_UPDATE_SLICE:
        update = node.operands[1]
        starts = window_starts(node.operands[2:], node.dims, update.dims, lookup)
        options = [undilated(update, [(index - start, 1) for index, start in zip(at, starts)]), Choice(first, at)]
    else:
        (axis,), start, options = attrs["dimensions"], 0, []
        for part in node.operands:
            size = part.dims[axis]
            if start <= at[axis].high and at[axis].low < start + size:
                options.append(undilated(part, [(index - start * (d == axis), 1) for d, index in enumerate(at)]))
            start += size
    possible = [option for option in options if option is not None]
    certain = next((i for i, option in enumerate(possible) if not option.bounds), len(possible))
    return possible[: certain + 1]


def undilated(operand: Node, spread: Sequence[tuple[Index, int]]) -> Choice | None:
    """The element at a position in `operand` with its elements spread apart, or None if there never is one.

    `spread` holds, for each axis, the index and the distance between elements.
    """
    position, bounds = [], []
    for (index, distance), size in zip(spread, operand.dims):
        if distance == 1 and not Bound(index, 0, size - 1).always and (factored := index.factored(size)):
            # Only the coarse part decides, so the fine part (often the lanes) needs no test and stays linear.
            common, coarse, fine = factored
            bounds.append(Bound(coarse, 0, size // common - 1))
            position.append(coarse.clamp(0, size // common - 1) * common + fine)
            continue
        bounds.append(Bound(index, 0, (size - 1) * distance))
        if distance > 1:
            bounds.append(Bound(index % distance, 0, 0))
        position.append((index // distance).clamp(0, max(size - 1, 0)))
    if any(bound.never for bound in bounds):
        return None
    return Choice(operand, tuple(position), tuple([bound for bound in bounds if not bound.always]))


def reduced_sizes(node: Node) -> Dims:
    """The sizes of the loops that make one element of a reduce or a reduce-window."""
    if node.op is Op.REDUCE:
        return tuple([node.operands[0].dims[d] for d in sorted(node.attrs["dimensions"])])
    return tuple([axis.size for axis in node.attrs["window"]])


def reduced(node: Node, at: Position, step: Position) -> Choice | None:
    """The element of the first input that one step of those loops takes; if its bounds fail, the initial value."""
    source = node.operands[0]
    if node.op is Op.REDUCE:
        outer, inner, axes = iter(at), iter(step), node.attrs["dimensions"]
        return Choice(source, tuple([next(inner if d in axes else outer) for d in range(len(source.dims))]))
    spread = [
        (index * axis.stride + offset * axis.window_dilation - axis.low, axis.base_dilation)
        for index, offset, axis in zip(at, step, node.attrs["window"])
    ]
    return undilated(source, spread)


REDUCTIONS = frozenset({Op.REDUCE, Op.REDUCE_WINDOW})
