"""Lowering affine expressions to code, and the variables in them that stand for emitted values or for lanes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from hlow.codegen.integers import unsigned
from hlow.indexing import MultiIndex
from hlow.indexing.algebra import ZERO, Atom, Clamp, Index, Nonlinear, Quotient, Var
from hlow.indexing.maps import Bound
from hlow.ir.dtypes import PRED, S32, DType
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Scope, Value


class EmittedVar(Var):
    """A variable whose value the kernel has."""

    __slots__ = ("value",)

    def __init__(self, value: Value, low: int, high: int) -> None:
        super().__init__(low, high, lanes=value.lanes)
        self.value = value


class Lane(Var):
    """A variable that has a fixed number in each lane."""

    __slots__ = ("numbers",)

    def __init__(self, numbers: np.ndarray[Any, Any]) -> None:
        super().__init__(int(numbers.min()), int(numbers.max()), lanes=len(numbers))
        self.numbers = numbers


def as_index(value: Value, low: int, high: int) -> Index:
    """An emitted integer that is known to lie from `low` to `high`."""
    return EmittedVar(value, low, high).index


@lru_cache(maxsize=1024)
def lane_indices(*sizes: int) -> MultiIndex:
    """A tile of these sizes laid over the lanes of one vector, row-major: each lane's index along each axis."""
    return tuple([Lane(numbers).index for numbers in np.indices(sizes).reshape(len(sizes), math.prod(sizes))])


@contextmanager
def counting(k: Kernel, start: int, stop: int) -> Iterator[Index]:
    """A loop whose counter is an index. One that runs once is no loop."""
    if stop - start == 1:
        yield Index.of(start)
    else:
        with k.loop(start, stop) as i:
            yield as_index(i, start, stop - 1)


@contextmanager
def between(k: Kernel, start: Value | int, stop: Value | int, limit: int) -> Iterator[Index]:
    """A loop whose ends are known only at run time; `stop` is at most `limit`."""
    with k.loop(start, stop) as i:
        yield as_index(i, 0, limit - 1)


@contextmanager
def loop_nest(k: Kernel, sizes: Iterable[int]) -> Iterator[MultiIndex]:
    """A loop over every index of an array of these sizes, the last axis innermost."""
    with ExitStack() as loops:
        yield tuple([loops.enter_context(counting(k, 0, size)) for size in sizes])


def lanes_of(*indices: Index | Atom) -> int:
    """How many lanes the indices vary over; 1 if they are uniform."""
    for index in indices:
        if index.lanes > 1:
            return index.lanes
    return 1


def scope_of(k: Kernel, *indices: Index | Atom) -> Scope:
    """The outermost scope that knows the indices."""
    return k.home(*[var.value for index in indices for var in index.variables if isinstance(var, EmittedVar)])


def lane_numbers(index: Index) -> tuple[int, ...] | None:
    """The index in each lane, if that is known while compiling."""
    return _in_each_lane(index) if _is_fixed_in_lanes(index) else None


@lru_cache(maxsize=1024)
def _in_each_lane(index: Index) -> tuple[int, ...]:
    return tuple(np.atleast_1d(index.evaluate(lambda lane: lane.numbers)).tolist())


def value_of(k: Kernel, index: Index, dtype: DType | None = None) -> Value:
    """Code for an index. Outer loops' terms are added first, so that their sum is hoisted."""
    dtype = dtype or _narrowest(k, index)
    value = k.known.get((index, dtype))
    if value is None or not value.scope.is_open:
        value = k.known[index, dtype] = _sum_of_terms(k, index, dtype)
    return value


def _sum_of_terms(k: Kernel, index: Index, dtype: DType) -> Value:
    fixed, rest = index.partition(_is_fixed_in_lanes) if index.lanes > 1 else (ZERO, index)
    terms = [_scaled(_atom_value(k, atom, dtype), factor) for atom, factor in rest.terms.items()]
    terms.sort(key=lambda term: (term.lanes, term.scope.depth))
    if fixed.terms:
        terms.append(k.vector(_in_each_lane(fixed + rest.offset), dtype))
    elif rest.offset or not terms:
        terms.append(k.constant(rest.offset, dtype))
    return reduce(operator.add, terms)


def _is_fixed_in_lanes(x: Index | Atom) -> bool:
    return all(isinstance(var, Lane) for var in x.variables)


def _narrowest(k: Kernel, index: Index) -> DType:
    """Twice as many 32-bit lanes fit in a register; a scalar gains nothing by being narrow."""
    return S32 if index.lanes > 1 and S32.min <= index.low and index.high <= S32.max else k.index_type


def _scaled(value: Value, factor: int) -> Value:
    return value if factor == 1 else value * factor


def _atom_value(k: Kernel, atom: Atom, dtype: DType) -> Value:
    if isinstance(atom, EmittedVar):
        return atom.value.cast(dtype)
    assert isinstance(atom, Nonlinear)
    if isinstance(atom, Clamp):
        x, (low, high) = value_of(k, atom.inner), atom.numbers
        x = k.max(x, low) if atom.inner.low < low else x
        return (k.min(x, high) if atom.inner.high > high else x).cast(dtype)
    # Unsigned division is cheaper, and floors: so first add enough whole divisors to make the index positive.
    (divisor,) = atom.numbers
    lift = max(0, -(atom.inner.low // divisor))
    x = unsigned(value_of(k, atom.inner + lift * divisor))
    if isinstance(atom, Quotient):
        quotient = (x // divisor).cast(dtype)
        return quotient - lift if lift else quotient
    return (x % divisor).cast(dtype)


def holds(k: Kernel, bounds: Sequence[Bound]) -> Value:
    """Whether all the bounds hold."""
    tests = []
    for index, low, high in [bound for bound in bounds if not bound.always]:
        if (numbers := lane_numbers(index)) is not None:
            tests.append(k.vector([low <= n <= high for n in numbers], PRED))
            continue
        x = value_of(k, index)
        if index.low < low:
            tests.append(x >= low)
        if index.high > high:
            tests.append(x <= high)
    return reduce(operator.and_, tests) if tests else k.constant(True, PRED)
