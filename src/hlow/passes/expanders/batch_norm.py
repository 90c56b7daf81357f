"""Expanders for the batch-norm ops. Narrow floats work in f32 and round once. In XLA: BatchNormExpander."""

from __future__ import annotations

import math

from hlow.ir import Node, Op, build
from hlow.ir.shapes import other_axes


class _Batch:
    """An op's operands, widened, and the ways between its data and its per-feature statistics."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.axis, self.dims = node.attrs["feature_index"], node.operands[0].dims
        self.others = other_axes(len(self.dims), [self.axis])
        dtype = max((x.dtype.accumulator for x in node.operands), key=lambda each: each.bits)
        self.operands = [build.convert(x, dtype) for x in node.operands]

    def broadcast(self, statistic: Node) -> Node:
        return build.broadcast(statistic, self.dims, [self.axis])

    def sum(self, x: Node) -> Node:
        return build.reduce(Op.ADD, x, self.others)

    def averaged(self, total: Node) -> Node:
        return total / math.prod(self.dims[d] for d in self.others)

    def inverse_deviation(self, variance: Node) -> Node:
        return (variance + float(self.node.attrs["epsilon"])).apply(Op.RSQRT)

    def normalised(self, x: Node, scale: Node, offset: Node, mean: Node, variance: Node) -> Node:
        factor = scale * self.inverse_deviation(variance)
        return (x - self.broadcast(mean)) * self.broadcast(factor) + self.broadcast(offset)

    def result(self, *values: Node) -> Node:
        return build.tuple_unless_one([build.convert(x, out.dtype) for x, out in zip(values, self.node.type.leaves())])


def inference(node: Node) -> Node:
    batch = _Batch(node)
    return batch.result(batch.normalised(*batch.operands))


def training(node: Node) -> Node:
    batch = _Batch(node)
    x, scale, offset = batch.operands
    mean = batch.averaged(batch.sum(x))
    centred = x - batch.broadcast(mean)  # a second pass, since E[x²] - E[x]² cancels
    variance = batch.averaged(batch.sum(centred * centred))
    return batch.result(batch.normalised(x, scale, offset, mean, variance), mean, variance)


def grad(node: Node) -> Node:
    batch = _Batch(node)
    x, scale, mean, variance, gradient = batch.operands
    inverse = batch.inverse_deviation(variance)
    normal = (x - batch.broadcast(mean)) * batch.broadcast(inverse)
    of_scale, of_offset = batch.sum(gradient * normal), batch.sum(gradient)
    centred = gradient - batch.broadcast(batch.averaged(of_offset)) - normal * batch.broadcast(batch.averaged(of_scale))
    return batch.result(centred * batch.broadcast(scale * inverse), of_scale, of_offset)
