"""Regions: the windows of an array that a slice or a gather reads, or that an update or a scatter writes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_

from hlow.ir import Dims, DType, Node, Op, Shape, build, make
from hlow.ir.records import dataclass
from hlow.ir.shapes import inverse_permutation, matching_axes, other_axes

_WINDOW_COST = 8  # of finding one of several windows, in elements of a pass over the whole array
_SMALL_PART = 4  # times its cost must fit in the array


@dataclass(frozen=True)
class Member:
    """The start along a batching axis: the window's own index along this axis of the batch."""

    axis: int


Start = Node | int | Member


@dataclass(frozen=True)
class Region:
    """A window of `sizes` for each index of `batch`, in any array that is reshaped to `dims`.

    A start that is a node has the batch's shape, and is clamped so that the window fits. A region's elements are
    held in an array of `batch + sizes`.
    """

    dims: Dims
    sizes: Dims
    starts: tuple[Start, ...]
    batch: Dims = ()

    @staticmethod
    def of(dims: Dims, sizes: Sequence[int], starts: Sequence[Start], batch: Dims = ()) -> Region:
        return Region(dims, tuple(sizes), tuple(0 if n == m else x for n, m, x in zip(dims, sizes, starts)), batch)

    @property
    def cost(self) -> int:
        return math.prod(self.batch) * (math.prod(self.sizes) + (_WINDOW_COST if self.batch else 0))

    @property
    def members(self) -> dict[int, int]:
        """For each batching axis of the array, that of the batch."""
        return {d: start.axis for d, start in enumerate(self.starts) if isinstance(start, Member)}

    @property
    def is_disjoint(self) -> bool:
        """Whether no two windows can meet."""
        return len(self.members) == len(self.batch)

    @property
    def index_type(self) -> DType:
        return DType.S32 if 4 * math.prod(self.dims) <= DType.S32.max else DType.S64

    def corner(self, axis: int) -> Node:
        """Where each window really starts."""
        start, limit = self.starts[axis], self.dims[axis] - self.sizes[axis]
        if isinstance(start, Member):
            return build.iota(self.batch, start.axis, self.index_type)
        if isinstance(start, int):
            return build.full(Shape(self.index_type, self.batch), start)
        return build.convert(start.apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, min(limit, start.dtype.max)), self.index_type)

    def fits(self) -> Node:
        """For each element, whether its window needed no clamping. A scatter drops the others."""
        tests = [build.full(Shape(DType.PRED, self.batch), True)]
        for start, whole, size in zip(self.starts, self.dims, self.sizes):
            if isinstance(start, Node):
                tests += [start >= 0, start <= min(whole - size, start.dtype.max)]
        return self._spread(reduce(and_, tests))

    def read(self, array: Node) -> Node:
        array = build.reshape(array, self.dims)
        if not self.batch:
            return make(Op.DYNAMIC_SLICE, array, *self._scalar_starts(), dynamic_slice_sizes=self.sizes)
        indices, indexed, members = *self._indices(), self.members
        windows = make(
            Op.GATHER,
            array,
            indices,
            offset_dims=self._window_axes(),
            collapsed_slice_dims=(),
            start_index_map=indexed,
            operand_batching_dims=tuple(members),
            start_indices_batching_dims=tuple(members.values()),
            index_vector_dim=len(self.batch),
            slice_sizes=self.sizes,
        )
        return build.reshape(windows, self.batch + self.sizes)

    def write(self, array: Node, elements: Node) -> Node:
        whole = build.reshape(array, self.dims)
        if not self.batch:
            return build.reshape(make(Op.DYNAMIC_UPDATE_SLICE, whole, elements, *self._scalar_starts()), array.dims)
        indices, indexed, members = *self._indices(), self.members
        whole = make(
            Op.SCATTER,
            whole,
            indices,
            build.reshape(
                elements, self.batch + tuple(self.sizes[d] for d in other_axes(len(self.dims), list(members)))
            ),
            update_window_dims=self._window_axes(),
            inserted_window_dims=(),
            scatter_dims_to_operand_dims=indexed,
            input_batching_dims=tuple(members),
            scatter_indices_batching_dims=tuple(members.values()),
            index_vector_dim=len(self.batch),
            unique_indices=self.is_disjoint,
            to_apply=build.trace("overwrite", [Shape(array.dtype)] * 2, lambda _, new: new),
        )
        return build.reshape(whole, array.dims)

    def _scalar_starts(self) -> list[Node]:
        """A slice clamps its own, if they are of one type."""
        nodes = [x for x in self.starts if isinstance(x, Node)]
        if all(x.dtype is self.index_type for x in nodes):
            return [x if isinstance(x, Node) else self.corner(d) for d, x in enumerate(self.starts)]
        return [self.corner(d) for d in range(len(self.dims))]

    def _indices(self) -> tuple[Node, Dims]:
        free = other_axes(len(self.dims), list(self.members))
        indexed = tuple(d for d in free if self.sizes[d] < self.dims[d]) or tuple(free[:1])
        return build.stack([self.corner(d) for d in indexed], len(self.batch)), indexed

    def _window_axes(self) -> range:
        return range(len(self.batch), len(self.batch) + len(self.dims) - len(self.members))

    def _spread(self, x: Node) -> Node:
        return build.broadcast(x, self.batch + self.sizes, range(len(self.batch)))

    def with_starts(self, new: Mapping[Node, Node]) -> Region:
        return Region(
            self.dims, self.sizes, tuple(new[x] if isinstance(x, Node) else x for x in self.starts), self.batch
        )

    def within(self, window: Region) -> Region:
        """The same elements, in the array of which ours is that one window."""

        def start(d: int) -> Start:
            if window.sizes[d] == window.dims[d]:
                return self.starts[d]
            return build.convert(self.corner(d), window.index_type) + build.broadcast(window.corner(d), self.batch)

        return Region(window.dims, self.sizes, tuple(map(start, range(len(self.dims)))), self.batch)

    def transposed(self, order: Sequence[int]) -> Region:
        dims, sizes = (tuple(each[d] for d in order) for each in (self.dims, self.sizes))
        return Region(dims, sizes, tuple(self.starts[d] for d in order), self.batch)

    def reshaped(self, dims: Dims) -> Region:
        """The same elements in the same order, as windows of another shape. Where they are none, as smaller windows."""
        if dims == self.dims:
            return self
        sizes: list[int] = [1] * len(dims)
        starts: list[Start] = [0] * len(dims)
        for old, new in matching_axes(self.dims, dims):
            if len(old) == len(new) == 1:
                sizes[new[0]], starts[new[0]] = self.sizes[old[0]], self.starts[old[0]]
            elif all(self.sizes[d] == self.dims[d] for d in old):
                for d in new:
                    sizes[d] = dims[d]
            elif any(self.sizes[d] > 1 for d in old[1:]) and len(new) == 1 and self._is_one_run(old):
                sizes[new[0]], starts[new[0]] = math.prod(self.sizes[d] for d in old), self._offset(old)
            elif any(self.sizes[d] > 1 for d in old):
                return self._unrolled(old[-1] + 1).reshaped(dims)
            else:
                offset = self._offset(old)
                for d in reversed(new):
                    starts[d], offset = offset.apply(Op.REMAINDER, dims[d]), offset / dims[d]
        return Region(dims, tuple(sizes), tuple(starts), self.batch)

    def _is_one_run(self, axes: Sequence[int]) -> bool:
        first = next(i for i, d in enumerate(axes) if self.sizes[d] > 1)
        return all(self.sizes[d] == self.dims[d] for d in axes[first + 1 :])

    def _offset(self, axes: Sequence[int]) -> Node:
        return reduce(lambda offset, d: offset * self.dims[d] + self.corner(d), axes[1:], self.corner(axes[0]))

    def _unrolled(self, count: int) -> Region:
        """With a window of its own for each index along the first axes."""
        axes = [d for d in range(count) if self.sizes[d] > 1]
        batch, old = self.batch + tuple(self.sizes[d] for d in axes), range(len(self.batch))
        starts = [build.broadcast(x, batch, old) if isinstance(x, Node) else x for x in self.starts]
        for i, d in enumerate(axes, len(old)):
            starts[d] = build.broadcast(self.corner(d), batch, old) + build.iota(batch, i, self.index_type)
        return Region(self.dims, (1,) * count + self.sizes[count:], tuple(starts), batch)

    def can_overlay(self, other: Region) -> bool:
        """Whether each of our windows can meet only one known window of the other region."""
        return not other.batch or (other.is_disjoint and (self.batch, self.members) == (other.batch, other.members))

    def overlay(self, elements: Node, other: Region, written: Node) -> Node:
        """Our `elements`, once the other region is `written`."""
        rank, tests, shifts = len(other.batch), [], {}
        for d, (ours, theirs) in enumerate(zip(self.sizes, other.sizes)):
            if (self.starts[d], ours) != (other.starts[d], theirs):
                offset = self.corner(d) - other.corner(d)
                within = self._spread(offset) + build.iota(elements.dims, len(self.batch) + d, self.index_type)
                tests.append(self._spread(offset.eq(0)) if ours == theirs == 1 else (within >= 0) & (within < theirs))
                if theirs > 1:
                    shifts[d] = offset + (ours - 1)
        if shifts:
            margins = [(self.sizes[d] - 1 if d in shifts else 0,) * 2 for d in range(len(self.dims))]
            written = build.pad(written, 0, [(0, 0)] * rank + margins)
            sizes = [self.sizes[d] if d in shifts else size for d, size in enumerate(other.sizes)]
            starts = [*map(Member, range(rank)), *(shifts.get(d, 0) for d in range(len(sizes)))]
            written = Region.of(written.dims, [1] * rank + sizes, starts, self.batch).read(written)
            written = build.reshape(written, (*self.batch, *sizes))
        long = [d for d, size in enumerate(written.dims) if size > 1]
        axes = [d + len(elements.dims) - len(written.dims) for d in long]
        written = build.broadcast(build.reshape(written, [written.dims[d] for d in long]), elements.dims, axes)
        return build.select(reduce(and_, tests), written, elements) if tests else written


