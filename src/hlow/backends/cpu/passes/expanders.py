"""The CPU's own expanders, which leave the forms of FFTs, windows, sorts and solves that its kernels take."""

from __future__ import annotations

from functools import cache, partial

from hlow.backends.cpu import tuning
from hlow.backends.cpu.passes.fft import expand_fft
from hlow.backends.cpu.passes.sorts import sort_on_many_keys
from hlow.backends.cpu.passes.windows import separate_window
from hlow.ir import Node, Op, build, library_calls
from hlow.ir.library_calls import transposed
from hlow.ir.rewrite import Rules
from hlow.llvm.target import Target
from hlow.passes.expanders.solvers import by_columns


@cache
def cpu_expanders(target: Target) -> Rules:
    rules = Rules()
    rules.on(Op.FFT)(partial(expand_fft, target))
    rules.on(Op.REDUCE_WINDOW)(separate_window)
    rules.on(Op.SORT)(sort_on_many_keys)
    rules.on(Op.TRIANGULAR_SOLVE)(solve_from_the_right)
    return rules


def solve_from_the_right(node: Node) -> Node | None:
    """The kernel for real numbers solves only from the right, and reads the triangle once for every few rows."""
    if node.dtype.is_complex:
        return None
    a, b, options = by_columns(node)
    left, lower, transpose = options["left"], options["lower"], options["transpose"]
    if left:
        b, transpose = transposed(b), not transpose
    if transpose and min(b.dims[-2:]) >= tuning.SOLVER_WORTH_TRANSPOSING:
        a, lower, transpose = transposed(a), not lower, False
    (x,) = library_calls.call("triangular_solve", a, b, lower=lower, transpose=transpose, unit=options["unit"])
    return build.convert(x if left else transposed(x), node.dtype)
