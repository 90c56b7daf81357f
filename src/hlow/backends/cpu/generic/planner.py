"""Each instruction of a small program as a view of its operand, or as steps of generic kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlow.analysis.heroes import is_long_reduction
from hlow.analysis.reducers import monoid_ops
from hlow.backends.cpu import tuning
from hlow.backends.cpu.generic.steps import Steps, bits_type, scalar_kernel, vector_kernel
from hlow.backends.cpu.generic.views import STRIDED, Block, View
from hlow.backends.cpu.runtime.steps import COUNT, FIRST_INPUT, OFFSET, PUT, TAKE
from hlow.indexing.maps import CHOICES, MOVES
from hlow.indexing.rounding import ceil_div
from hlow.ir import Computation, Dims, DType, Node, Op
from hlow.ir.dtypes import F32, F64, S64
from hlow.ir.graph import post_order
from hlow.ir.shapes import other_axes
from hlow.llvm.target import Target

_PLANNED = MOVES | CHOICES | {Op.PARAMETER, Op.CONSTANT, Op.IOTA, Op.TUPLE} | {op for op in Op if op.elementwise}


def has_steps(node: Node) -> bool:
    """Whether generic kernels can do it, and give the bits that a specialised one would."""
    if node.op is Op.REDUCE:
        return _is_plain_reduction(node)
    if node.op is Op.POWER and node.dtype.is_float:  # to a constant exponent, a specialised kernel takes another way
        return not any(x.op in (Op.CONSTANT, Op.IOTA) for x in post_order(node.operands[1:]))
    return node.op in _PLANNED and (node.op is not Op.GATHER or node.operands[0].shape.size > 0)


def _is_plain_reduction(node: Node) -> bool:
    """One whose order does not matter, or a short sum, which is taken in order. Shape decides a long sum's order."""
    ops, x = monoid_ops(node.attrs["to_apply"]), node.operands[0]
    if ops is None or len(ops) > 1:
        return False
    (op,) = ops
    if op in (Op.MAXIMUM, Op.MINIMUM) or not x.dtype.is_float:
        return True
    return op is Op.ADD and x.dtype in (F32, F64) and x.op is not Op.MULTIPLY and not is_long_reduction(node)


def plan(entry: Computation, target: Target) -> Steps:
    return _Planner(entry, target).steps


