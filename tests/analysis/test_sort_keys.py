import numpy as np
import pytest

from hlow.analysis.sort_keys import sort_keys
from hlow.interpreter import evaluate
from hlow.ir import Op, Shape, build
from hlow.ir.dtypes import F32


def keys_of(precedes):
    """Each key at the element (-3, -0), and whether it descends."""
    keys = sort_keys(build.trace("precedes", [Shape(F32)] * 4, precedes))
    element = [np.float32(-3), np.float32(-0.0)]
    return keys and [(str(evaluate(key.function, element)), key.is_descending) for key in keys]


def total(a, b, direction):
    return a.apply(Op.COMPARE, b, direction=direction, type="TOTALORDER")


@pytest.mark.parametrize(
    ("precedes", "expected"),
    [
        (lambda a, b, c, d: a < b, [("-3.0", False)]),
        (lambda a, b, c, d: b < a, [("-3.0", True)]),
        (lambda a, b, c, d: abs(b) + d > abs(a) + c, [("3.0", False)]),
        (lambda a, b, c, d: c > d, [("0.0", True)]),
        (lambda a, b, c, d: total(c, d, "GT"), [("-0.0", True)]),
        (lambda a, b, c, d: (a < b) | (a.eq(b) & (c > d)), [("-3.0", False), ("0.0", True)]),
        (lambda a, b, c, d: ((c < d) & b.eq(a)) | (a > b), [("-3.0", True), ("0.0", False)]),
    ],
)
def test_keys(precedes, expected):
    assert keys_of(precedes) == expected


@pytest.mark.parametrize(
    "precedes",
    [
        lambda a, b, c, d: a <= b,
        lambda a, b, c, d: a < d,
        lambda a, b, c, d: a < a,
        lambda a, b, c, d: a + 1 < b + 2,
        lambda a, b, c, d: a + d < b + c,
        lambda a, b, c, d: (a < b) | (c < d),
        lambda a, b, c, d: (a < b) | (c.eq(d) & (c < d)),
        lambda a, b, c, d: (a < b) | (a.eq(b) & (c <= d)),
        lambda a, b, c, d: total(a, b, "LT") | (a.eq(b) & (c < d)),
    ],
)
def test_near_misses(precedes):
    assert keys_of(precedes) is None
