"""The constants of an FFT: twiddle factors, and for Bluestein's algorithm a chirp and its transform.

That algorithm serves for a length with a large prime factor. Between two products with the chirp, a transform is a
convolution, which may be done at any longer size.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hlow.backends.cpu import tuning
from hlow.indexing.rounding import prime_factors

Table = np.ndarray[Any, Any]


def roots(exponents: Table, n: int) -> Table:
    """Twiddle factors: powers of exp(-2 pi i / n). Quarter turns are taken out first, so that those are exact."""
    quarters = (8 * exponents + n) // (2 * n)
    found: Table = np.exp(-0.5j * np.pi / n * (4 * exponents - quarters * n))
    found *= np.array([1, -1j, -1, 1j])[quarters % 4]
    return found


def rough_part(n: int) -> int:
    """The product of the factors that are too large for a radix."""
    return math.prod(p for p in prime_factors(n) if p > tuning.FFT_LARGEST_RADIX)


def convolution_size(inputs: int, outputs: int) -> int:
    return min(odd << ((inputs + outputs - 2) // odd).bit_length() for odd in (1, 3, 5))


def chirp(n: int) -> Table:
    return roots(np.arange(n) ** 2 % (2 * n), 2 * n)


def response(chirp: Table, outputs: int) -> Table:
    """The transform of what is convolved with, to find the first so many results."""
    gap = np.zeros(convolution_size(len(chirp), outputs) - len(chirp) - outputs + 1)
    return np.fft.fft(np.concatenate([chirp[:outputs], gap, chirp[:0:-1]]).conj())


class Line:
    """How the kernel transforms along one axis: `n` numbers become `outputs`, by way of stages on `size` of them."""

    def __init__(self, length: int, *, is_real: bool) -> None:
        self.length = length
        self.is_odd_real = is_real and length % 2 == 1
        self.n = length // 2 if is_real and not self.is_odd_real else length  # two reals then make one complex number
        self.outputs = length // 2 + 1 if self.is_odd_real else self.n
        self.is_convolution = rough_part(self.n) > 1
        self.size = convolution_size(self.n, self.outputs) if self.is_convolution else self.n
        self.table_length = length + (self.n + 2 * self.size if self.is_convolution else 0)

    def table(self) -> Table:
        """The length's roots; then, for a convolution, the chirp, the scaled response and the size's roots."""
        parts = [roots(np.arange(self.length), self.length)]
        if self.is_convolution:
            signal = chirp(self.n)
            parts += [signal, response(signal, self.outputs) / self.size, roots(np.arange(self.size), self.size)]
        return np.concatenate(parts)


def lines_of(kind: str, lengths: tuple[int, ...]) -> list[Line]:
    return [Line(n, is_real=kind.endswith("RFFT") and i == len(lengths) - 1) for i, n in enumerate(lengths)]
