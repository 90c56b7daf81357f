"""Fit the polynomials of the math functions, and write them to src/hlow/codegen/math/coefficients.py.

    python tools/fit_polynomials.py

Each minimises the greatest relative error of the function that it serves, by Lawson's reweighted least squares.
Coefficients are rounded one at a time, lowest first, so that later ones make up for each rounding.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np

OUTPUT = Path(__file__).parent.parent / "src/hlow/codegen/math/coefficients.py"
NODES = 240
REWEIGHTINGS = 25
mp.mp.dps = 150


class Fit(NamedTuple):
    """A polynomial for `function` from `low` to `high`. An error in it, times `weight`, is the final relative error."""

    meaning: str
    function: Callable[[mp.mpf], mp.mpf]
    weight: Callable[[mp.mpf], mp.mpf]
    low: float
    high: float
    terms: int


def odd_series(meaning, function, leading, limit, terms):
    """function(x) = leading(x) + x^3 P(x^2)"""

    def rest(z):
        return (function(mp.sqrt(z)) - leading(mp.sqrt(z))) / z**1.5

    return Fit(meaning, rest, lambda z: z**1.5 / function(mp.sqrt(z)), 0, limit**2, terms)


def even_series(meaning, function, limit, terms):
    """function(x) = 1 + x^2 P(x^2)"""
    return Fit(
        meaning, lambda z: (function(mp.sqrt(z)) - 1) / z, lambda z: z / function(mp.sqrt(z)), 0, limit**2, terms
    )


def log_ratio(s):
    return 2 * mp.atanh(s)


def fits(is_f32: bool) -> dict[str, Fit]:
    def pick(f32, f64):
        return f32 if is_f32 else f64

    half_ln2, angle, ratio = 0.3466, pick(0.83, 0.7855), 0.1716
    return {
        "EXP": Fit(
            "exp(r) = 1 + r + r^2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.expm1(r),
            -half_ln2,
            half_ln2,
            pick(5, 10),
        ),
        "LOG": odd_series("log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)", log_ratio, lambda s: 2 * s, ratio, pick(3, 7)),
        "LOG_TAIL": Fit(
            "log((1 + s) / (1 - s)) = 2 s + 2/3 s^3 + s^5 P(s^2)",
            lambda z: (log_ratio(mp.sqrt(z)) - 2 * mp.sqrt(z) - 2 * z**1.5 / 3) / z**2.5,
            lambda z: z**2 / 2,
            0,
            ratio**2,
            pick(3, 7),
        ),
        "SIN": odd_series("sin(r) = r + r^3 P(r^2)", mp.sin, lambda r: r, angle, pick(3, 6)),
        "COS": even_series("cos(r) = 1 + r^2 P(r^2)", mp.cos, angle, pick(4, 6)),
        "COT": even_series("r cot(r) = 1 + r^2 P(r^2)", lambda r: r * mp.cot(r), angle, pick(4, 9)),
        "ATAN": odd_series("atan(t) = t + t^3 P(t^2)", mp.atan, lambda t: t, 1, pick(8, 20)),
        "CBRT": Fit("cbrt(w) = P(w), roughly", mp.cbrt, lambda w: 1 / mp.cbrt(w), 0.35, 2.83, 5),
        "ERF": Fit(
            "erf(x) = 1 - exp(-x - x P(x))",
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            lambda x: x * mp.erfc(x) / mp.erf(x),
            0,
            pick(4, 6),
            pick(9, 23),
        ),
    }


def least_squares(powers, targets, weights):
    """The combination of the rows of `powers`, which are successive powers of the nodes, nearest to the targets."""
    n = len(powers)
    first, last = ([w * p for w, p in zip(weights, row)] for row in (powers[0], powers[-1]))
    moments = [mp.fdot(first, row) for row in powers] + [mp.fdot(last, row) for row in powers[1:]]
    weighted = [w * y for w, y in zip(weights, targets)]
    gram = mp.matrix([moments[i : i + n] for i in range(n)])
    return list(mp.lu_solve(gram, [mp.fdot(weighted, row) for row in powers]))


def fitted(fit: Fit, dtype: type) -> tuple[list[float], float]:
    """The coefficients, lowest first, and the greatest error."""
    nodes = [fit.low + (fit.high - fit.low) * (1 - mp.cospi((i + mp.mpf(0.5)) / NODES)) / 2 for i in range(NODES)]
    powers = [[x**n for x in nodes] for n in range(fit.terms)]
    targets, scales = [fit.function(x) for x in nodes], [abs(fit.weight(x)) for x in nodes]
    weights = [scale**2 for scale in scales]
    for _ in range(REWEIGHTINGS):
        solution = least_squares(powers, targets, weights)
        errors = [abs(mp.fdot(solution, column) - y) * s for column, y, s in zip(zip(*powers), targets, scales)]
        worst = max(errors)
        weights = [weight * (error / worst + 0.01) for weight, error in zip(weights, errors)]
    coefficients = []
    for n in range(fit.terms):
        coefficients.append(float(dtype(least_squares(powers[n:], targets, weights)[0])))
        targets = [y - coefficients[-1] * power for y, power in zip(targets, powers[n])]
    return coefficients, float(max(abs(y) * scale for y, scale in zip(targets, scales)))


def main() -> None:
    lines = ['"""Minimax polynomials, lowest power first. Written by tools/fit_polynomials.py."""', ""]
    lines += ["from hlow.ir.dtypes import F32, F64", "", "# fmt: off"]
    for name, fit in fits(True).items():
        lines += [f"{name} = {{  # {fit.meaning}"]
        for label, dtype in ("F32", np.float32), ("F64", np.float64):
            coefficients, error = fitted(fits(dtype is np.float32)[name], dtype)
            print(f"{name} {label}: relative error {error / np.finfo(dtype).eps:.3g} epsilon")
            text = f"{label}: ({', '.join(str(dtype(c)) for c in coefficients)}),"
            lines += textwrap.wrap(text, 120, initial_indent=" " * 4, subsequent_indent=" " * 10)
        lines += ["}"]
    lines += ["", "# 2^1272 / (2 pi), in hexadecimal", "TURNS_PER_RADIAN = int("]
    with mp.workprec(1400):
        digits = f"{int(mp.ldexp(1 / (2 * mp.pi), 1272)):x}"
    lines += [f'    "{part}"' for part in textwrap.wrap(digits, 106)]
    lines[-1] += ", 16)"
    OUTPUT.write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
