"""Guards around cuFFT and cuSOLVER, which promise less than XLA's ops do; and the host's fall-back for a refusal."""

from __future__ import annotations

import math

from hlow.decompositions.linalg import conjugate
from hlow.ir import Computation, Node, Op, build, make
from hlow.ir.library_calls import as_pairs, from_pairs
from hlow.ir.rewrite import CONTROL_FLOW, rebuild


def suited_to_libraries(entry: Computation) -> Computation:
    """Make the operand of each inverse real transform symmetric, and restore what a batched Cholesky spoils."""
    return rebuild(entry, lambda old, node: _guarded(node) if _needs_guard(old) else node, into=CONTROL_FLOW)


def _needs_guard(node: Node) -> bool:
    if node.op is Op.FFT:
        return node.attrs["fft_type"] == "IRFFT" and node.shape.size > 0
    return node.op is Op.LIBRARY_CALL and node.attrs["name"] == "cholesky" and node.operands[0].dims[0] > 1


def _guarded(node: Node) -> Node:
    (x,) = node.operands
    if node.op is Op.FFT:
        return node.with_operands([_symmetric(x, node.attrs["fft_length"])])
    factor, info = build.elements(node)  # cuSOLVER's batched potrf uses the upper triangle as its workspace
    return build.tuple_of([build.select(build.iota(x.dims, 2) >= build.iota(x.dims, 1), factor, x), info])


def _symmetric(z: Node, lengths: tuple[int, ...]) -> Node:
    """The planes of frequency 0 and of the highest are their own mirror images in the spectrum of real numbers.

    XLA ignores whatever part of them is not. cuFFT's result is then undefined.
    """
    last = z.shape.rank - 1
    for frequency in [0] if lengths[-1] % 2 else [0, lengths[-1] // 2]:
        plane = mirror = build.slice_along(z, last, frequency, frequency + 1)
        for axis in range(last + 1 - len(lengths), last):
            rest = make(Op.REVERSE, build.slice_along(mirror, axis, 1, z.dims[axis]), dimensions=(axis,))
            mirror = build.concatenate([build.slice_along(mirror, axis, 0, 1), rest], axis)
        mirror = conjugate(mirror)
        real, imaginary = (make(part, plane) * 0.5 + make(part, mirror) * 0.5 for part in (Op.REAL, Op.IMAG))
        if len(lengths) == 1:
            real, imaginary = make(Op.REAL, plane), imaginary.filled(0)  # even if it was not finite
        plane = build.reshape(make(Op.COMPLEX, real, imaginary), z.dims[:-1])
        z = build.select(build.iota(z.dims, last).eq(frequency), build.broadcast(plane, z.dims, range(last)), z)
    return z


def as_program(call: Node) -> Computation:
    """A library call as a program that the CPU's back end can compile."""

    def transform(x: Node) -> list[Node]:
        kind, lengths = call.attrs["fft_type"], call.attrs["fft_length"]
        y = as_pairs(make(Op.FFT, x if kind == "RFFT" else from_pairs(x), fft_type=kind, fft_length=lengths))
        return [y * math.prod(lengths) if kind.startswith("I") else y]  # the call's inverse is not scaled

    def factorise(*operands: Node) -> list[Node]:
        return build.elements(call.with_operands(operands))

    name = call.attrs["name"]
    return build.trace(name, [x.shape for x in call.operands], transform if name == "fft" else factorise)
