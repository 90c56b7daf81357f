"""Fit the polynomials of the special functions, and write them to src/hlow/decompositions/coefficients.py.

    python tools/fit_special_functions.py

Each is a least-squares fit of the relative error at Chebyshev nodes, of the least degree that is good to a fraction
of an ULP. Coefficients are rounded one at a time, lowest first, so that later ones make up for each rounding.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "src/hlow/decompositions/coefficients.py"
NODES = 96
TYPES = {"F32": np.float32, "F64": np.float64}
mp.mp.dps = 120


class Fit(NamedTuple):
    """`function` of t from `low` to `high`, for arguments below `limit`, to within `slack` times the usual error."""

    function: Callable[[mp.mpf], mp.mpf]
    low: float
    high: float
    centre: float
    limit: float
    slack: float = 1
    scale: float = 0  # if not 0, errors are relative to this, for a function that has a zero


def erfc_tail(t):
    """Of t = (x - 2) / (x + 3)."""
    x = (2 + 3 * t) / (1 - t)
    return x * mp.erfc(x) * mp.exp(x * x)


def erf_inv_over_x(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def i1e(x):
    return mp.besseli(1, x) * mp.exp(-x)


def stirling_rest(x):
    return x * (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2)


def digamma_rest(x):
    return x * x * (mp.log(x) - 1 / (2 * x) - mp.digamma(x))


DIGAMMA_ZERO = mp.findroot(mp.digamma, 1.46) - 1


def tables(name: str) -> dict[str, list[Fit]]:
    single = name == "F32"
    erfc_end = 10.5 if single else 27.5  # where it underflows
    tails = [(5, 16, 3)] if single else [(5, 14, 3), (14, 36.1, 5)]  # the last float below 1 gives the last w
    return {
        "ASIN": [Fit(lambda z: (mp.asin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, 0, 0.25, 0, 0.25, slack=16)],
        "ERFC": [
            Fit(lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1, 0, 1, 0.75, 1, scale=0.125),
            Fit(erfc_tail, -1 / 4, (erfc_end - 2) / (erfc_end + 3), 0, erfc_end),
        ],
        "ERF_INV": [
            Fit(erf_inv_over_x, 0, 5, 0 if single else 2, 5, slack=4 if single else 1),
            *(Fit(lambda t: erf_inv_over_x(t * t), a**0.5, b**0.5, c, b, 4 if single else 1) for a, b, c in tails),
        ],
        "BESSEL_I1E": [
            Fit(lambda x: i1e(x) / x, 0, 2.5, 1.25, 2.5),
            Fit(i1e, 2.5, 8, 5, 8),
            Fit(lambda t: i1e(1 / t) / mp.sqrt(t), 0, 1 / 8, 1 / 16, np.inf),
        ],
        "LGAMMA": [
            Fit(lambda t: mp.loggamma(1 + t) / t, -0.5, 0.5, 0, 1.25),
            Fit(lambda t: mp.loggamma(2 + t) / t, -0.75, 0.5, 0, 6.5),
            Fit(lambda z: stirling_rest(1 / mp.sqrt(z)), 0, 6.5**-2, 0, np.inf, slack=64),
        ],
        "DIGAMMA": [
            Fit(lambda t: mp.digamma(1 + t) / (t - DIGAMMA_ZERO), 0, 1, 0.5, 6),
            Fit(lambda z: digamma_rest(1 / mp.sqrt(z)), 0, 6**-2, 0, np.inf, slack=64),
        ],
    }


def least_squares(columns: list[list[mp.mpf]], wanted: list[mp.mpf]) -> list[mp.mpf]:
    gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
    return list(mp.lu_solve(gram, mp.matrix([mp.fdot(a, wanted) for a in columns])))


def fit(piece: Fit, dtype: type) -> list[np.floating]:
    middle, radius = mp.mpf(piece.low + piece.high) / 2, mp.mpf(piece.high - piece.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * i + 1) / (2 * NODES)) for i in range(NODES)]
    # Each column is a power divided by the function's size, which makes the errors relative.
    values = [piece.function(t) for t in nodes]
    columns = [[1 / mp.mpf(piece.scale or value) for value in values]]
    wanted = [value * weight for value, weight in zip(values, columns[0])]
    while True:
        exact = least_squares(columns, wanted)
        if (
            max(abs(mp.fdot(row, exact) - goal) for *row, goal in zip(*columns, wanted))
            < np.finfo(dtype).eps / 4 * piece.slack
        ):
            break
        columns.append([value * (t - piece.centre) for value, t in zip(columns[-1], nodes)])
    coefficients = []
    for i, column in enumerate(columns):
        coefficients.append(dtype(float(least_squares(columns[i:], wanted)[0])))
        wanted = [rest - float(coefficients[-1]) * value for rest, value in zip(wanted, column)]
    return coefficients


def wrapped(numbers: list, indent: int) -> str:
    text = " ".join(f"{number!s}," for number in numbers)
    return textwrap.fill(text, 120, initial_indent=" " * indent, subsequent_indent=" " * indent, break_on_hyphens=False)


def main() -> None:
    lines = [
        '"""Written by tools/fit_special_functions.py. Change that, not this."""\n',
        "from math import inf\n",
        "from hlow.ir.dtypes import F32, F64, DType",
        "from hlow.decompositions.floats import Piece\n",
        "# fmt: off",
    ]
    for table in tables("F32"):
        lines.append(f"{table}: dict[DType, tuple[Piece, ...]] = {{")
        for name, dtype in TYPES.items():
            lines.append(f"    {name}: (")
            for piece in tables(name)[table]:
                coefficients = fit(piece, dtype)
                print(f"{table} {name} below {piece.limit}: degree {len(coefficients) - 1}")
                lines += [f"        Piece({piece.limit}, {piece.centre}, (", wrapped(coefficients, 12), "        )),"]
            lines.append("    ),")
        lines.append("}")
    lines.append("# Where digamma(1 + t) is zero, as the sum of two floats.")
    lines.append(f"DIGAMMA_ZERO = {float(DIGAMMA_ZERO)}, {float(DIGAMMA_ZERO - float(DIGAMMA_ZERO))}")
    lines += ["# B(2k) / (2k)!, from k = 1.", "BERNOULLI = ("]
    lines += [wrapped([float(mp.bernoulli(2 * k) / mp.factorial(2 * k)) for k in range(1, 13)], 4), ")"]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
