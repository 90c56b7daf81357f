"""The simulator as a driver: device memory is host memory, and a launch runs at once, in two orders."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import numpy as np

from hlow.backends.gpu.descriptions import ProblemDescription
from hlow.backends.gpu.dialects.thread import ALIGNMENT, PARAMETER_BYTES
from hlow.backends.gpu.emitters.signature import KernelSignature
from hlow.backends.gpu.runtime import dlpack
from hlow.backends.gpu.runtime.custom_calls import library_call_on_host
from hlow.backends.gpu.runtime.driver import Driver, Function, HostArray, LibraryKernel, PtxKernel
from hlow.backends.gpu.simulator import matmuls, scheduler
from hlow.backends.gpu.simulator.checks import SHADOW_BYTES
from hlow.backends.gpu.simulator.state import FINISHED, MOST_THREADS, STATE, KernelFault
from hlow.backends.gpu.simulator.thread import SimulatedThread
from hlow.backends.gpu.targets import SM_80, Gpu
from hlow.backends.gpu.tuning import SIMULATOR_OPTIMISE_BYTES
from hlow.errors import DeviceError, ExecutionError, UnsupportedError
from hlow.indexing.rounding import round_up
from hlow.interpreter import evaluate_node
from hlow.ir import Node
from hlow.ir.trees import flatten
from hlow.llvm.linker import Library
from hlow.llvm.processors import host_target

_POISON = 0xCD  # in fresh memory, so that nothing can count on zeros
_LARGEST_GRID = (1 << 31) - 1, 65535


class Simulator(Driver):
    name = "cuda-sim"
    dialect = SimulatedThread
    dlpack_device = dlpack.CPU, 0
    stream = 0

    def __init__(self, gpu: Gpu = SM_80) -> None:
        host = host_target()
        self.target = dataclasses.replace(
            gpu, triple=host.triple, processor=host.processor, features=host.features, converts_f16=host.converts_f16
        )
        self._allocations: dict[int, HostArray] = {}
        self._shared = _aligned(gpu.shared_bytes)
        self._shadow = np.zeros(gpu.shared_bytes * SHADOW_BYTES // 8, np.int64)
        self._state = _aligned(STATE.itemsize).view(STATE)
        self._state[0], self._state["shadow"] = 0, self._shadow.ctypes.data
        self._state["warp_size"], self._state["shared"] = gpu.warp_size, self._shared.ctypes.data
        self._lock = threading.Lock()

    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def allocate(self, nbytes: int) -> int:
        try:
            memory = _aligned(nbytes)
        except (MemoryError, ValueError):
            raise DeviceError(
                f"cuda-sim is out of memory: {nbytes:,} bytes were asked for; use smaller arrays"
            ) from None
        self._allocations[memory.ctypes.data] = memory
        return int(memory.ctypes.data)

    def free(self, address: int) -> None:
        del self._allocations[address]

    def upload(self, destination: int, source: HostArray) -> None:
        self.copy(destination, source.ctypes.data, source.nbytes)

    def download(self, destination: HostArray, source: int) -> None:
        self.copy(destination.ctypes.data, source, destination.nbytes)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def zero(self, destination: int, nbytes: int) -> None:
        ctypes.memset(destination, 0, nbytes)

    def fill(self, destination: int, words: int, pattern: int) -> None:
        self.upload(destination, np.full(words, pattern, np.uint32))

    def wait(self) -> None:
        """Work is done as it is queued."""

    def precede(self, stream: int) -> None:
        """Work is done as it is queued."""

    def follow(self, stream: int) -> None:
        """Work is done as it is queued."""

    def hold(self, owner: object) -> None:
        """Work is done as it is queued."""

    def accepts(self, description: ProblemDescription) -> bool:
        return True

    def library_kernel(self, node: Node) -> LibraryKernel:
        """For NVIDIA's libraries, NumPy computes GEMMs and convolutions, and the interpreter the rest."""
        if description := node.attrs["description"]:
            return LibraryKernel(functools.partial(matmuls.compute, description))
        return LibraryKernel(library_call_on_host(self, node, lambda *inputs: flatten(evaluate_node(node, inputs))))

    def load_ptx(self, kernel: PtxKernel) -> Function:
        raise UnsupportedError(
            f"cuda-sim cannot run PTX, so the kernel {kernel.name} needs the device cuda", kernel.span
        )

    def load(self, text: str, kernels: Sequence[KernelSignature]) -> list[Function]:
        services = {name: scheduler.library().address(name) for name in scheduler.SERVICES}
        largest = max((buffer.nbytes for kernel in kernels for buffer in kernel.buffers), default=0)
        names = [kernel.name for kernel in kernels]
        code = scheduler.link(text, self.target, names, services, optimise=largest >= SIMULATOR_OPTIMISE_BYTES)
        return [functools.partial(self._launch, code, kernel) for kernel in kernels]

    def _launch(self, code: Library, kernel: KernelSignature, addresses: Sequence[int], numbers: Sequence[int]) -> None:
        """Run the threads backward, undo that, and run them forward: both must leave the same bytes."""
        written = [(at, buffer) for at, buffer in zip(addresses, kernel.buffers, strict=True) if buffer.is_written]
        contents = [_bytes_at(at, buffer.nbytes) for at, buffer in written] if kernel.is_deterministic else []
        with self._lock:
            self._set_up(kernel, addresses, numbers)
            if contents:
                before = [bytes(each) for each in contents]
                self._run(code, kernel, backward=True)
                after = [bytes(each) for each in contents]
                for each, old in zip(contents, before):
                    each[:] = old
            self._run(code, kernel, backward=False)
        for (_, buffer), now, other in zip(written, contents, after if contents else ()):
            if bytes(now) != other:
                byte = np.flatnonzero(np.frombuffer(now, np.uint8) != np.frombuffer(other, np.uint8))[0]
                raise _error(kernel, f"byte {byte} of {buffer.name} depends on the order in which threads run")

    def _set_up(self, kernel: KernelSignature, addresses: Sequence[int], numbers: Sequence[int]) -> None:
        state = self._state[0]
        *offsets, shared_bytes = accumulate((round_up(n, ALIGNMENT) for n in kernel.shared_sizes), initial=0)
        for what, needed, most in (
            ("bytes of shared memory", shared_bytes, self.target.shared_bytes),
            ("bytes of parameters", 8 * len(addresses) + 4 * len(numbers), PARAMETER_BYTES),
            ("threads to a block", kernel.threads, MOST_THREADS),
            ("blocks along x", kernel.grid[0], _LARGEST_GRID[0]),
            ("blocks along y", kernel.grid[1], _LARGEST_GRID[1]),
        ):
            if needed > most:
                raise _error(kernel, f"it needs {needed} {what}, of {most}")
        starts = [*addresses, *[state["shared"] + offset for offset in offsets]]
        state["starts"][: len(starts)] = starts
        state["sizes"][: len(starts)] = [buffer.nbytes for buffer in kernel.buffers] + list(kernel.shared_sizes)
        state["numbers"][: len(numbers)] = numbers
        state["threads"], state["shared_bytes"] = kernel.threads, shared_bytes
        state["blocks"], state["blocks_y"] = kernel.grid

    def _run(self, code: Library, kernel: KernelSignature, *, backward: bool) -> None:
        state = self._state[0]
        state["backward"] = backward
        _run_grid()(self._state.ctypes.data, code.address(kernel.name))
        if state["fault"] != KernelFault.NONE:
            raise _error(kernel, _explained(state, kernel))


