from __future__ import annotations

import dataclasses
import typing

import pytest

from hlow.ir.records import NamedTuple, dataclass


def classes(decorator):
    @decorator(frozen=True)
    class Value:
        x: int
        note: str = dataclasses.field(default="", compare=False)
        hidden: tuple = dataclasses.field(default_factory=tuple, repr=False)

    @decorator(frozen=True)
    class Derived(Value):
        def __repr__(self):
            return "its own"

    @decorator
    class Mutable:
        x: int

    @decorator(eq=False, kw_only=True)
    class Thing:
        x: int

    return Value, Derived, Mutable, Thing


@pytest.mark.parametrize("decorator", [dataclass, dataclasses.dataclass], ids=["ours", "standard"])
def test_it_makes_what_the_standard_decorator_does(decorator):
    value, derived, mutable, thing = classes(decorator)
    assert len({value(1, "a"), value(1, "b"), value(2), value(1, hidden=(1,)), derived(1)}) == 4
    assert dataclasses.replace(value(1), x=2) == value(2) != derived(2)
    assert repr(value(1)).endswith("Value(x=1, note='')") and repr(derived(1)) == "its own"
    assert mutable(1) == mutable(1) != mutable(2) and mutable.__hash__ is None
    assert len({thing(x=1), thing(x=1)}) == 2
    with pytest.raises(TypeError):
        thing(1)


@pytest.mark.parametrize("base", [NamedTuple, typing.NamedTuple], ids=["ours", "standard"])
def test_a_named_tuple_is_as_the_standard_one(base):
    class Pair(base):
        """Its own."""

        x: int
        y: int = 2

        @property
        def total(self):
            return self.x + self.y

    assert Pair(1) == (1, 2) and Pair(1)._replace(y=5).total == 6 and repr(Pair(1)) == "Pair(x=1, y=2)"
    assert (Pair.__doc__, Pair.__module__, Pair.__match_args__) == ("Its own.", __name__, ("x", "y"))
