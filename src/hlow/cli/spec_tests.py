"""StableHLO's own test files: programs whose check ops compare a value with the expected one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import hlow
from hlow.cli.output import show_verdict
from hlow.errors import ExecutionError, HlowError
from hlow.frontends.text import parse_tests, split_tests
from hlow.ir.trees import Array, shape_of
from hlow.tools.check.tolerances import describe_mismatch, further_than

_CHECK = re.compile(r'^[^/\n]*?[\s@"]check\.(?:expect_\w+|eq)\b|^[ \t]*check\.expect_', re.MULTILINE)
_SPLIT = re.compile(r"^[ \t]*// -----[ \t\r]*$", re.MULTILINE)  # not a longer rule, nor the banner of an IR dump


class _CheckFailed(Exception):
    pass


def is_test_file(text: str) -> bool:
    return any(hint in text and pattern.search(text) for hint, pattern in (("check.", _CHECK), ("// -----", _SPLIT)))


def run_files(files: Sequence[tuple[str, str]], run: Callable[[hlow.Module], object]) -> bool:
    """Run every test in these pairs of a text and its path, and say whether all passed."""
    passed = failed = 0
    with _checks_registered():
        for text, path in files:
            errors = list(_outcomes(text, path, run)) or [HlowError("there is no test in this file")]
            failures = [error for error in errors if error]
            for error in failures:
                show_verdict(str(error) if error.span else f"{path}: error: {error}")
            passes = len(errors) - len(failures)
            show_verdict(f"{'FAIL' if failures else 'ok'} {path}: {passes} of {len(errors)} passed")
            passed, failed = passed + passes, failed + len(failures)
    if len(files) > 1:
        show_verdict(f"{passed} passed, {failed} failed")
    return not failed


def _outcomes(text: str, path: str, run: Callable[[hlow.Module], object]) -> Iterator[HlowError | None]:
    for source, start in split_tests(text, path):
        try:
            for module in parse_tests(source, start):
                run(module)
                yield None
        except HlowError as error:
            cause = error.__cause__
            yield ExecutionError(f"the check failed: {cause}", error.span) if isinstance(cause, _CheckFailed) else error


# The defaults are those of StableHLO's reference interpreter, where a custom call's are looser than an op's.


def _unequal(got: Array, wanted: Array) -> Array:
    return further_than(got, wanted, 0)


def _not_almost_equal(got: Array, wanted: Array, tolerance: float = 0.001) -> Array:
    return further_than(got, wanted, tolerance)


def _not_close(got: Array, wanted: Array, min_ulp_difference: int = 0, max_ulp_difference: int = 3) -> Array:
    distance = _ulps_apart(got, wanted)
    return np.asarray((distance < min_ulp_difference) | (distance > max_ulp_difference))


def _ulps_apart(x: Array, y: Array) -> Any:
    dtype = shape_of(x).dtype
    if dtype.is_complex:
        return np.maximum(_ulps_apart(x.real, y.real), _ulps_apart(x.imag, y.imag))
    if not dtype.is_float:
        return abs(x.astype(object) - y.astype(object))
    sign = 1 << (dtype.bits - 1) if dtype.finfo.min < 0 else 1 << dtype.bits
    bits = [np.array(each).view(f"u{dtype.itemsize}").astype(object) for each in (x, y)]
    first, second = (np.where(each >= sign, np.asarray(sign - each, object), each) for each in bits)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(x) & np.isfinite(y)
    return np.where(finite, np.asarray(abs(first - second), np.float64), np.where(_unequal(x, y), np.inf, 0))


def _expect(find_wrong: Callable[..., Array], inputs: list[Array], outputs: list[Array], **attrs: Any) -> None:
    if len(inputs) != 2 or shape_of(inputs[0]) != shape_of(inputs[1]):
        raise _CheckFailed(f"expected two arrays of one shape, not {list(map(shape_of, inputs))}")
    wrong = find_wrong(*inputs, **attrs)
    if outputs:  # check.eq gives its verdict as a result, too
        outputs[0][...] = not wrong.any()
    if mismatch := describe_mismatch(wrong, *inputs):
        raise _CheckFailed(mismatch)


_CHECKS: dict[str, Callable[..., Array]] = {
    "check.eq": _unequal,
    "check.expect_eq": _unequal,
    "check.expect_almost_eq": _not_almost_equal,
    "check.expect_close": _not_close,
}


@contextmanager
def _checks_registered() -> Iterator[None]:
    for name, find_wrong in _CHECKS.items():
        hlow.register_custom_call(name, partial(_expect, find_wrong), convention="buffers")
    try:
        yield
    finally:
        for name in _CHECKS:
            hlow.register_custom_call(name, None)
