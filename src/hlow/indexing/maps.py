"""Indexing maps: which operand elements an op reads for one of its own. In XLA: ComputeOutputToInputIndexing.

Every index that comes out lies within its operand. Where an op has nothing to read (in padding, or in another part of
a concatenation) the index is clamped, and its bounds say when the value counts. So a load is safe wherever it is
hoisted, and no emitter needs a masked load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlow.indexing.algebra import ZERO, Index, MultiIndex, delinearize, linearize
from hlow.indexing.memo import memoised
from hlow.ir import Dims, Node, Op
from hlow.ir.records import NamedTuple
from hlow.ir.shapes import other_axes

# The value of an integer array's element, clamped to lie from 0 to a limit, as an index.
Lookup = Callable[[Node, MultiIndex, int], Index]


class Bound(NamedTuple):
    """A constraint of an indexing map: `low <= value <= high`."""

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
    at: MultiIndex
    bounds: tuple[Bound, ...] = ()

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same element on every trip of every loop."""
        return not any(index.terms for index in self.at)


def moved(node: Node, at: MultiIndex, lookup: Lookup) -> MultiIndex:
    """For one of `MOVES`, the index in the first operand that `at` comes from."""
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
            starts = _window_starts(node.operands[1:], source.dims, node.dims, lookup)
            return tuple([index + start for index, start in zip(at, starts)])
    return _gathered(node, at, lookup)


MOVES = frozenset({Op.BROADCAST, Op.RESHAPE, Op.TRANSPOSE, Op.REVERSE, Op.SLICE, Op.DYNAMIC_SLICE, Op.GATHER})
CHOICES = frozenset({Op.PAD, Op.CONCATENATE, Op.DYNAMIC_UPDATE_SLICE})


def reshaped(at: MultiIndex, dims: Dims, new_dims: Dims) -> MultiIndex:
    """The same element in another shape. Runs of axes with equal sizes are mapped apart, to keep indices simple."""
    return at if dims == new_dims else _reshaped(at, dims, new_dims)


@memoised
def _reshaped(at: MultiIndex, dims: Dims, new_dims: Dims) -> MultiIndex:
    new_at: list[Index] = []
    i = j = 0
    while j < len(new_dims):
        if new_dims[j] == 1:
            new_at.append(ZERO)
            j += 1
            continue
        i_end, j_end = i + 1, j + 1
        size, new_size = dims[i], new_dims[j]
        while size != new_size:
            if size < new_size:
                size, i_end = size * dims[i_end], i_end + 1
            else:
                new_size, j_end = new_size * new_dims[j_end], j_end + 1
        new_at += delinearize(linearize(at[i:i_end], dims[i:i_end]), new_dims[j:j_end])
        i, j = i_end, j_end
    return tuple(new_at)


def updated(node: Node, at: MultiIndex, lookup: Lookup) -> MultiIndex:
    """Where a dynamic-update-slice writes the element of its update at `at`."""
    starts = _window_starts(node.operands[2:], node.dims, node.operands[1].dims, lookup)
    return tuple([index + start for index, start in zip(at, starts)])


def _window_starts(starts: Sequence[Node], dims: Dims, sizes: Dims, lookup: Lookup) -> MultiIndex:
    """The corner of a dynamic slice, clamped so that the slice fits."""
    return tuple([_start(start, (), n - size, lookup) for start, n, size in zip(starts, dims, sizes)])


def _start(node: Node, at: MultiIndex, limit: int, lookup: Lookup) -> Index:
    if limit == 0:
        return ZERO
    if node.op is Op.CONSTANT and node.shape.size == 1:
        return Index.of(min(max(int(node.attrs["value"].item()), 0), limit))
    return lookup(node, at, limit)


def index_part(indices: Node, vector_axis: int, batch: MultiIndex, part: int) -> MultiIndex:
    """Where a gather's or a scatter's indices hold one part of the index for `batch`."""
    if vector_axis == len(indices.dims):
        return batch
    return (*batch[:vector_axis], Index.of(part), *batch[vector_axis:])


def window_index(
    rank: int, window: dict[int, Index], batch: MultiIndex, vector_axis: int, batching: tuple[Dims, Dims]
) -> list[Index]:
    """An index in the array that is gathered from or scattered to, before the looked-up starts are added."""
    source_at = [window.get(d, ZERO) for d in range(rank)]
    for ours, theirs in zip(*batching):
        source_at[ours] = batch[theirs - 1 if theirs > vector_axis else theirs]
    return source_at


