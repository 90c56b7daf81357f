"""The thin interface between the executor and a device. In XLA: StreamExecutor and Stream.

Work is queued, and runs in the order that it was queued.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import numpy as np

from hlow.backends.gpu.descriptions import ProblemDescription
from hlow.backends.gpu.dialects.thread import ALIGNMENT, Thread
from hlow.backends.gpu.emitters.signature import KernelSignature
from hlow.backends.gpu.runtime.commands import Command, Work
from hlow.backends.gpu.targets import Gpu
from hlow.errors import HlowError, Span
from hlow.indexing.rounding import round_up
from hlow.ir import Node

HostArray = np.ndarray[Any, Any]
Function = Callable[[Sequence[int], Sequence[int]], None]  # launches a kernel on its buffers' addresses and numbers

_QUIETLY = suppress(HlowError)  # after a kernel's fault every call fails, and that has been reported


class PtxKernel(NamedTuple):
    """A user's own kernel, and how to launch it."""

    text: str
    name: str
    grid: Sequence[int]
    block: Sequence[int]
    shared_bytes: int
    span: Span | None


class LibraryKernel(NamedTuple):
    work: Work  # its last address is the workspace's
    workspace_bytes: int = 0
    is_capturable: bool = True  # whether a graph may hold it


class Driver(ABC):
    """One device. But for `library_kernel` and `accepts`, every other method is called within `current()`."""

    name: str
    target: Gpu
    dialect: type[Thread]
    dlpack_device: tuple[int, int]
    stream: int  # the queue's handle; 0 where work is done at once

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Make this the calling thread's device for a while."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None:
        """Reuse the memory once the work that is queued has run."""

    @abstractmethod
    def upload(self, destination: int, source: HostArray) -> None:
        """Copy a contiguous array, which the caller may change as soon as this returns."""

    @abstractmethod
    def download(self, destination: HostArray, source: int) -> None:
        """Copy into a contiguous array, and wait."""

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def zero(self, destination: int, nbytes: int) -> None: ...

    @abstractmethod
    def fill(self, destination: int, words: int, pattern: int) -> None: ...

    @abstractmethod
    def load(self, text: str, kernels: Sequence[KernelSignature]) -> list[Function]:
        """Compile LLVM text. The code lives as long as any of the functions."""

    @abstractmethod
    def load_ptx(self, kernel: PtxKernel) -> Function: ...

    @abstractmethod
    def library_kernel(self, node: Node) -> LibraryKernel | None:
        """An FFT, a factorisation, or a GEMM or convolution that it `accepts`; None if no library can do it."""

    @abstractmethod
    def accepts(self, description: ProblemDescription) -> bool:
        """Whether a library can compute a GEMM or a convolution."""

    def reaches(self, address: int) -> bool:
        """Whether kernels can read the memory at an address."""
        return True

    def with_command_buffers(self, commands: Sequence[Command], bases: int) -> Sequence[Command]:
        """The same commands, with as many as possible in command buffers, which the device runs by itself."""
        return commands

    def named(self, work: Work, name: str) -> Work:
        """The same work, marked for a profiler if one is watching."""
        return work

    @abstractmethod
    def wait(self) -> None:
        """Return when all the work that is queued has run."""

    def waiter(self) -> tuple[int, int] | None:
        """If work is queued at all, `wait` for machine code: a C function's address, and its argument."""
        return None

    @abstractmethod
    def precede(self, stream: int) -> None:
        """Make another stream's later work wait for the work that is queued here."""

    @abstractmethod
    def follow(self, stream: int) -> None:
        """Make later work wait for the work that is queued on another stream."""

    @abstractmethod
    def hold(self, owner: object) -> None:
        """Keep something alive until the work that is queued has run."""


class DeviceMemory:
    """Device memory, freed when this is dropped. Its size is rounded up, so that any element's word lies in it."""

    def __init__(self, driver: Driver, nbytes: int) -> None:
        self.address = driver.allocate(round_up(nbytes or 1, ALIGNMENT))
        weakref.finalize(self, _free, driver, self.address).atexit = False

    @staticmethod
    def holding(driver: Driver, array: HostArray) -> DeviceMemory:
        memory = DeviceMemory(driver, array.nbytes)
        driver.upload(memory.address, np.ascontiguousarray(array))
        return memory


def _free(driver: Driver, address: int) -> None:
    with _QUIETLY, driver.current():
        driver.free(address)