@functools.cache
def _run_grid() -> Callable[[int, int], None]:
    """Called with the GIL, so that ctypes raises whatever a signal handler has raised meanwhile."""
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(scheduler.library().address("sim_grid"))


def _explained(state: np.void, kernel: KernelSignature) -> str:
    culprit = f"thread {state['fault_thread']} of block ({state['block']}, {state['block_y']})"
    if state["fault"] == KernelFault.DIVERGED:
        sites = [state["sites"][state[name]] for name in ("fault_thread", "thread")]
        ours, theirs = ("has finished" if site == FINISHED else _waiting_at(site) for site in sites)
        return f"threads missed a barrier or a shuffle: {culprit} {ours}, but thread {state['thread']} {theirs}"
    names = [buffer.name for buffer in kernel.buffers] + [f"shared array {i}" for i in range(len(kernel.shared_sizes))]
    region = state["fault_region"]
    place = f"byte {state['fault_offset']} of {names[region]}, which has {state['sizes'][region]}"
    if state["fault"] == KernelFault.RACE:
        return f"{culprit} races with thread {state['fault_rival']}, with no barrier between them, for {place}"
    kind = "out of bounds" if state["fault"] == KernelFault.OUT_OF_BOUNDS else "misaligned"
    return f"an access by {culprit} is {kind}: {place}"


def _waiting_at(site: int) -> str:
    return f"waits at {'barrier' if site > 0 else 'shuffle or warp barrier'} {abs(site)}"


def _error(kernel: KernelSignature, message: str) -> ExecutionError:
    return ExecutionError(f"cuda-sim found a fault in the kernel {kernel.name}: {message}", kernel.span)


def _bytes_at(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")


def _aligned(nbytes: int) -> HostArray:
    memory = np.full(nbytes + 64, _POISON, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:nbytes]