def _gathered(node: Node, at: MultiIndex, lookup: Lookup) -> MultiIndex:
    (source, indices), attrs = node.operands, node.attrs
    rank, vector_axis = len(source.dims), attrs["index_vector_dim"]
    batch = tuple([at[d] for d in other_axes(len(at), attrs["offset_dims"])])
    spanned = other_axes(rank, attrs["collapsed_slice_dims"], attrs["operand_batching_dims"])
    window = {d: at[offset] for d, offset in zip(spanned, attrs["offset_dims"])}
    batching = attrs["operand_batching_dims"], attrs["start_indices_batching_dims"]
    source_at = window_index(rank, window, batch, vector_axis, batching)
    for part, d in enumerate(attrs["start_index_map"]):
        limit = source.dims[d] - max(attrs["slice_sizes"][d], 1)
        source_at[d] += _start(indices, index_part(indices, vector_axis, batch, part), limit, lookup)
    return tuple(source_at)


def choices(node: Node, at: MultiIndex, lookup: Lookup) -> list[Choice]:
    """For one of `CHOICES`, the elements that may be the one at `at`. The first whose bounds hold is; else the last."""
    first, attrs = node.operands[0], node.attrs
    if node.op is Op.PAD:
        dilated = [(index - low, interior + 1) for index, (low, _, interior) in zip(at, attrs["padding"])]
        options = [undilated(first, dilated), Choice(node.operands[1], ())]
    elif node.op is Op.DYNAMIC_UPDATE_SLICE:
        update = node.operands[1]
        starts = _window_starts(node.operands[2:], node.dims, update.dims, lookup)
        options = [undilated(update, [(index - start, 1) for index, start in zip(at, starts)]), Choice(first, at)]
    else:
        (axis,) = attrs["dimensions"]
        start, options = 0, []
        for part in node.operands:
            size = part.dims[axis]
            if start <= at[axis].high and at[axis].low < start + size:
                within = [index - start if d == axis else index for d, index in enumerate(at)]
                options.append(undilated(part, [(index, 1) for index in within]))
            start += size
    possible = [option for option in options if option is not None]
    certain = next((i for i, option in enumerate(possible) if not option.bounds), len(possible))
    return possible[: certain + 1]


def undilated(operand: Node, dilated: Sequence[tuple[Index, int]]) -> Choice | None:
    """The element at an index into `operand` after dilation, or None if that is always a hole or padding.

    `dilated` holds, for each axis, the index and the dilation.
    """
    source_at, bounds = [], []
    for (index, dilation), size in zip(dilated, operand.dims):
        if dilation == 1 and index.low >= 0 and index.high < size:
            source_at.append(index)
            continue
        if dilation == 1 and (factored := index.factored(size)):
            # Only the coarse part decides, so the fine part (often the lanes) needs no test and stays linear.
            common, coarse, fine = factored
            bounds.append(Bound(coarse, 0, size // common - 1))
            source_at.append(coarse.clamp(0, size // common - 1) * common + fine)
            continue
        bounds.append(Bound(index, 0, (size - 1) * dilation))
        if dilation > 1:
            bounds.append(Bound(index % dilation, 0, 0))
        source_at.append((index // dilation).clamp(0, max(size - 1, 0)))
    if any(bound.never for bound in bounds):
        return None
    return Choice(operand, tuple(source_at), tuple([bound for bound in bounds if not bound.always]))


def reduced_sizes(node: Node) -> Dims:
    """The sizes of the loops that make one element of a reduce or a reduce-window."""
    if node.op is Op.REDUCE:
        return tuple([node.operands[0].dims[d] for d in sorted(node.attrs["dimensions"])])
    return tuple([axis.size for axis in node.attrs["window"]])


def reduced(node: Node, at: MultiIndex, step: MultiIndex) -> Choice | None:
    """The element of the first input that one iteration of those loops takes; if its bounds fail, the initial value."""
    source = node.operands[0]
    if node.op is Op.REDUCE:
        outer, inner, axes = iter(at), iter(step), node.attrs["dimensions"]
        return Choice(source, tuple([next(inner if d in axes else outer) for d in range(len(source.dims))]))
    dilated = [
        (index * axis.stride + offset * axis.window_dilation - axis.low, axis.base_dilation)
        for index, offset, axis in zip(at, step, node.attrs["window"])
    ]
    return undilated(source, dilated)


REDUCTIONS = frozenset({Op.REDUCE, Op.REDUCE_WINDOW})
