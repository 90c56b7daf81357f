"""Loop analysis: splitting and collapsing axes, where to peel them, and the cost of vectorising each.

All of it is read off the indices of the loads and stores.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise

from hlow.analysis.accesses import Accesses, ReductionVar, loop_index, repeats
from hlow.backends.cpu import tuning
from hlow.indexing import Index, MultiIndex, Var
from hlow.indexing.algebra import Clamp, Quotient
from hlow.indexing.rounding import ceil_div
from hlow.ir import Computation, Dims, Op
from hlow.llvm.target import Target


def variables(at: MultiIndex) -> list[Var]:
    """The variable of each axis of a fresh index, none of whose axes has size 1."""
    return [next(iter(index.variables)) for index in at]


def refine(dims: Sequence[int], indices_at: Callable[[MultiIndex, Dims], Sequence[Index]]) -> Dims:
    """Other sizes for the same loop order, that make the indices as simple as they can be.

    An axis that is divided by a factor of its size becomes two, so the division goes away. Two neighbours that every
    index steps through as one collapse into one, which makes a longer vector loop.
    """
    sizes = tuple(n for n in dims if n > 1)
    if not sizes:
        return sizes
    for attempt in range(tuning.LOOP_MOST_SPLITS + 1):
        at = loop_index(sizes)
        indices, loops = list(dict.fromkeys(indices_at(at, sizes))), variables(at)
        split = _split(indices, loops) if attempt < tuning.LOOP_MOST_SPLITS else None
        if split is None:
            break
        d, inner = split
        sizes = (*sizes[:d], sizes[d] // inner, inner, *sizes[d + 1 :])
    merged = [sizes[0]]
    for outer, inner_loop, size in zip(loops, loops[1:], sizes[1:]):
        if all(_step_as_one(index, outer, inner_loop, size) for index in indices):
            merged[-1] *= size
        else:
            merged.append(size)
    return tuple(merged)


def _split(indices: Sequence[Index], loops: Sequence[Var]) -> tuple[int, int] | None:
    for index in indices:
        for operation in index.operations():
            if isinstance(operation, Clamp):
                continue
            for d, var in enumerate(loops):
                step, divisor = operation.inner.unclamped().terms.get(var, 0), operation.numbers[0]
                if step > 0 and divisor % step == 0:
                    inner = divisor // step
                    if 1 < inner <= var.high and (var.high + 1) % inner == 0:
                        return d, inner
    return None


def _step_as_one(index: Index, outer: Var, inner: Var, size: int) -> bool:
    stride = index.stride(inner)
    return stride is not None and index.stride(outer) == stride * size


def cuts(found: Accesses, var: Var) -> list[int]:
    """Loop peeling: where along an axis a pad or a concatenation changes source. Between cuts no lane needs a test."""
    limits = [(bound.value, bound.low, bound.high) for bound in found.bounds]
    clamps = [x for offset in found.offsets for x in offset.operations() if isinstance(x, Clamp)]
    limits += [(x.inner, x.numbers[0], x.numbers[1]) for x in clamps]
    points = set()
    for clamped, low, high in set(limits):
        index = clamped.unclamped()
        if _follows(index, var) and (step := index.stride(var)):
            rest = index - var.index * step  # within a window, the cuts bound the range where all taps are inside
            edges = (low - rest.low, high + 1 - rest.high) if step > 0 else (rest.high - high, rest.low + 1 - low)
            points |= {ceil_div(edge, abs(step)) for edge in edges}
    inside = sorted(point for point in points if 0 < point <= var.high)
    return inside if len(inside) < tuning.LOOP_MOST_PEELED_PIECES else []


def _follows(index: Index, var: Var) -> bool:
    """Whether an index depends on this loop, and on no other but for the steps of a window."""
    return var in index.variables and all(x is var or isinstance(x, ReductionVar) for x in index.variables)


def register_lanes(fusion: Computation, target: Target) -> int:
    """Lanes that fill a register with the widest type that the kernel computes in."""
    computed = [x.operands[0] if x.op in (Op.COMPARE, Op.IS_FINITE) else x for x in fusion.nodes if x.op.elementwise]
    sizes = [node.dtype.accumulator.itemsize for node in computed if node.dims]
    sizes += [result.dtype.itemsize for result in fusion.results]
    sizes += [shape.dtype.itemsize for node in fusion.nodes if node.op is Op.REDUCE for shape in node.type.leaves()]
    return max(1, target.vector_bytes // max(sizes))


def stride_along(index: Index, var: Var, is_cut: bool) -> int | None:
    """As `Index.stride`, but seeing through the clamps that peeling the loop will remove."""
    return (index.unclamped(lambda clamp: _follows(clamp.inner, var)) if is_cut else index).stride(var)


def period_of(offset: Index, var: Var, lanes: int) -> int:
    """If neighbouring lanes share elements, as under interior padding, the lanes after which that repeats; else 0."""
    if offset.is_linear:
        return 0
    atoms = [atom for atom in offset.unclamped().terms if var in atom.variables]
    match atoms:
        case [Quotient(inner=inner, numbers=[divisor])] if inner.terms == {var: 1}:
            period = math.lcm(lanes, divisor)
            return period if period <= min(var.high, tuning.LOOP_LONGEST_PERIOD * lanes) else 0
    return 0


def _spacing(offset: Index, var: Var, lanes: int) -> int:
    """A stride that costs as much as a dilated access, if this is one."""
    if not period_of(offset, var, lanes):
        return 0
    return next(max(2, abs(n) // 2) for atom, n in offset.unclamped().terms.items() if var in atom.variables)


@cache
def access_cost(stride: int | None, lanes: int) -> float:
    """Instructions for one vector load or store."""
    if stride is None:
        return 2.0 * lanes
    return 1.0 if stride in (0, 1) else min(2.0 * abs(stride), 1.5 * lanes)


def vector_cost(found: Accesses, stores: Iterable[Index], var: Var, lanes: int) -> float:
    """Instructions for each element, if this axis is vectorised."""
    size = var.high + 1
    edges = [0, *cuts(found, var), size] if size > lanes else [0, size]
    vectors = sum(math.ceil((stop - start) / lanes) for start, stop in pairwise(edges))
    memory = 0.0
    for offset, count in (found.offsets + Counter(stores)).items():
        stride = _spacing(offset, var, lanes) or stride_along(offset, var, len(edges) > 2 or size <= lanes)
        memory += access_cost(stride, min(lanes, size)) * repeats([offset]) * count
    return (memory + found.work + 1) * vectors / size
