"""Dynamic slices, updates and gathers along one axis."""

from __future__ import annotations

from hlow.ir import Node, Op, build, make


def _starts(x: Node, axis: int, start: Node) -> list[Node]:
    return [start if d == axis else start.filled(0) for d in range(len(x.dims))]


def window_at(x: Node, axis: int, start: Node, size: int = 1) -> Node:
    sizes = (*x.dims[:axis], size, *x.dims[axis + 1 :])
    return make(Op.DYNAMIC_SLICE, x, *_starts(x, axis, start), dynamic_slice_sizes=sizes)


def with_window_at(x: Node, axis: int, start: Node, window: Node) -> Node:
    return make(Op.DYNAMIC_UPDATE_SLICE, x, window, *_starts(x, axis, start))


def with_axis(x: Node, axis: int) -> Node:
    return build.reshape(x, (*x.dims[:axis], 1, *x.dims[axis:]))


def take_many(x: Node, axis: int, indices: Node, batch: int = 0) -> Node:
    """The elements at `indices` along an axis, which the axes of `indices` replace. Both start with `batch` axes."""
    picked = len(indices.dims) - batch
    return make(
        Op.GATHER,
        x,
        indices,
        offset_dims=(*range(batch, axis), *range(axis + picked, len(x.dims) + picked - 1)),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=range(batch),
        start_indices_batching_dims=range(batch),
        index_vector_dim=len(indices.dims),
        slice_sizes=[min(n, 1) if d < batch or d == axis else n for d, n in enumerate(x.dims)],
    )


def take(x: Node, axis: int, at: Node | int) -> Node:
    """The slice of `x` at one index along an axis, without that axis."""
    axis %= x.shape.rank
    window = window_at(x, axis, at) if isinstance(at, Node) else build.slice_along(x, axis, at, at + 1)
    return build.reshape(window, x.dims[:axis] + x.dims[axis + 1 :])
