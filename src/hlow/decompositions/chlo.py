"""Decompositions of the elementwise CHLO ops that HLO lacks. In StableHLO: the pass ChloLegalizeToStablehlo."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlow.decompositions import special
from hlow.decompositions.casts import next_after
from hlow.decompositions.complex_arithmetic import Pair
from hlow.decompositions.complex_functions import arcsine_parts
from hlow.decompositions.floats import check_float, is_finite, is_inf, widened
from hlow.decompositions.linalg import conjugate
from hlow.ir import Node, Op, make
from hlow.ir.build import convert, select


def _parts(z: Node) -> Pair:
    return Pair(z.apply(Op.REAL), z.apply(Op.IMAG))


def atan(z: Node) -> Node:
    if not z.dtype.is_complex:
        return widened(lambda x: x.apply(Op.ATAN2, 1))(z)
    # atan(z) is -i atanh(iz). Both functions are odd and commute with conj, so the signs cancel.
    x, y = _parts(z)
    v, u = _parts(y.apply(Op.COMPLEX, x).apply(Op.ATANH))
    return u.apply(Op.COMPLEX, v)


def square(z: Node) -> Node:
    if not z.dtype.is_complex:
        return z * z
    x, y = _parts(z)
    # On a diagonal one factor is zero, and the other may overflow.
    real = select(is_finite(x) & abs(x).eq(abs(y)), 0, (x - y) * (x + y))
    return real.apply(Op.COMPLEX, 2 * (x * y))


def _classifier(test: Callable[[Node], Node]) -> Callable[[Node], Node]:
    def decomposition(x: Node) -> Node:
        check_float(x)
        return test(convert(x, x.dtype.accumulator))  # some narrow floats cannot spell an infinity

    return decomposition


DECOMPOSITIONS: dict[str, Callable[..., Node]] = {
    "_asin_acos_kernel": lambda z: make(Op.COMPLEX, *arcsine_parts(_parts(z))),
    "atan": atan,
    "bessel_i1e": special.bessel_i1e,
    "conj": conjugate,
    "digamma": special.digamma,
    "erf_inv": special.erf_inv,
    "erfc": special.erfc,
    "is_inf": _classifier(is_inf),
    "is_neg_inf": _classifier(lambda x: x.eq(-math.inf)),
    "is_pos_inf": _classifier(lambda x: x.eq(math.inf)),
    "lgamma": special.lgamma,
    "next_after": next_after,
    "polygamma": special.polygamma,
    "square": square,
    "zeta": special.zeta,
}
