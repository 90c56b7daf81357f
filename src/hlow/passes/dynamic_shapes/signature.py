"""How the caller of a program with dynamic shapes talks to its static form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlow.errors import ArgumentError, ExecutionError
from hlow.ir import Shape
from hlow.ir.records import dataclass


@dataclass(frozen=True)
class DynamicSignature:
    """The original program's arrays, each with its `dynamic` axes, and the message for each fault code from 1 up.

    After the original arguments, the static program takes an s32 size for each dynamic axis, in order. After the
    original results, it returns their sizes likewise, and then a fault code, which is 0 if all went well.
    """

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]
    faults: tuple[str, ...]

    def pad_arguments(self, arguments: Sequence[NDArray[Any]], names: Sequence[str] = ()) -> list[NDArray[Any]]:
        """The static program's arguments, from one array for each input."""
        padded, sizes = [], []
        for i, (x, shape) in enumerate(zip(arguments, self.inputs, strict=True)):
            if shape.dynamic:
                _check_fits(x, shape, (names[i] if names else "") or str(i))
                sizes += [np.array(x.shape[d], np.int32) for d in shape.dynamic]
                x, real = np.zeros(shape.dims, x.dtype), x
                x[tuple(map(slice, real.shape))] = real
            padded.append(x)
        return padded + sizes

    def crop_results(self, results: Sequence[Any]) -> tuple[Any, ...]:
        """The original program's results, from the static program's; or the error that it reported."""
        *sizes, fault = (int(np.asarray(x)) for x in results[len(self.outputs) :])
        if fault:
            raise ExecutionError(self.faults[fault - 1])
        remaining, cropped = iter(sizes), []
        for x, shape in zip(results, self.outputs):
            real = tuple(slice(next(remaining) if d in shape.dynamic else None) for d in range(shape.rank))
            cropped.append(np.asarray(x)[real].copy() if shape.dynamic else x)
        return tuple(cropped)


def _check_fits(x: NDArray[Any], shape: Shape, name: str) -> None:
    if x.dtype.name != shape.dtype.numpy.name or not shape.has_room_for(x.shape):
        raise ArgumentError(f"argument {name} must be {shape}, not {x.dtype.name}{list(x.shape)}")
