"""Comparing hlow's results with XLA's. Neither is the oracle, so where they differ the interpreter judges both."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat

from hlow.errors import HlowError
from hlow.ir.trees import Array, shape_of
from hlow.tools.check.tolerances import Comparison, describe_mismatch, excuse_rounding

AGREES, ROUNDING, DIFFERS = "agrees", "rounding", "differs"


def arbitrate(
    names: Sequence[str],
    ours: Sequence[Array],
    theirs: Sequence[Array],
    interpret: Callable[[int | None], Sequence[Array]],
    tolerance: float | None,
) -> tuple[str, str]:
    """A verdict, and the first difference. `interpret` runs with a seed's rounding errors, or given None with none."""
    for name, got, wanted in zip(names, ours, theirs, strict=True):
        if shape_of(got) != shape_of(wanted):
            return DIFFERS, f"{name}: got {shape_of(got)}, expected {shape_of(wanted)}"
    compared = dict(enumerate(map(Comparison, ours, theirs, repeat(tolerance))))
    wrong = {i: each for i, each in compared.items() if each.wrong.any()}
    if not wrong:
        return AGREES, ""
    first = min(wrong)
    difference = f"{names[first]}: {describe_mismatch(wrong[first].wrong, ours[first], theirs[first])}"
    if tolerance is not None:
        return DIFFERS, difference

    def disputed(seed: int | None) -> list[Array]:
        results = interpret(seed)
        if list(map(shape_of, results)) != list(map(shape_of, ours)):
            raise HlowError("it calls the callbacks less often")
        return [results[i] for i in wrong] * 2

    try:
        both = [side[i] for side in (ours, theirs) for i in wrong]
        judged = list(map(Comparison, both, disputed(None), repeat(None)))
        excuse_rounding(judged, disputed)
    except HlowError as error:
        return DIFFERS, f"{difference}; the interpreter cannot say if rounding explains it: {error.message}"
    sides = {"hlow": judged[: len(wrong)], "XLA": judged[len(wrong) :]}
    off = [side for side, results in sides.items() if any(each.wrong.any() for each in results)]
    if not off:
        return ROUNDING, difference
    return DIFFERS, f"{difference}; hlow's interpreter disagrees with {' and '.join(off)}"
