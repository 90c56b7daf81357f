"""Each op on a tile of members, with the lanes across them.

In a tile's array the members' axis has shrunk to one member, and a new last axis has the tile's members. So an op
keeps its dimension numbers, and gains one more. This is `vmap`'s batching rule, with the batch axis last.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hlow.analysis.factors import resized
from hlow.analysis.matmuls import Dot, DotOperand
from hlow.ir import Dims, Node, Op, TupleShape, build, make
from hlow.ir.attributes import Padding, Range, WindowAxis
from hlow.ir.records import dataclass
from hlow.passes.dots.canonical import dot_of, of_one_kind
from hlow.passes.dots.strength_reduction import summed
from hlow.passes.ensembles.ties import Axis, Tie

_SMALL_DOT = 1 << 13  # multiplications for each member; with more, a GEMM for each beats lanes across them
_SHALLOW_DOT = 8  # terms of each sum; so few are unrolled into their user, which beats a call of a microkernel


@dataclass(frozen=True)
class Tiling:
    members: int
    size: int  # of a tile

    def dims(self, whole: Dims, axis: Axis) -> Dims:
        return (*self._resized(whole, axis, 1), self.size)

    def split(self, whole: Dims, axis: Axis) -> tuple[int, int]:
        """How many elements of one member lie along the axes outside the members', and along those inside."""
        inner = axis.minor * math.prod(whole[axis.dim + 1 :])
        return math.prod(whole) // (inner * self.members), inner

    def take(self, whole: Node, axis: Axis, first: Node) -> Node:
        """The tile from member `first`, which steps back if it would pass the last."""
        (outer, inner), zero = self.split(whole.dims, axis), build.constant(0, first.dtype)
        split = build.reshape(whole, (outer, self.members, inner))
        part = make(Op.DYNAMIC_SLICE, split, zero, first, zero, dynamic_slice_sizes=(outer, self.size, inner))
        return self._members_last(part, whole.dims, axis)

    def members_inside(self, tile: Node, whole: Dims, axis: Axis) -> Node:
        """A tile as [outer, member, inner]."""
        return build.transpose(build.reshape(tile, (*self.split(whole, axis), self.size)), (0, 2, 1))

    def _members_last(self, x: Node, whole: Dims, axis: Axis) -> Node:
        outer, inner = self.split(whole, axis)
        moved = build.transpose(build.reshape(x, (outer, self.size, inner)), (0, 2, 1))
        return build.reshape(moved, self.dims(whole, axis))

    def _resized(self, whole: Dims, axis: Axis, members: int) -> Dims:
        return tuple(n // self.members * members if d == axis.dim else n for d, n in enumerate(whole))

    def apply(self, node: Node, tie: Tie, operands: Sequence[Node]) -> Node:
        """An instruction on its operands' tiles, or on all of those that are shared."""
        if node.op is Op.GET_TUPLE_ELEMENT:
            return build.element(operands[0], node.attrs["index"])
        if node.op is Op.DOT and (new := self._dot(node, tie, operands)):
            return new
        if node.op in (Op.DOT, Op.CONVOLUTION, Op.TOPK, Op.SORT, Op.LIBRARY_CALL, Op.SELECT_AND_SCATTER):
            return self._in_place(node, tie, operands)
        attrs = {**node.attrs, **self._attrs(node, tie)}
        if node.op in (Op.DYNAMIC_SLICE, Op.DYNAMIC_UPDATE_SLICE):
            operands = [*operands, build.constant(0, operands[-1].dtype)]
        shape = node.shape.with_dims(self.dims(node.dims, tie.result)) if node.op.row.declared else None
        return make(node.op, *operands, shape=shape, origin=node.origin, **attrs)

    def partial_sum(self, node: Node, operands: Sequence[Node], first: Node) -> Node:
        """A tile's part of a sum over all members. One that steps back leaves out those of the tile before."""

        def own(x: Node) -> Node:
            lane = build.iota(x.dims, len(x.dims) - 1, first.dtype)
            return build.select(lane >= build.broadcast(first - (self.members - self.size), x.dims), x, 0)

        terms = [own(x) if self.members % self.size else x for x in operands if x.dims]
        if node.op is Op.REDUCE:
            return build.reduce(Op.ADD, terms[0], (*node.attrs["dimensions"], len(terms[0].dims) - 1))
        dot = Dot(node)
        pairs = zip(terms, (dot.lhs, dot.rhs))
        lhs, rhs = (DotOperand(x, old.batch, (*old.contracting, len(x.dims) - 1)) for x, old in pairs)
        return dot_of(lhs, rhs, node).node

    def _attrs(self, node: Node, tie: Tie) -> dict[str, Any]:
        attrs, axis, last = node.attrs, tie.result, len(next(node.type.leaves()).dims)
        match node.op:
            case Op.BROADCAST | Op.TRANSPOSE:
                return {"dimensions": (*attrs["dimensions"], last)} if tie.operands[0] else {}
            case Op.SLICE:
                dims = self.dims(node.dims, axis)
                ranges = [Range(0, dims[d]) if d == axis.dim else x for d, x in enumerate(attrs["slice"])]
                return {"slice": (*ranges, Range(0, self.size))}
            case Op.PAD:
                return {"padding": (*attrs["padding"], Padding(0, 0))}
            case Op.REDUCE_WINDOW:
                return {"window": (*attrs["window"], WindowAxis())}
            case Op.DYNAMIC_SLICE:
                return {"dynamic_slice_sizes": self.dims(node.dims, axis)}
            case Op.GATHER:
                return self._gather_attrs(node, tie)
            case Op.SCATTER:
                indices, updates = node.operands[len(node.operands) // 2], node.operands[-1]
                if tie.operands[len(node.operands) // 2] is None:
                    return {"update_window_dims": (*attrs["update_window_dims"], len(updates.dims))}
                return _batched(node, indices, "input_batching_dims", "scatter_indices_batching_dims")
        return {}

    def _gather_attrs(self, node: Node, tie: Tie) -> dict[str, Any]:
        attrs, indices, (axis, of_indices) = node.attrs, node.operands[1], tie.operands
        if axis is None:
            return _batched(node, indices)
        if of_indices is None:
            sizes = self.dims(attrs["slice_sizes"], axis)
            return {"slice_sizes": sizes, "offset_dims": (*attrs["offset_dims"], len(node.dims))}
        batched = _batched(node, indices, "operand_batching_dims", "start_indices_batching_dims")
        return batched | {"slice_sizes": (*attrs["slice_sizes"], 1)}

    def _dot(self, node: Node, tie: Tie, operands: Sequence[Node]) -> Node | None:
        """With a shared operand and long sums, the members are a GEMM's columns. Else each lane does its own dot.

        A lone member has no use for lanes, and its dot is lowered as any other is.
        """
        dot = Dot(node)
        if of_one_kind(node) is not node:
            operands = [build.convert(x, node.dtype) for x in operands]
        lhs, rhs = (DotOperand(x, old.batch, old.contracting) for x, old in zip(operands, (dot.lhs, dot.rhs)))
        stays_a_dot = dot.depth > _SHALLOW_DOT or self.size == 1
        if tie.operands[0] is None and stays_a_dot:
            return dot_of(lhs, rhs, node).node
        if tie.operands[1] is None and stays_a_dot:
            batch, columns, last = len(lhs.batch), len(lhs.batch + rhs.free), len(node.dims)
            order = [*range(batch), *range(columns, last), *range(batch, columns), last]
            return build.transpose(dot_of(rhs, lhs, node).node, order)
        if all(tie.operands) and dot.rows * dot.columns * dot.depth > _SMALL_DOT and min(dot.rows, dot.columns) > 1:
            return None
        dims = (*self.dims(node.dims, tie.result)[:-1], *lhs.sizes(lhs.contracting), self.size)
        summed_axes = tuple(range(len(node.dims), len(dims) - 1))

        def spread(x: DotOperand, free: Dims, first: int) -> Node:
            lanes = x.free[len(free) :]  # a shared operand has none
            ordered = build.transpose(x.node, x.batch + free + x.contracting + lanes)
            axes = [*range(len(x.batch)), *range(first, first + len(free)), *summed_axes, *[len(dims) - 1] * len(lanes)]
            return build.broadcast(build.convert(ordered, dot.accumulator), dims, axes)

        terms = spread(lhs, dot.lhs.free, len(lhs.batch)) * spread(rhs, dot.rhs.free, len(lhs.batch + dot.lhs.free))
        return summed(terms, summed_axes, node.dtype)

    def _in_place(self, node: Node, tie: Tie, operands: Sequence[Node]) -> Node:
        """For an op whose kernel wants its own axes last: the members go back to where they were, and return."""
        moved = [
            build.reshape(self.members_inside(x, old.dims, axis), self._resized(old.dims, axis, self.size))
            if axis
            else x
            for x, old, axis in zip(operands, node.operands, tie.operands)
        ]
        wholes = list(node.type.leaves())
        dims = [self._resized(x.dims, tie.result, self.size) for x in wholes]
        new = resized(node, moved, dims, **({"batch": dims[0][0]} if node.op is Op.LIBRARY_CALL else {}))
        results = [self._members_last(x, whole.dims, tie.result) for x, whole in zip(build.elements(new), wholes)]
        return build.tuple_of(results) if isinstance(node.type, TupleShape) else results[0]


def _batched(node: Node, indices: Node, *names: str) -> dict[str, Any]:
    """The attributes of a gather or a scatter whose indices gain a last axis, which `names` pair with its operand's."""
    vector_axis, rank = node.attrs["index_vector_dim"], len(indices.dims)
    lasts = len(node.operands[0].dims), rank
    paired = {name: (*node.attrs[name], last) for name, last in zip(names, lasts)}
    return paired | {"index_vector_dim": vector_axis + (vector_axis == rank), "indices_are_sorted": False}
