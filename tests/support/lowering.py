"""Build a computation from a Python function, lower it with the expand and split passes, and interpret both."""

import numpy as np

from hlow.backends.cpu.passes.expanders import cpu_expanders
from hlow.backends.cpu.passes.fft_boundary import interleave_fft_boundaries
from hlow.decompositions import elementary
from hlow.decompositions.collectives import COLLECTIVES
from hlow.interpreter import evaluate
from hlow.ir import DType, Op, Shape, build
from hlow.llvm.target import Target
from hlow.passes.expanders import expand
from hlow.passes.expanders.split_complex import split_complex

TARGET = Target(triple="x86_64-unknown-linux-gnu", processor="x86-64", vector_bytes=16)
HARD_OPS = {
    *(Op.CLAMP, Op.MAP, Op.SCAN, Op.STOCHASTIC_CONVERT, Op.RNG, Op.RNG_BIT_GENERATOR),
    *(Op.BATCH_NORM_GRAD, Op.BATCH_NORM_INFERENCE, Op.BATCH_NORM_TRAINING, Op.REPLICA_ID, Op.PARTITION_ID),
    *elementary.FUNCTIONS,
    *COLLECTIVES,
}


def traced(function, *arrays):
    shapes = [Shape(DType.of(x.dtype), x.shape) for x in arrays]
    return build.trace("main", shapes, lambda *xs: build.elements(function(*xs)))


def nodes_of(entry):
    return [node for computation in entry.call_graph() for node in computation.nodes]


def expanded(entry, target=TARGET):
    return interleave_fft_boundaries(expand(entry, cpu_expanders(target)))


def lowered(entry):
    """The computation after both passes, checked to hold only what a back end takes."""
    entry = split_complex(expanded(entry))
    for node in nodes_of(entry):
        assert node.op not in HARD_OPS, node
        assert not any(shape.dtype.is_complex for shape in node.type.leaves()), node
        if node.op is Op.BITCAST_CONVERT:
            assert node.dtype.bits == node.operands[0].dtype.bits
        if node.op in (Op.DOT, Op.CONVOLUTION):
            assert node.operands[0].dtype is node.operands[1].dtype
    return entry


def as_memory(x):
    return np.stack([x.real, x.imag], -1) if np.iscomplexobj(x) else x


def run_lowered(function, *arrays):
    entry = traced(function, *arrays)
    results = evaluate(lowered(entry), [as_memory(x) for x in arrays])
    return [
        np.ascontiguousarray(x).view(shape.dtype.numpy).reshape(shape.dims)
        for x, shape in zip(results, entry.result_shape.leaves(), strict=True)
    ]


def check_lowering(function, *arrays, tolerance=0):
    """The passes must keep what the interpreter says that the function means."""
    wanted = evaluate(traced(function, *arrays), arrays)
    for got, want in zip(run_lowered(function, *arrays), wanted, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        wide = np.complex128 if np.iscomplexobj(want) else np.float64
        if tolerance:
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(*(x if x.dtype.kind in "biu" else x.astype(wide) for x in (got, want)))
