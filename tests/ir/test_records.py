import dataclasses

import pytest

from hlow.ir.records import dataclass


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
