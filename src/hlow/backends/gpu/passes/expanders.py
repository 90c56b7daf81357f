"""The GPU's own expanders: FFTs become calls to cuFFT, ragged dots loops, and small solvers plain ops."""

from __future__ import annotations

import math

from hlow.backends.gpu.passes import small_solvers
from hlow.ir import Node, Op, Shape, TupleShape, build, make
from hlow.ir.library_calls import as_pairs, from_pairs
from hlow.ir.rewrite import Rules
from hlow.passes.expanders.dots import ragged_dot

GPU_EXPANDERS = Rules()
GPU_EXPANDERS.on(Op.RAGGED_DOT)(ragged_dot)
GPU_EXPANDERS.on(Op.LIBRARY_CALL)(small_solvers.expand)  # a CPU's own kernels compile sooner than these ops would


@GPU_EXPANDERS.on(Op.FFT)
def fft(node: Node) -> Node:
    """The library call "fft" takes [batch, *lengths], with complex numbers as pairs, and does not scale."""
    (x,), kind, lengths = node.operands, node.attrs["fft_type"], node.attrs["fft_length"]
    if not x.shape.size or not node.shape.size:
        return build.full(node.shape, 0)
    batch = math.prod(x.dims[: -len(lengths)])
    operand = as_pairs(build.reshape(x, (batch, *x.dims[-len(lengths) :])))
    pair = (2,) if node.dtype.is_complex else ()
    shape = Shape(x.dtype.real, (batch, *node.dims[-len(lengths) :], *pair))
    call = make(Op.LIBRARY_CALL, operand, shape=TupleShape((shape,)), name="fft", batch=batch, **node.attrs)
    result = build.element(call, 0)
    result = result * (1 / math.prod(lengths)) if kind.startswith("I") else result
    return build.reshape(from_pairs(result) if node.dtype.is_complex else result, node.dims)
