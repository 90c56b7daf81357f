"""The FFT expander: the four-step algorithm, Bluestein's, and real transforms. In XLA: FftThunk, which calls DUCC.

A CPU's kernel does many short transforms side by side, and every other transform is built from it here. The library
call "short_fft" takes an array and a table of twiddle factors, and transforms the middle axes of
[batch, *fft_length, stride]. A complex array is planar (two arrays) or interleaved.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hlow.backends.cpu import tuning
from hlow.backends.cpu.emitters.library_calls import fft_tables as tables
from hlow.decompositions.planar import Planar, untangled
from hlow.errors import UnsupportedError
from hlow.indexing.rounding import prime_factors
from hlow.ir import Dims, DType, Node, Op, Shape, TupleShape, build, make
from hlow.ir.library_calls import SHORT_FFT
from hlow.llvm.target import Target

_LONGEST = 1 << 28  # the tables are made while compiling, and take several times the memory of one line


def expand_fft(target: Target, node: Node) -> Node:
    (x,) = node.operands
    kind, lengths = node.attrs["fft_type"], node.attrs["fft_length"]
    if not x.shape.size or not node.shape.size:
        return build.full(node.shape, 0)
    for n in lengths:
        if n > _LONGEST or (2 * n > _LONGEST and prime_factors(n)[-1] > tuning.FFT_LARGEST_RADIX):
            limit = f"{_LONGEST}, or half of that with a prime factor over {tuning.FFT_LARGEST_RADIX}"
            raise UnsupportedError(f"a transform has length {n}; the limit on the CPU is {limit}", node.span)
    transforms = _Transforms(target, x.dtype.real)
    axes = range(x.shape.rank)[-len(lengths) :]
    if kind == "RFFT":
        z = transforms.real_over(x, axes)
    else:
        z = Planar(make(Op.REAL, x), make(Op.IMAG, x))
        z = transforms.over(z, axes[:-1] if kind == "IRFFT" else axes, "FFT" if kind == "FFT" else "IFFT")
    return transforms.inverse_real(z, lengths[-1]) if kind == "IRFFT" else make(Op.COMPLEX, z.real, z.imag)


def _rows_of_square(n: int) -> int:
    return max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)


def _reshaped(z: Planar[Node], dims: Dims) -> Planar[Node]:
    return z.map(lambda part: build.reshape(part, dims))


def _sliced(z: Planar[Node], start: int, limit: int) -> Planar[Node]:
    return z.map(lambda part: build.slice_along(part, 1, start, limit))


def _reversed(z: Planar[Node]) -> Planar[Node]:
    return z.map(lambda part: make(Op.REVERSE, part, dimensions=(1,)))


def _joined(x: Planar[Node], y: Planar[Node]) -> Planar[Node]:
    return Planar(build.concatenate([x.real, y.real], 1), build.concatenate([x.imag, y.imag], 1))


def _hartley(z: Planar[Node]) -> Node:
    """The Hartley transform of an odd number of reals, from half of their Fourier transform. It is its own inverse."""
    mirror = _reversed(_sliced(z, 1, z.real.dims[1]))
    return build.concatenate([z.real - z.imag, mirror.real + mirror.imag], 1)


class _Transforms:
    """Unless they say otherwise, these transform the middle axis of [outer, length, inner]."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.dtype = dtype
        self.lanes = target.lanes(dtype)
        # The kernel keeps two copies of both parts, a vector for each element.
        self.longest = tuning.FFT_MOST_SCRATCH_BYTES // (4 * self.lanes * dtype.itemsize)

    def over(self, z: Planar[Node], axes: range, kind: str) -> Planar[Node]:
        """The transform over neighbouring axes of any array: in one kernel, if that can do each."""
        dims, size = z.real.dims, z.real.shape.size
        lengths = dims[axes.start : axes.stop]
        if len(axes) > 1 and all(self.is_direct(n, size // n) for n in lengths):
            merged = math.prod(dims[: axes.start]), *lengths, math.prod(dims[axes.stop :])
            return _reshaped(Planar(*self.kernel(kind, lengths, merged, *_reshaped(z, merged))), dims)
        for axis in axes:
            z = self.along(z, axis, kind)
        return z

    def real_over(self, x: Node, axes: range) -> Planar[Node]:
        """The same for a real array's last axes."""
        *others, n = lengths = x.dims[axes.start :]
        rows, half = x.shape.size // n, n // 2 + 1
        if (
            others
            and self.is_direct(n, rows, is_real=True)
            and all(self.is_direct(m, rows * half // m) for m in others)
        ):
            dims = math.prod(x.dims[: axes.start]), *others, half, 1
            return _reshaped(Planar(*self.kernel("RFFT", lengths, dims, x)), (*x.dims[:-1], half))
        return self.over(self.real(x), axes[:-1], "FFT")

    def along(self, z: Planar[Node], axis: int, kind: str) -> Planar[Node]:
        """The transform along one axis of any array."""
        dims = z.real.dims
        merged = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
        return _reshaped(self.complex(_reshaped(z, merged), kind), dims)

    def complex(self, z: Planar[Node], kind: str = "FFT") -> Planar[Node]:
        outer, n, inner = dims = z.real.dims
        if n == 1:
            return z
        if self.is_direct(n, outer * inner):
            return Planar(*self.kernel(kind, (n,), dims, z.real, z.imag))
        rough = tables.rough_part(n)
        if rough == 1:
            return self.four_step(z, kind, _rows_of_square(n))
        # With the small factors taken out, the kernel may have room for Bluestein's algorithm.
        if self.is_direct(rough, outer * inner * n // rough):
            return self.four_step(z, kind, n // rough)
        return self.bluestein(z, kind, n)

    def is_direct(self, n: int, count: int, *, is_real: bool = False) -> bool:
        """Whether the kernel takes so many transforms of this length whole."""
        line = tables.Line(n, is_real=is_real)
        longest = self.longest * (tuning.FFT_ODD_REAL_ALLOWANCE if line.is_odd_real and not line.is_convolution else 1)
        return 1 < line.size <= (longest if 2 * count > self.lanes else tuning.FFT_SHORTEST_SPLIT - 1)

    def kernel(self, kind: str, lengths: Dims, dims: Dims, *parts: Node) -> list[Node]:
        values = np.concatenate([line.table() for line in tables.lines_of(kind, lengths)])
        table = build.constant(values.view(np.float64), self.dtype)
        shape = TupleShape((Shape(self.dtype, dims),) * (1 if kind == "IRFFT" else 2))
        attrs: dict[str, Any] = {"fft_type": kind, "fft_length": lengths, "batch": dims[0], "stride": dims[-1]}
        return build.elements(make(Op.LIBRARY_CALL, *parts, table, shape=shape, name=SHORT_FFT, **attrs))

    def table(self, values: np.ndarray[Any, Any], dims: Dims) -> Planar[Node]:
        """Constants along the axes that follow the first."""
        parts = (build.constant(part, self.dtype) for part in (values.real, values.imag))
        return Planar(*[build.broadcast(part, dims, range(1, 1 + values.ndim)) for part in parts])

    def four_step(self, z: Planar[Node], kind: str, rows: int) -> Planar[Node]:
        """See each sequence as a matrix: transform its columns, multiply by twiddles, transpose, and do so again."""
        outer, n, inner = z.real.dims
        dims = outer, rows, n // rows, inner
        roots = tables.roots(np.outer(np.arange(rows), np.arange(n // rows)), n)
        z = self.along(_reshaped(z, dims), 1, kind) * self.table(roots if kind == "FFT" else roots.conj(), dims)
        z = z.map(lambda part: build.transpose(part, (0, 2, 1, 3)))
        return _reshaped(self.along(z, 1, kind), (outer, n, inner))

    def bluestein(self, z: Planar[Node], kind: str, count: int) -> Planar[Node]:
        """The first `count` results, where the convolution is too long for the kernel."""
        outer, n, inner = dims = z.real.dims
        size = tables.convolution_size(n, count)
        chirp, scale = (tables.chirp(n), 1) if kind == "FFT" else (tables.chirp(n).conj(), 1 / n)
        z = z * self.table(chirp, dims)
        z = self.complex(z.map(lambda part: build.pad(part, 0, [(0, 0), (0, size - n), (0, 0)])))
        z = self.complex(z * self.table(tables.response(chirp, count) * scale, (outer, size, inner)), "IFFT")
        return _sliced(z, 0, count) * self.table(chirp[:count], (outer, count, inner))

    def real(self, x: Node) -> Planar[Node]:
        """The first half of the transform along the last axis of a real array."""
        *batch, n = x.dims
        outer, half = math.prod(batch), n // 2
        x, dims = build.reshape(x, (outer, n, 1)), (outer, half + 1, 1)
        if self.is_direct(n, outer, is_real=True):
            z = Planar(*self.kernel("RFFT", (n,), dims, x))
        elif n % 2:
            z = self.long_odd_real(x)
        else:
            z = self.complex(Planar(*[build.slice_along(x, 1, start, n, 2) for start in (0, 1)]))
            z = _joined(z, _sliced(z, 0, 1))
            roots = self.table(tables.roots(np.arange(half + 1), n), dims)
            z = untangled(z, _reversed(z), roots).map(lambda part: part * 0.5)
        return _reshaped(z, (*batch, half + 1))

    def long_odd_real(self, x: Node) -> Planar[Node]:
        """The four-step algorithm, on just those rows of the matrix that are not other rows' conjugates."""
        outer, n, _ = x.dims
        rough = tables.rough_part(n)
        rows = _rows_of_square(n) if rough == 1 else n // rough
        if rows == 1:
            z = Planar(x, x.filled(0))
            return self.bluestein(z, "FFT", n // 2 + 1) if rough > 1 else _sliced(self.complex(z), 0, n // 2 + 1)
        columns, kept = n // rows, rows // 2 + 1
        z = self.real(build.transpose(build.reshape(x, (outer, rows, columns)), (0, 2, 1)))
        z = self.complex(z * self.table(tables.roots(np.outer(np.arange(columns), np.arange(kept)), n), z.real.dims))
        mirror = z.map(lambda part: make(Op.REVERSE, build.slice_along(part, 2, 1, kept), dimensions=(1, 2)))
        whole = Planar(*[build.concatenate(parts, 2) for parts in zip(z, mirror.conjugate())])
        return _sliced(_reshaped(whole, (outer, n, 1)), 0, n // 2 + 1)

    def inverse_real(self, z: Planar[Node], n: int) -> Node:
        """The real array, `n` long in its last axis, whose transform begins with `z`."""
        batch, half = z.real.dims[:-1], n // 2
        outer = math.prod(batch)
        z = _reshaped(z, (outer, half + 1, 1))
        if self.is_direct(n, outer, is_real=True):
            return build.reshape(self.kernel("IRFFT", (n,), (outer, n, 1), z.real, z.imag)[0], (*batch, n))
        at = build.iota(z.real.dims, 1)
        z = Planar(z.real, build.select(at.eq(0) | (at * 2).eq(n), 0, z.imag))  # these are their own conjugates
        if n % 2:
            x = _hartley(self.long_odd_real(_hartley(z) * (1 / n)))
        else:
            roots = self.table(-tables.roots(np.arange(half), n).conj(), (outer, half, 1))
            z = untangled(_sliced(z, 0, half), _reversed(_sliced(z, 1, half + 1)), roots)
            pairs = self.complex(z.map(lambda part: part * 0.5), "IFFT")
            x = build.concatenate([pairs.real, pairs.imag], 2)
        return build.reshape(x, (*batch, n))
