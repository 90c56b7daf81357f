"""Indices as affine expressions, with floor division, remainder and clamp. In XLA: an IndexingMap's AffineExpr.

Each has a known range, and every operator uses that to simplify as it builds, so an index that is linear looks linear.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hlow.indexing.memo import memoised, memoised_by_terms
from hlow.ir.shapes import strides_of

_HASH_BITS = (1 << 28) - 1


class Atom:
    """A term that is not a sum. Its value is always from `low` to `high`, both included."""

    __slots__ = ("hash", "high", "lanes", "low")

    low: int
    high: int
    lanes: int  # of the vector that it varies over; 1 if it is uniform
    hash: int
    is_linear = False

    @property
    def variables(self) -> frozenset[Var]:
        raise NotImplementedError


class Var(Atom):
    """A loop counter, a lane number, or a number read from memory at an index that uses the variables `via`."""

    __slots__ = ("via",)
    is_linear = True

    def __init__(self, low: int, high: int, via: Iterable[Var] = (), lanes: int = 1) -> None:
        self.low, self.high, self.via, self.lanes = low, high, tuple(via), lanes
        self.hash = hash((id(self),)) & _HASH_BITS

    @property
    def variables(self) -> frozenset[Var]:
        return frozenset((self, *self.via))

    def __repr__(self) -> str:
        return f"v{id(self) % 9973}[{self.low}..{self.high}]"

    @property
    def index(self) -> Index:
        return _constant(self.low) if self.low == self.high else Index({self: 1})


class Nonlinear(Atom):
    """A function of one index and some whole numbers."""

    __slots__ = ("inner", "numbers")

    def __init__(self, inner: Index, numbers: tuple[int, ...], low: int, high: int) -> None:
        self.inner, self.numbers = inner, numbers
        self.low, self.high, self.lanes = low, high, inner.lanes
        self.hash = hash((type(self), inner.hash, numbers)) & _HASH_BITS

    @property
    def variables(self) -> frozenset[Var]:
        return self.inner.variables

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and self.numbers == other.numbers and self.inner == other.inner

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.inner}, {', '.join(map(str, self.numbers))})"

    def on(self, x: Any) -> Any:
        """This function of another index, or of an array of numbers."""
        raise NotImplementedError


class Quotient(Nonlinear):
    __slots__ = ()

    def on(self, x: Any) -> Any:
        return x // self.numbers[0]


class Remainder(Nonlinear):
    __slots__ = ("_quotient",)

    _quotient: Index

    @property
    def quotient(self) -> Index:
        """Of the same division. It is kept, since every reshape asks for it again."""
        if not hasattr(self, "_quotient"):
            self._quotient = self.inner // self.numbers[0]
        return self._quotient

    def on(self, x: Any) -> Any:
        return x % self.numbers[0]


class Clamp(Nonlinear):
    __slots__ = ()

    def on(self, x: Any) -> Any:
        return x.clamp(*self.numbers) if isinstance(x, Index) else np.clip(x, self.numbers[0], self.numbers[1])


class Index:
    """`offset` plus each atom of `terms` times its coefficient."""

    __slots__ = ("_variables", "hash", "high", "is_linear", "lanes", "low", "offset", "terms")

    def __init__(self, terms: dict[Atom, int], offset: int = 0) -> None:
        self.terms, self.offset = terms, offset
        low = high = mixed = offset
        lanes, is_linear = 1, True
        for atom, factor in terms.items():
            low += factor * (atom.low if factor > 0 else atom.high)
            high += factor * (atom.high if factor > 0 else atom.low)
            mixed += factor * atom.hash
            if atom.lanes > 1:
                lanes = atom.lanes
            if not atom.is_linear:
                is_linear = False
        self.low, self.high, self.lanes, self.is_linear, self.hash = low, high, lanes, is_linear, mixed
        self._variables: frozenset[Var] | None = None

    @staticmethod
    def of(value: Index | int) -> Index:
        return value if isinstance(value, Index) else _constant(value)

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*[atom.variables for atom in self.terms])
        return self._variables

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join([f"{factor}*{atom}" for atom, factor in self.terms.items()] + [str(self.offset)])

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return self._shifted(other) if other else self
        if not other.terms:
            return self + other.offset
        return _combination(((self, 1), (other, 1))) if self.terms else other + self.offset

    __radd__ = __add__

    def _shifted(self, by: int) -> Index:
        """It shares its terms with this one, and so what has been memoised of them."""
        if not self.terms:
            return _constant(self.offset + by)
        new = object.__new__(Index)
        new.offset, new.low, new.high, new.hash = self.offset + by, self.low + by, self.high + by, self.hash + by
        new.terms, new.lanes, new.is_linear, new._variables = self.terms, self.lanes, self.is_linear, self._variables
        return new

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return _combination(((self, factor),)) if self.terms else _constant(self.offset * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        if self.low // divisor == self.high // divisor:
            return _constant(self.low // divisor)
        return _divided([self], Index._quotient, divisor)

    def __mod__(self, divisor: int) -> Index:
        return self if self.low >= 0 and self.high < divisor else _divided([self], Index._remainder, divisor)

    def _quotient(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if rest.low // divisor == rest.high // divisor:
            return whole + rest.low // divisor
        if factored := rest.factored(divisor):
            common, coarse, _ = factored
            return whole + coarse // (divisor // common)
        match rest.only_atom:
            case Quotient(inner=inner, numbers=[earlier]):
                return whole + inner // (earlier * divisor)
            case Remainder(inner=inner, numbers=[period]) if period % divisor == 0:
                return whole + inner // divisor % (period // divisor)
        return whole + Index({Quotient(rest, (divisor,), rest.low // divisor, rest.high // divisor): 1})

    def _remainder(self, divisor: int) -> Index:
        rest = self._rest(divisor)
        if rest.low // divisor == rest.high // divisor:
            return rest - rest.low // divisor * divisor
        if factored := rest.factored(divisor):
            common, coarse, fine = factored
            return coarse % (divisor // common) * common + fine
        match rest.only_atom:
            case Remainder(inner=inner, numbers=[period]) if period % divisor == 0:
                return inner % divisor
        return Index({Remainder(rest, (divisor,), 0, divisor - 1): 1})

    def clamp(self, low: int, high: int) -> Index:
        if low <= self.low and self.high <= high:
            return self
        least, most = min(max(self.low, low), high), max(min(self.high, high), low)
        return _constant(least) if least == most else Index({Clamp(self, (low, high), least, most): 1})

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest` such that this is `whole * divisor + rest`."""
        whole = {atom: factor // divisor for atom, factor in self.terms.items() if factor % divisor == 0}
        if not whole:
            return _constant(self.offset // divisor), self + self.offset // divisor * -divisor
        return Index(whole, self.offset // divisor), self._rest(divisor)

    def _rest(self, divisor: int) -> Index:
        rest = {atom: factor for atom, factor in self.terms.items() if factor % divisor}
        if len(rest) == len(self.terms):
            return self + (self.offset % divisor - self.offset)
        return Index(rest, self.offset % divisor) if rest else _constant(self.offset % divisor)

    def factored(self, divisor: int) -> tuple[int, Index, Index] | None:
        """This as `common * coarse + fine`, where `common` divides `divisor` and `fine` is below `common`."""
        for common in sorted({math.gcd(factor, divisor) for factor in self.terms.values()} - {1}, reverse=True):
            coarse, fine = self._split(common)
            carry = fine.low // common
            if carry == fine.high // common:
                return common, coarse + carry, fine - carry * common
        return None

    @property
    def only_atom(self) -> Atom | None:
        """The atom that this index is, if it is just one."""
        if self.offset == 0 and len(self.terms) == 1:
            ((atom, factor),) = self.terms.items()
            return atom if factor == 1 else None
        return None

    def stride(self, var: Var) -> int | None:
        """How much this grows with each step of `var`, or None if that varies."""
        if var not in self.variables:
            return 0
        for atom in self.terms:
            if var in (atom.via if isinstance(atom, Var) else atom.variables):
                return None
        return self.terms[var]

    def partition(self, wanted: Callable[[Atom], bool]) -> tuple[Index, Index]:
        """The sum of the terms that are wanted, and the rest with the offset."""
        chosen = {atom: factor for atom, factor in self.terms.items() if wanted(atom)}
        if not chosen:
            return ZERO, self
        if len(chosen) == len(self.terms):
            return self + -self.offset, _constant(self.offset)
        return Index(chosen), Index({a: f for a, f in self.terms.items() if a not in chosen}, self.offset)

    def unclamped(self, wanted: Callable[[Clamp], bool] = lambda _: True) -> Index:
        """This index where some clamps have no effect; those under a division stay."""
        if self.is_linear:
            return self
        clamps = {atom: factor for atom, factor in self.terms.items() if isinstance(atom, Clamp) and wanted(atom)}
        if not clamps:
            return self
        changes = (atom.inner.unclamped(wanted) * factor - Index({atom: factor}) for atom, factor in clamps.items())
        return sum(changes, self)

    def operations(self) -> Iterable[Nonlinear]:
        """Every division, remainder and clamp in this index, however deep."""
        for atom in () if self.is_linear else self.terms:
            if isinstance(atom, Nonlinear):
                yield atom
                yield from atom.inner.operations()

    def evaluate(self, values: Mapping[Var, Any] | Callable[[Any], Any]) -> Any:
        """This index with a number, an array of numbers or another index in place of each variable."""
        value_of: Callable[[Any], Any] = values if callable(values) else values.__getitem__
        total: Any = self.offset
        for atom, factor in self.terms.items():
            term = atom.on(atom.inner.evaluate(value_of)) if isinstance(atom, Nonlinear) else value_of(atom)
            total = term * factor + total
        return total

    def substitute(self, replacements: Mapping[Var, Index]) -> Index:
        if self.variables.isdisjoint(replacements):
            return self
        return _recombined(self.evaluate(lambda var: replacements.get(var) or var.index))


_NO_TERMS: dict[Atom, int] = {}


@functools.lru_cache(maxsize=4096, typed=True)
def _constant(value: int) -> Index:
    return Index(_NO_TERMS, value)


ZERO = _constant(0)
MultiIndex = tuple[Index, ...]  # an index for each axis of an array


@memoised
def _divided(at: Sequence[Index], division: Callable[[Index, int], Index], divisor: int) -> Index:
    return division(at[0], divisor)


def _combination(parts: Iterable[tuple[Index, int]]) -> Index:
    terms: dict[Atom, int] = {}
    offset = 0
    for index, scale in parts:
        offset += _add_to(terms, index, scale)
    return Index(terms, offset)


def _add_to(terms: dict[Atom, int], index: Index, scale: int) -> int:
    """Add a multiple of an index's terms. Returns that of its offset."""
    for atom, factor in index.terms.items():
        if total := terms.get(atom, 0) + factor * scale:
            terms[atom] = total
        else:
            terms.pop(atom, None)
    return index.offset * scale


def _recombined(index: Index) -> Index:
    """Turn each `x // n * n + x % n` back into `x`."""
    if index.is_linear:
        return index
    terms, offset = index.terms, index.offset
    while atom := _with_its_quotient(terms):
        terms = dict(terms)
        factor = terms.pop(atom)
        offset += _add_to(terms, atom.inner, factor) + _add_to(terms, atom.quotient, -factor * atom.numbers[0])
    return index if terms is index.terms else Index(terms, offset)


def _with_its_quotient(terms: dict[Atom, int]) -> Remainder | None:
    for atom, factor in terms.items():
        if isinstance(atom, Remainder):
            for part, scale in atom.quotient.terms.items():
                if terms.get(part) != scale * factor * atom.numbers[0]:
                    break
            else:
                return atom
    return None


def linearize(at: Sequence[Index], dims: Sequence[int]) -> Index:
    """How many elements into a row-major array an index is."""
    if len(at) == 1:
        return at[0]
    offset = 0
    for index, size in zip(at, dims, strict=True):
        offset = offset * size + index.offset
    return _linearized_terms(at, tuple(dims)) + offset


@memoised_by_terms
def _linearized_terms(at: Sequence[Index], dims: Sequence[int]) -> Index:
    terms: dict[Atom, int] = {}
    for index, stride in zip(at, strides_of(dims)):
        _add_to(terms, index, stride)
    return _recombined(Index(terms)) if terms else ZERO


def delinearize(offset: Index, dims: Sequence[int]) -> MultiIndex:
    """The index of the element at an offset that lies within the array."""
    if not dims:
        return ()
    minor = []
    for size in reversed(dims[1:]):
        minor.append(offset % size if size > 1 else ZERO)
        offset //= max(size, 1)
    return (offset if dims[0] > 1 else ZERO, *reversed(minor))
