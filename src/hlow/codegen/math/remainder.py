"""The exact remainder of two floats, with the sign of the dividend."""

from __future__ import annotations

import numpy as np

from hlow.codegen.math.basics import FORMATS, fused
from hlow.llvm.builder import kernel_of
from hlow.llvm.values import Value


def remainder(x: Value, y: Value) -> Value:
    """Long division, a float's worth of quotient at a time. What a rounded quotient leaves is always a float."""
    k = kernel_of(x)
    x, y = k.unify(x, y)
    divisor, leap = abs(y), 2.0 ** (FORMATS[x.dtype].bias - 1)
    rest = k.variable(k.select((abs(x) < np.inf) & (divisor > 0), abs(x), np.nan))
    with k.repeat() as leave_if:
        current, step = rest.get(), divisor
        goes_on = abs(current) >= divisor
        leave_if(~k.any(goes_on))
        for _ in range(2):  # so that the quotient does not overflow
            step = k.select(step * leap <= abs(current), step * leap, step)
        rest.set(k.select(goes_on, fused(-k.intrinsic("trunc", current / step), step, current), current))
    left = rest.get()
    return k.intrinsic("copysign", k.select(left < 0, left + divisor, left), x)
