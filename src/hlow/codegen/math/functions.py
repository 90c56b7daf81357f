"""The math library's function for each op."""

from __future__ import annotations

from collections.abc import Callable

from hlow.codegen.math import exponentials, logarithms, powers, trigonometry
from hlow.codegen.math.remainder import remainder
from hlow.ir import Op
from hlow.llvm.values import Value

FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.EXPONENTIAL: exponentials.exp,
    Op.EXPONENTIAL_MINUS_ONE: exponentials.expm1,
    Op.LOGISTIC: exponentials.logistic,
    Op.TANH: exponentials.tanh,
    Op.ERF: exponentials.erf,
    Op.LOG: logarithms.log,
    Op.LOG_PLUS_ONE: logarithms.log1p,
    Op.POWER: powers.power,
    Op.RSQRT: powers.rsqrt,
    Op.CBRT: powers.cbrt,
    Op.SINE: trigonometry.sin,
    Op.COSINE: trigonometry.cos,
    Op.TAN: trigonometry.tan,
    Op.ATAN2: trigonometry.atan2,
    Op.REMAINDER: remainder,
}
