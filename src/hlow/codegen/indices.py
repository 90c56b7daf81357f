"""Lowering affine expressions to code, and the variables in them that stand for emitted values or for lanes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import numpy as np

from hlow.codegen.integers import unsigned
from hlow.indexing import MultiIndex
from hlow.indexing.algebra import Atom, Clamp, Index, Nonlinear, Quotient, Var
from hlow.indexing.maps import Bound
from hlow.ir.dtypes import PRED, S32, DType
from hlow.llvm.builder import Kernel
from hlow.llvm.values import Scope, Value


class EmittedVar(Var):
    """A variable whose value the kernel has."""

    __slots__ = ("value",)

    def __init__(self, value: Value, low: int, high: int) -> None:
        super().__init__(low, high)
        self.value = value


class Lane(Var):
    """A variable that has a fixed number in each lane."""

    __slots__ = ("numbers",)

    def __init__(self, numbers: np.ndarray[Any, Any]) -> None:
        super().__init__(int(numbers.min()), int(numbers.max()))
        self.numbers = numbers


def as_index(value: Value, low: int, high: int) -> Index:
    """An emitted integer that is known to lie from `low` to `high`."""
    return EmittedVar(value, low, high).index


def lane_indices(*sizes: int) -> list[Index]:
    """A tile of these sizes laid over the lanes of one vector, row-major: each lane's index along each axis."""
    return [Lane(numbers).index for numbers in np.indices(sizes).reshape(len(sizes), math.prod(sizes))]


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
        for var in index.variables:
            if isinstance(var, Lane):
                return len(var.numbers)
            if isinstance(var, EmittedVar) and var.value.lanes > 1:
                return var.value.lanes
    return 1


def scope_of(k: Kernel, *indices: Index | Atom) -> Scope:
    """The outermost scope that knows the indices."""
    return k.home(*[var.value for index in indices for var in index.variables if isinstance(var, EmittedVar)])


def lane_numbers(index: Index) -> np.ndarray[Any, Any] | None:
    """The index in each lane, if that is known while compiling."""
    if all(isinstance(var, Lane) for var in index.variables):
        return np.asarray(index.evaluate(lambda lane: lane.numbers))
    return None


def value_of(k: Kernel, index: Index, dtype: DType | None = None) -> Value:
    """Code for an index. Outer loops' terms are added first, so that their sum is hoisted."""
    dtype = dtype or _narrowest(k, index)
    fixed, rest = index.partition(lambda atom: all(isinstance(var, Lane) for var in atom.variables))
    terms = [_scaled(_atom_value(k, atom, dtype), factor) for atom, factor in rest.terms.items()]
    terms.sort(key=lambda term: (term.lanes, term.scope.depth))
    if fixed.terms:
        terms.append(k.vector(lane_numbers(fixed + rest.offset).tolist(), dtype))  # type: ignore[union-attr]
    elif rest.offset or not terms:
        terms.append(k.constant(rest.offset, dtype))
    return reduce(operator.add, terms)


def _narrowest(k: Kernel, index: Index) -> DType:
    """Twice as many 32-bit lanes fit in a register; a scalar gains nothing by being narrow."""
    return S32 if lanes_of(index) > 1 and S32.min <= index.low and index.high <= S32.max else k.index_type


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
            tests.append(k.vector(np.atleast_1d((low <= numbers) & (numbers <= high)), PRED))
            continue
        x = value_of(k, index)
        if index.low < low:
            tests.append(x >= low)
        if index.high > high:
            tests.append(x <= high)
    return reduce(operator.and_, tests) if tests else k.constant(True, PRED)