class _Planner:
    def __init__(self, entry: Computation, target: Target) -> None:
        self.target, self.steps = target, Steps(target)
        arrays = [*entry.parameters, *entry.results]
        given = [View.whole(Block(FIRST_INPUT + i), x.dtype.itemsize, x.dims) for i, x in enumerate(arrays)]
        self.views = dict(zip(entry.parameters, given))
        outputs = list(zip(entry.results, given[len(entry.parameters) :]))
        self.wanted: dict[Node, View] = {}  # where a result had best be made
        for node, out in outputs:
            maker = node.operands[0] if node.op is Op.RESHAPE else node
            self.wanted[maker] = View.whole(out.block, out.itemsize, maker.dims)
        for node in entry.nodes[len(entry.parameters) :]:
            if node.op is not Op.TUPLE:
                self.views[node] = self.view_of(node, [self.views[x] for x in node.operands])
        for node, out in outputs:
            if self.views[node] != out:
                self.steps.copy(self.views[node], out)

    def view_of(self, node: Node, operands: list[View]) -> View:
        if node.op in (Op.BITCAST_CONVERT, Op.ARITHMETIC_FENCE) and node.dtype.bits >= 8:
            return operands[0]
        if node.op.elementwise:
            dtypes = (node.dtype, *[x.dtype for x in node.operands])
            kernel = vector_kernel(node.op, dtypes, node.attrs_key, self.target)
            return self.steps.map(kernel, operands, dtypes[0].itemsize, self.wanted.get(node))
        if node.op in STRIDED:
            return operands[0].moved_by(node)
        match node.op:
            case Op.CONSTANT:
                return self.steps.constant(node.attrs["value"])
            case Op.RESHAPE:
                view = operands[0].reshaped(node.dims)
                if view is None:
                    copy = self.result(node)
                    self.steps.copy(operands[0], View.whole(copy.block, copy.itemsize, operands[0].dims))
                return view or copy
            case Op.IOTA:
                return self.iota(node)
            case Op.REDUCE:
                return self.reduce(node, *operands)
        out = self.result(node)
        match node.op:
            case Op.CONCATENATE:
                self.concatenate(node, out, operands)
            case Op.PAD:
                self.pad(node, out, *operands)
            case Op.DYNAMIC_SLICE:
                offset = self.window_offset(node.operands[1:], operands[0], node.dims)
                self.indirect(TAKE, out, operands[0].window((), node.dims), offset.broadcast(node.dims))
            case Op.DYNAMIC_UPDATE_SLICE:
                old, update = operands[:2]
                offset = self.window_offset(node.operands[2:], out, update.dims)
                self.steps.copy(old, out)
                self.indirect(PUT, out.window((), update.dims), update, offset.broadcast(update.dims))
            case _:
                self.gather(node, out, *operands)
        return out

    def result(self, node: Node) -> View:
        return self.wanted.get(node) or self.steps.temporary(node.dtype.itemsize, node.dims)

    def iota(self, node: Node) -> View:
        axis = node.attrs["iota_dimension"]
        numbers = self.steps.temporary(S64.itemsize, (node.dims[axis],))
        self.steps.call(scalar_kernel(COUNT, S64), numbers)
        if not (node.dtype.is_integer and node.dtype.bits == 64):
            kernel = vector_kernel(Op.CONVERT, (node.dtype, S64), (), self.target)
            numbers = self.steps.map(kernel, [numbers], node.dtype.itemsize, None)
        return numbers.broadcast(node.dims, [axis])

    def concatenate(self, node: Node, out: View, parts: Sequence[View]) -> None:
        (axis,), starts = node.attrs["dimensions"], [0] * len(node.dims)
        for part in parts:
            self.steps.copy(part, out.window(starts, part.dims))
            starts[axis] += part.dims[axis]

    def pad(self, node: Node, out: View, x: View, value: View) -> None:
        """Negative padding drops elements."""
        self.steps.copy(value.broadcast(node.dims), out)
        lows, _, interiors = zip(*node.attrs["padding"])
        pitches = [interior + 1 for interior in interiors]
        firsts = [max(ceil_div(-low, pitch), 0) for low, pitch in zip(lows, pitches)]
        ends = [min(ceil_div(n - low, pitch), had) for n, low, pitch, had in zip(node.dims, lows, pitches, x.dims)]
        dims = tuple([max(end - first, 0) for first, end in zip(firsts, ends)])
        starts = [low + first * pitch for low, first, pitch in zip(lows, firsts, pitches)]
        self.steps.copy(x.window(firsts, dims), out.window(starts, dims, pitches))

    def reduce(self, node: Node, x: View, initial: View) -> View:
        """A sum starts from -0 and takes its initial value last, as `codegen.reductions` has it."""
        op, dtype = node.attrs["to_apply"].results[0].op, node.dtype
        is_sum = op is Op.ADD and dtype.is_float
        start = self.steps.constant(dtype.array_of(-0.0)) if is_sum else initial
        total = self.steps.copied(start.broadcast(node.dims))
        each = total.broadcast(x.dims, other_axes(len(x.dims), node.attrs["dimensions"]))
        kernel = scalar_kernel(op.text, dtype, dtype, dtype, cost=tuning.GENERIC_REDUCTION_COST)
        self.steps.call(kernel, each, each, x, keeps_order=is_sum)
        if is_sum:
            self.steps.call(kernel, total, initial.broadcast(node.dims), total)
        return total

    def gather(self, node: Node, out: View, source: View, indices: View) -> None:
        attrs, vector_axis = node.attrs, node.attrs["index_vector_dim"]
        batch_axes = other_axes(len(node.dims), attrs["offset_dims"])
        batch, strides = tuple([node.dims[d] for d in batch_axes]), [0] * len(node.dims)
        spanned = other_axes(len(source.dims), attrs["collapsed_slice_dims"], attrs["operand_batching_dims"])
        for ours, theirs in zip(attrs["offset_dims"], spanned):
            strides[ours] = source.strides[theirs]
        for theirs, d in zip(attrs["operand_batching_dims"], attrs["start_indices_batching_dims"]):
            strides[batch_axes[d - 1 if d > vector_axis else d]] = source.strides[theirs]
        across = [stride for d, stride in enumerate(indices.strides) if d != vector_axis]
        along = indices.strides[vector_axis] if vector_axis < len(indices.dims) else 0
        offsets = self.no_offsets(batch)
        for part, d in enumerate(attrs["start_index_map"]):
            starts, limit = (
                indices.strided(batch, across, part * along),
                source.dims[d] - max(attrs["slice_sizes"][d], 1),
            )
            offsets = self.advanced(offsets, starts, node.operands[1].dtype, limit, source.strides[d])
        self.indirect(TAKE, out, source.strided(node.dims, strides), offsets.broadcast(node.dims, batch_axes))

    def window_offset(self, starts: Sequence[Node], array: View, sizes: Dims) -> View:
        offset = self.no_offsets(())
        for start, n, size, stride in zip(starts, array.dims, sizes, array.strides):
            offset = self.advanced(offset, self.views[start], start.dtype, n - size, stride)
        return offset

    def no_offsets(self, dims: Dims) -> View:
        return self.steps.constant(np.zeros((), np.int64)).broadcast(dims)

    def advanced(self, offsets: View, starts: View, dtype: DType, limit: int, stride: int) -> View:
        """Offsets in bytes, moved along an axis by starts that are clamped to lie from 0 to `limit`."""
        if not limit:
            return offsets
        out, axis = self.steps.temporary(S64.itemsize, offsets.dims), np.array([limit, stride], np.int64)
        views = out, starts, offsets, self.steps.constant(axis).broadcast(out.dims)
        self.steps.call(scalar_kernel(OFFSET, S64, dtype, S64, S64), *views)
        return out

    def indirect(self, op: str, out: View, x: View, offsets: View) -> None:
        self.steps.call(scalar_kernel(op, bits_type(x), bits_type(x), S64), out, x, offsets)
