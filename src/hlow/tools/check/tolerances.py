"""Comparing two arrays, within a tolerance or within what rounding explains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlow.ir import DType
from hlow.ir.trees import Array, in_numpy_type, shape_of

_TOLERANCES = {DType.F32: 1e-4, DType.F64: 1e-9}
_TRIALS = 12  # runs with other roundings, at most


def describe_mismatch(wrong: Array, got: Array, wanted: Array) -> str | None:
    """Say how many elements are `wrong`, and show the first."""
    if not wrong.any():
        return None
    index = tuple(np.argwhere(wrong)[0].tolist())
    where = f"{wrong.sum()} of {wrong.size} elements differ; at {list(index)}, " if wrong.ndim else ""
    return f"{where}got {in_numpy_type(got)[index]!s}, expected {in_numpy_type(wanted)[index]!s}"


def further_than(got: Array, wanted: Array, allowed: Any) -> Array:
    """Where either part of a number is off by more than `allowed`. NaN matches NaN, and an infinity only itself."""
    if got.dtype.kind == "c":
        return np.asarray(further_than(got.real, wanted.real, allowed) | further_than(got.imag, wanted.imag, allowed))
    if not shape_of(got).dtype.is_float:
        return np.asarray(got != wanted)
    with np.errstate(all="ignore"):
        x, y = got.astype(np.float64), wanted.astype(np.float64)
        return np.asarray(~((x == y) | (np.isnan(x) & np.isnan(y)) | (np.isfinite(x - y) & (abs(x - y) <= allowed))))


def _allowance(wanted: Array, tolerance: float | None) -> Any:
    dtype = shape_of(wanted).dtype.real
    if not dtype.is_float:
        return 0
    # A sum that cancels is accurate only relative to its terms, for which the typical element stands in.
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(in_numpy_type(wanted)).astype(np.float64), posinf=0)
        relative = _TOLERANCES.get(dtype, 2 * float(dtype.finfo.eps)) if tolerance is None else tolerance
        return relative * np.maximum(sizes, np.median(sizes) if sizes.size else 0)


class Comparison:
    """One result from both devices, and the elements of it that are `wrong`."""

    def __init__(self, got: Array, wanted: Array, tolerance: float | None) -> None:
        self.got, self.wanted, self.allowed = got, wanted, _allowance(wanted, tolerance)
        self.wrong = further_than(got, wanted, self.allowed)

    def excuse(self, trial: Array) -> None:
        """Pass what agrees with another rounding of the result, or is off by no more than twice as much as that."""
        if trial.shape != self.wanted.shape:
            return
        deviation: Any = 0
        if shape_of(trial).dtype.real.is_float:
            with np.errstate(all="ignore"):
                deviation = np.nan_to_num(abs(in_numpy_type(trial) - in_numpy_type(self.wanted)), posinf=0).astype(
                    np.float64
                )
        is_beyond = further_than(self.got, self.wanted, self.allowed + 2 * deviation)
        self.wrong = np.asarray(self.wrong & is_beyond & further_than(self.got, trial, self.allowed))


def excuse_rounding(results: Sequence[Comparison], run_with_errors: Callable[[int], Sequence[Array]]) -> None:
    """`run_with_errors` takes a seed, and gives another rounding of each result."""
    for seed in range(_TRIALS):
        if any(each.wrong.any() for each in results):
            for each, trial in zip(results, run_with_errors(seed)):
                each.excuse(trial)
