"""The FFT expander: the four-step algorithm, Bluestein's, and real transforms. In XLA: FftThunk, which calls DUCC.

A CPU's kernel does many short transforms side by side, and every other transform is built from it here. The library
call "short_fft" takes an array and a table of twiddle factors, and transforms the middle axis of
[batch, fft_length, stride]. A complex array is planar (two arrays) or interleaved.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hlow.backends.cpu import tuning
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
    z = transforms.real(x) if kind == "RFFT" else Planar(make(Op.REAL, x), make(Op.IMAG, x))
    for axis in axes[:-1] if kind.endswith("RFFT") else axes:
        z = transforms.along(z, axis, "IFFT" if kind.startswith("I") else "FFT")
    return transforms.inverse_real(z, lengths[-1]) if kind == "IRFFT" else make(Op.COMPLEX, z.real, z.imag)


def _roots(exponents: np.ndarray[Any, Any], n: int) -> np.ndarray[Any, Any]:
    """Twiddle factors: powers of exp(-2 pi i / n). Quarter turns are taken out first, so that those are exact."""
    quarters = (8 * exponents + n) // (2 * n)
    roots: np.ndarray[Any, Any] = np.exp(-0.5j * np.pi / n * (4 * exponents - quarters * n))
    roots *= np.array([1, -1j, -1, 1j])[quarters % 4]
    return roots


def _convolution_size(n: int) -> int:
    return min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5))


def _reshaped(z: Planar[Node], dims: Dims) -> Planar[Node]:
    return z.map(lambda part: build.reshape(part, dims))


def _sliced(z: Planar[Node], start: int, limit: int) -> Planar[Node]:
    return z.map(lambda part: build.slice_along(part, 1, start, limit))


def _reversed(z: Planar[Node]) -> Planar[Node]:
    return z.map(lambda part: make(Op.REVERSE, part, dimensions=(1,)))


def _joined(x: Planar[Node], y: Planar[Node]) -> Planar[Node]:
    return Planar(build.concatenate([x.real, y.real], 1), build.concatenate([x.imag, y.imag], 1))


class _Transforms:
    """Unless they say otherwise, these transform the middle axis of [outer, length, inner]."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.dtype = dtype
        self.lanes = target.lanes(dtype)
        # The kernel keeps two copies of both parts, a vector for each element.
        self.longest = tuning.FFT_MOST_SCRATCH_BYTES // (4 * self.lanes * dtype.itemsize)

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
            return Planar(*self.kernel(kind, n, dims, z.real, z.imag))
        rough = math.prod(p for p in prime_factors(n) if p > tuning.FFT_LARGEST_RADIX)
        if rough == 1:
            return self.four_step(z, kind, max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0))
        # With the small factors taken out, Bluestein's two transforms may each be one pass in place of three.
        is_split = not self.is_direct(_convolution_size(n), outer * inner)
        if is_split and self.is_direct(_convolution_size(rough), outer * inner * n // rough):
            return self.four_step(z, kind, n // rough)
        return self.bluestein(z, kind)

    def is_direct(self, n: int, count: int) -> bool:
        longest = self.longest if 2 * count > self.lanes else tuning.FFT_SHORTEST_SPLIT - 1
        return 1 < n <= longest and prime_factors(n)[-1] <= tuning.FFT_LARGEST_RADIX

    def kernel(self, kind: str, n: int, dims: Dims, *parts: Node) -> list[Node]:
        table = build.constant(_roots(np.arange(n), n).view(np.float64), self.dtype)
        shape = TupleShape((Shape(self.dtype, dims),) * (1 if kind == "IRFFT" else 2))
        attrs: dict[str, Any] = {"fft_type": kind, "fft_length": (n,), "batch": dims[0], "stride": dims[2]}
        return build.elements(make(Op.LIBRARY_CALL, *parts, table, shape=shape, name=SHORT_FFT, **attrs))

    def table(self, values: np.ndarray[Any, Any], dims: Dims) -> Planar[Node]:
        """Constants along the axes that follow the first."""
        parts = (build.constant(part, self.dtype) for part in (values.real, values.imag))
        return Planar(*[build.broadcast(part, dims, range(1, 1 + values.ndim)) for part in parts])

    def four_step(self, z: Planar[Node], kind: str, rows: int) -> Planar[Node]:
        """See each sequence as a matrix: transform its columns, multiply by twiddles, transpose, and do so again."""
        outer, n, inner = z.real.dims
        dims = outer, rows, n // rows, inner
        roots = _roots(np.outer(np.arange(rows), np.arange(n // rows)), n)
        z = self.along(_reshaped(z, dims), 1, kind) * self.table(roots if kind == "FFT" else roots.conj(), dims)
        z = z.map(lambda part: build.transpose(part, (0, 2, 1, 3)))
        return _reshaped(self.along(z, 1, kind), (outer, n, inner))

    def bluestein(self, z: Planar[Node], kind: str) -> Planar[Node]:
        """Bluestein's algorithm: between two products with a chirp, a transform is a convolution of any longer size."""
        outer, n, inner = dims = z.real.dims
        size = _convolution_size(n)
        chirp = _roots(np.arange(n) ** 2 % (2 * n), 2 * n)
        chirp, scale = (chirp, 1) if kind == "FFT" else (chirp.conj(), 1 / n)
        response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()) * scale
        chirps = self.table(chirp, dims)
        z = self.complex((z * chirps).map(lambda part: build.pad(part, 0, [(0, 0), (0, size - n), (0, 0)])))
        z = self.complex(z * self.table(response, (outer, size, inner)), "IFFT")
        return _sliced(z, 0, n) * chirps

    def real(self, x: Node) -> Planar[Node]:
        """The first half of the transform along the last axis of a real array."""
        *batch, n = x.dims
        outer, half = math.prod(batch), n // 2
        x, dims = build.reshape(x, (outer, n, 1)), (outer, half + 1, 1)
        if n % 2:
            z = _sliced(self.complex(Planar(x, x.filled(0))), 0, half + 1)
        elif self.is_direct(half, outer):
            z = Planar(*self.kernel("RFFT", n, dims, x))
        else:
            z = self.complex(Planar(*[build.slice_along(x, 1, start, n, 2) for start in (0, 1)]))
            z = _joined(z, _sliced(z, 0, 1))
            roots = self.table(_roots(np.arange(half + 1), n), dims)
            z = untangled(z, _reversed(z), roots).map(lambda part: part * 0.5)
        return _reshaped(z, (*batch, half + 1))

    def inverse_real(self, z: Planar[Node], n: int) -> Node:
        """The real array, `n` long in its last axis, whose transform begins with `z`."""
        batch, half = z.real.dims[:-1], n // 2
        outer = math.prod(batch)
        z = _reshaped(z, (outer, half + 1, 1))
        if n % 2 == 0 and self.is_direct(half, outer):
            return build.reshape(self.kernel("IRFFT", n, (outer, n, 1), z.real, z.imag)[0], (*batch, n))
        at = build.iota(z.real.dims, 1)
        z = Planar(z.real, build.select(at.eq(0) | (at * 2).eq(n), 0, z.imag))  # these are their own conjugates
        if n % 2:
            x = self.complex(_joined(z, _reversed(_sliced(z, 1, half + 1)).conjugate()), "IFFT").real
        else:
            roots = self.table(-_roots(np.arange(half), n).conj(), (outer, half, 1))
            z = untangled(_sliced(z, 0, half), _reversed(_sliced(z, 1, half + 1)), roots)
            pairs = self.complex(z.map(lambda part: part * 0.5), "IFFT")
            x = build.concatenate([pairs.real, pairs.imag], 2)
        return build.reshape(x, (*batch, n))
