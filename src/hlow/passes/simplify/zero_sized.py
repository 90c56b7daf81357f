"""Remove zero-sized arrays, so that no kernel is asked for one or reads one. In XLA: ZeroSizedHloElimination."""

from __future__ import annotations

import numpy as np

from hlow.ir import Node, Op, Shape, build, make
from hlow.ir.rewrite import Rules

rules = Rules()
_KEPT = (Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.LOOP, Op.SWITCH, Op.HOST_CALL)


def _nothing(shape: Shape) -> Node:
    return build.constant(np.empty(shape.dims, shape.dtype.numpy))


@rules.on(*(op for op in Op if op not in _KEPT))
def make_nothing(node: Node) -> Node | None:
    if isinstance(node.type, Shape):
        return None if node.type.size else _nothing(node.type)
    shapes = list(node.type.leaves())
    return None if any(shape.size for shape in shapes) else build.tuple_of(map(_nothing, shapes))


@rules.on(Op.REDUCE, Op.REDUCE_WINDOW)
def reduce_nothing(node: Node) -> Node | None:
    if node.operands[0].shape.size:
        return None
    initial = node.operands[len(node.operands) // 2 :]
    return build.tuple_unless_one([build.broadcast(x, shape.dims) for x, shape in zip(initial, node.type.leaves())])


@rules.on(Op.DOT, Op.CONVOLUTION)
def multiply_nothing(node: Node) -> Node | None:
    x, y = node.operands
    if x.shape.size and y.shape.size:
        return None
    if node.op is Op.DOT or not y.shape.size or not node.shape.size:
        return build.full(node.shape, 0)
    # Every window lies in the padding, whose zeros are still multiplied.
    dims, window = list(x.dims), []
    for d, w in zip(node.attrs["dim_labels"].input_spatial, node.attrs["window"]):
        dims[d] = w.low + w.high + (dims[d] and (dims[d] - 1) * w.base_dilation + 1)
        window.append(w._replace(low=0, high=0, base_dilation=1))
    zeros = build.full(y.shape.with_dims(dims), 0)
    return make(Op.CONVOLUTION, zeros, y, shape=node.shape, **{**node.attrs, "window": tuple(window)})


@rules.on(Op.CONCATENATE)
def drop_empty_parts(node: Node) -> Node | None:
    parts = [x for x in node.operands if x.shape.size]
    return build.concatenate(parts, node.attrs["dimensions"][0]) if len(parts) < len(node.operands) else None


@rules.on(Op.PAD)
def pad_nothing(node: Node) -> Node | None:
    x, value = node.operands
    return None if x.shape.size else build.broadcast(value, node.dims)


@rules.on(Op.DYNAMIC_UPDATE_SLICE)
def update_nothing(node: Node) -> Node | None:
    return None if node.operands[1].shape.size else node.operands[0]


@rules.on(Op.SCATTER)
def scatter_nothing(node: Node) -> Node | None:
    return None if node.operands[-1].shape.size else build.tuple_unless_one(node.operands[: len(node.operands) // 2])


@rules.on(Op.SELECT_AND_SCATTER)
def select_nothing(node: Node) -> Node | None:
    _, source, initial = node.operands
    return None if source.shape.size else build.broadcast(initial, node.dims)
