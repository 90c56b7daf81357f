"""The CPU's own expanders, which leave the forms of ops that its kernels take."""

from __future__ import annotations

from functools import cache, partial

from hlow.backends.cpu import tuning
from hlow.ir import Node, Op, build
from hlow.ir.rewrite import Rules
from hlow.llvm.target import Target
from hlow.passes.expanders.dots import ragged_dot


@cache
def cpu_expanders(target: Target) -> Rules:
    """Each rule imports its decomposition, so that a program waits for only those that it needs."""
    rules = Rules()
    rules.on(Op.FFT)(partial(_fft, target))
    rules.on(Op.RAGGED_DOT)(as_grouped_gemm)
    rules.on(Op.REDUCE_WINDOW)(_window)
    rules.on(Op.SORT)(_sort)
    rules.on(Op.TRIANGULAR_SOLVE)(solve_from_the_right)
    return rules


def _fft(target: Target, node: Node) -> Node | None:
    from hlow.backends.cpu.passes.fft import expand_fft

    return expand_fft(target, node)


def _window(node: Node) -> Node | None:
    from hlow.backends.cpu.passes.windows import separate_window

    return separate_window(node)


def _sort(node: Node) -> Node | None:
    from hlow.backends.cpu.passes.sorts import sort_on_many_keys

    return sort_on_many_keys(node)


def as_grouped_gemm(node: Node) -> Node | None:
    """The kernel takes a ragged dot whose groups are each one range of rows, or one range of K."""
    x, y, sizes = node.operands
    (ragged,), batch, summed = (node.attrs[f"lhs_{role}_dims"] for role in ("ragged", "batch", "contracting"))
    has_several_ranges = ragged in summed and sizes.shape.rank > len(batch) + 1
    if ragged in batch or has_several_ranges or not all(each.shape.size for each in node.operands):
        return ragged_dot(node)
    if (x.dtype.is_float, x.dtype.is_integer) == (node.dtype.is_float, node.dtype.is_integer):
        return None
    return node.with_operands([build.convert(x, node.dtype), build.convert(y, node.dtype), sizes])


def solve_from_the_right(node: Node) -> Node | None:
    """The kernel for real numbers solves only from the right, and reads the triangle once for every few rows."""
    from hlow.ir.library_calls import call, transposed
    from hlow.passes.expanders.solvers import by_columns

    if node.dtype.is_complex:
        return None
    a, b, options = by_columns(node)
    left, lower, transpose = options["left"], options["lower"], options["transpose"]
    if left:
        b, transpose = transposed(b), not transpose
    if transpose and min(b.dims[-2:]) >= tuning.SOLVER_WORTH_TRANSPOSING:
        a, lower, transpose = transposed(a), not lower, False
    (x,) = call("triangular_solve", a, b, lower=lower, transpose=transpose, unit=options["unit"])
    return build.convert(x if left else transposed(x), node.dtype)
