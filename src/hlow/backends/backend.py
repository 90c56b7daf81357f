"""What the driver and the runtime ask of a kind of device. In XLA: Compiler, and PjRtClient."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hlow.ir.records import dataclass
from hlow.ir.trees import Array

if TYPE_CHECKING:  # a cache hit does without the compiler, which is slow to import
    from hlow.backends.code import Code
    from hlow.backends.compilation import Compilation

Runner = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class Compiled:
    # Takes checked arguments by position: each a contiguous, aligned NumPy array, or what `Backend.adopt` gave.
    run: Runner
    # Makes a function that does the common call quickly by itself, and hands any other to the function given.
    shortcut: Callable[[Runner], Runner] | None = None


class Backend(ABC):
    @abstractmethod
    def devices(self) -> list[str]:
        """The names of those that this machine has."""

    @abstractmethod
    def generate(self, compilation: Compilation) -> Code:
        """Run the pipeline for the compilation's device."""

    @abstractmethod
    def compile(self, compilation: Compilation) -> Compiled:
        """Run the pipeline, and load what it makes."""

    def put(self, array: Array, device: str) -> Any:
        """A copy, on the device, of a contiguous array."""
        return array.copy()

    def waiter(self, device: str) -> tuple[int, int] | None:
        """If the device queues its work: a C function that waits for it and then gives 0, and its argument."""
        return None

    def adopt(self, value: Any, device: str) -> Any:
        """A value that is in the device's own memory, as an array with a `dtype` and a `shape`; else None."""
        return None
