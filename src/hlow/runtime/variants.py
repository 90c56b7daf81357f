"""Dispatch: a program is specialised and compiled for each device, and each set of symbolic sizes, that comes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

from hlow.backends.backend import Compiled
from hlow.errors import DeviceError
from hlow.ir import Shape
from hlow.ir.trees import shape_of
from hlow.runtime.devices import backend_of, choose_device, device_holding
from hlow.runtime.signature import ProgramSignature
from hlow.system.compiling import compiling

_MOST_VARIANTS = 256  # of a program with symbolic sizes; the oldest then goes


class Variants:
    def __init__(
        self,
        signature: ProgramSignature,
        is_symbolic: bool,
        device: str | None,
        load: Callable[[str, Sequence[Shape]], Compiled],
    ) -> None:
        """`load` gives the variant for a device and for the arguments' shapes."""
        self.signature, self.is_symbolic = signature, is_symbolic
        self.device, self._follows_arguments = choose_device(device), device is None
        self._load, self._backend = load, backend_of(self.device)
        self._compiled: dict[tuple[str, tuple[Shape, ...]], Compiled] = {}
        self._lock = threading.RLock()

    def call(self, /, *positional: Any, **named: Any) -> tuple[Any, ...]:
        try:
            return self._call(self.signature.bind(positional, named))
        except MemoryError as error:
            raise DeviceError(f"out of memory: {error}") from None

    def _call(self, values: Sequence[Any]) -> tuple[Any, ...]:
        device = (self._follows_arguments and device_holding(values)) or self.device
        backend = self._backend if device == self.device else backend_of(device)
        arguments = []
        for number, value in enumerate(values):
            array = backend.adopt(value, device)
            if array is None:
                array = self.signature.conform(number, value)
            else:
                self.signature.check(number, array.dtype, array.shape)
            arguments.append(array)
        return self.variant(device, shapes_of(arguments) if self.is_symbolic else ()).run(*arguments)

    def variant(self, device: str, shapes: tuple[Shape, ...]) -> Compiled:
        if found := self._compiled.get((device, shapes)):
            return found
        with compiling(), self._lock:
            if (device, shapes) not in self._compiled:
                if len(self._compiled) >= _MOST_VARIANTS:
                    del self._compiled[next(iter(self._compiled))]
                self._compiled[device, shapes] = self._load(device, shapes)
            return self._compiled[device, shapes]


def shapes_of(arrays: Sequence[Any]) -> tuple[Shape, ...]:
    return tuple(map(shape_of, arrays))