def are_small(regions: Sequence[Region], array: Node) -> bool:
    return _SMALL_PART * sum(region.cost for region in regions) <= array.shape.size


@dataclass(frozen=True)
class Access:
    """An instruction's region, and how that instruction lays out the elements."""

    region: Region
    dims: Dims  # of the elements, before they are transposed
    order: Dims

    def as_own(self, elements: Node) -> Node:
        return build.transpose(build.reshape(elements, self.dims), self.order)

    def as_elements(self, own: Node) -> Node:
        return build.reshape(
            build.transpose(own, inverse_permutation(self.order)), self.region.batch + self.region.sizes
        )


class Accesses:
    """Finds the regions of instructions. Those with the same indices get equal regions."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Node, int], list[Node]] = {}

    def of(self, node: Node) -> Access | None:
        x, attrs = node.operands[0], node.attrs
        starts: Sequence[Start]
        match node.op:
            case Op.SLICE if all(stride == 1 for _, _, stride in attrs["slice"]):
                sizes, starts = node.dims, [start for start, _, _ in attrs["slice"]]
            case Op.DYNAMIC_SLICE:
                sizes, starts = node.dims, node.operands[1:]
            case Op.DYNAMIC_UPDATE_SLICE:
                sizes, starts = node.operands[1].dims, node.operands[2:]
            case Op.GATHER:
                batching = attrs["operand_batching_dims"], attrs["start_indices_batching_dims"]
                axes = attrs["offset_dims"], attrs["collapsed_slice_dims"], attrs["start_index_map"]
                return self._windows(node, node.dims, batching, *axes)
            case Op.SCATTER if len(node.operands) == 3:
                batching = attrs["input_batching_dims"], attrs["scatter_indices_batching_dims"]
                axes = attrs["update_window_dims"], attrs["inserted_window_dims"], attrs["scatter_dims_to_operand_dims"]
                return self._windows(node, node.operands[2].dims, batching, *axes)
            case _:
                return None
        starts = [_settled(start, whole - size) for start, whole, size in zip(starts, x.dims, sizes)]
        return Access(Region.of(x.dims, sizes, starts), sizes, tuple(range(len(sizes))))

    def _windows(
        self, node: Node, own: Dims, batching: tuple[Dims, Dims], window_axes: Dims, collapsed: Dims, indexed: Dims
    ) -> Access:
        (x, indices), vector_axis = node.operands[:2], node.attrs["index_vector_dim"]
        batch_axes = other_axes(len(own), window_axes)
        long = [i for i, d in enumerate(batch_axes) if own[d] > 1]
        batch = tuple(own[batch_axes[i]] for i in long)
        if (indices, vector_axis) not in self._parts:
            whole = vector_axis == len(indices.dims)
            parts = [
                indices if whole else build.slice_along(indices, vector_axis, i, i + 1) for i in range(len(indexed))
            ]
            self._parts[indices, vector_axis] = [build.reshape(part, batch) for part in parts]
        starts: dict[int, Start] = dict(zip(indexed, self._parts[indices, vector_axis]))
        for ours, theirs in zip(*batching):
            if x.dims[ours] > 1:
                starts[ours] = Member(long.index(theirs - (theirs > vector_axis)))
        axes = range(len(x.dims))
        sizes = dict(zip(other_axes(len(axes), collapsed, batching[0]), (own[d] for d in window_axes)))
        # Not `Region.of`, since a scatter drops a window that spans an axis unless it starts at 0.
        region = Region(x.dims, tuple(sizes.get(d, 1) for d in axes), tuple(starts.get(d, 0) for d in axes), batch)
        order = (*batch_axes, *window_axes)
        return Access(region, tuple(own[d] for d in order), tuple(inverse_permutation(order)))


def _settled(start: Start, limit: int) -> Start:
    if isinstance(start, Node) and start.op is Op.CONSTANT:
        return min(max(int(start.attrs["value"]), 0), limit)
    return start


def one_hot_region(mask: Node) -> tuple[Region, bool] | None:
    """For a comparison of an iota with an index, where they may be equal, and what it is everywhere else."""
    axes, compare = range(len(mask.dims)), mask
    if mask.op is Op.BROADCAST:
        axes, compare = mask.attrs["dimensions"], mask.operands[0]
    if compare.op is not Op.COMPARE or compare.attrs["direction"] not in ("EQ", "NE"):
        return None
    for counter, index in (compare.operands, compare.operands[::-1]):
        spread = counter.attrs["dimensions"] if counter.op is Op.BROADCAST else range(len(counter.dims))
        iota = counter.operands[0] if counter.op is Op.BROADCAST else counter
        if iota.op is not Op.IOTA or not iota.dtype.is_integer or index.op is not Op.BROADCAST:
            continue
        axis, members = axes[spread[iota.attrs["iota_dimension"]]], [axes[d] for d in index.attrs["dimensions"]]
        if axis not in members and mask.dims[axis] <= iota.dtype.max:
            starts: dict[int, Start] = {axis: index.operands[0]} | {d: Member(i) for i, d in enumerate(members)}
            sizes = [1 if d in starts else size for d, size in enumerate(mask.dims)]
            region = Region(
                mask.dims, tuple(sizes), tuple(starts.get(d, 0) for d in range(len(sizes))), index.operands[0].dims
            )
            return region, compare.attrs["direction"] == "NE"
    return None
