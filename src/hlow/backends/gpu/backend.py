"""The back end of the `cuda` and `cuda-sim` devices: compile a program, load it on a driver, and pass it arrays."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from hlow.backends.backend import Backend, Compiled, Runner
from hlow.backends.compilation import Compilation
from hlow.backends.gpu import pipeline
from hlow.backends.gpu.cuda.device import device_count
from hlow.backends.gpu.cuda.driver import Cuda
from hlow.backends.gpu.dialects.thread import ALIGNMENT
from hlow.backends.gpu.emitters.program import GpuCode
from hlow.backends.gpu.passes.library_calls import as_program
from hlow.backends.gpu.runtime import array, dlpack
from hlow.backends.gpu.runtime.array import Array, copy_of, from_host
from hlow.backends.gpu.runtime.custom_calls import library_call_on_host
from hlow.backends.gpu.runtime.driver import Driver, HostArray, LibraryKernel
from hlow.backends.gpu.runtime.executor import Executor
from hlow.backends.gpu.simulator.driver import Simulator
from hlow.backends.gpu.targets import SM_80
from hlow.errors import DeviceError
from hlow.ir import Dims, Module, Node, Op, Shape, build, make
from hlow.ir.dtypes import S64
from hlow.ir.host_calls import HostServices
from hlow.options import Options


class Gpus(Backend):
    def __init__(self) -> None:
        self._drivers: dict[str, Driver] = {}
        self._lock = threading.Lock()

    def devices(self) -> list[str]:
        try:
            return [*[f"cuda:{number}" for number in range(device_count())], Simulator.name]
        except DeviceError:
            return [Simulator.name]

    def driver_of(self, device: str) -> Driver:
        with self._lock:
            if device not in self._drivers:
                is_simulated = device == Simulator.name
                self._drivers[device] = Simulator() if is_simulated else Cuda(int(device.partition(":")[2]))
            return self._drivers[device]

    def generate(self, compilation: Compilation) -> GpuCode:
        driver = self.driver_of(compilation.host.device)
        target = SM_80 if driver.name == Simulator.name else driver.target  # whose kernels the simulator runs
        return pipeline.generate(compilation, target, _LibraryKernels(driver, compilation).libraries)

    def compile(self, compilation: Compilation) -> Compiled:
        return load(self.driver_of(compilation.host.device), compilation)

    def put(self, array: HostArray, device: str) -> Array:
        driver = self.driver_of(device)
        with driver.current():
            return from_host(driver, array)

    def waiter(self, device: str) -> tuple[int, int] | None:
        return self.driver_of(device).waiter()

    def adopt(self, value: Any, device: str) -> Array | None:
        driver = self.driver_of(device)
        if isinstance(value, Array):
            return value if value.hlow_device == device else None
        if driver.dlpack_device[0] != dlpack.CUDA:
            return None
        with driver.current():
            foreign = dlpack.borrow(value, driver)
            return foreign and _row_major(driver, foreign)

    def take(self, foreign: dlpack.Foreign, device: str, *, copy: bool) -> Array:
        """Another library's array, which that has made ready on the default stream."""
        driver = self.driver_of(device)
        with driver.current():
            driver.follow(dlpack.DEFAULT_STREAM)
            array = _row_major(driver, foreign)
            if copy and foreign.is_row_major:
                array = copy_of(array)
                driver.hold(foreign.owner)
            return array


def load(driver: Driver, compilation: Compilation) -> Compiled:
    kernels = _LibraryKernels(driver, compilation)
    code = pipeline.generate(compilation, driver.target, kernels.libraries, driver.dialect)
    with driver.current():
        executor = Executor(code, driver, compilation.host, kernels.of)
    inputs, outputs = compilation.signature
    run = functools.partial(_run, executor, outputs, compilation.donated)
    wanted = [(driver.name, x.dtype.numpy, x.dims) for x in inputs]
    return Compiled(run, functools.partial(_with_fast_path, run, wanted))


class _LibraryKernels:
    """The kernel for each of one program's library calls. Each is planned once."""

    def __init__(self, driver: Driver, compilation: Compilation) -> None:
        self._driver = driver
        self._options = replace(compilation.options, dump="")
        self.of = functools.cache(lambda call: driver.library_kernel(call) or self._on_host(call))
        self.libraries = pipeline.VendorLibraries(driver.accepts, lambda call: self.of(call).workspace_bytes)

    def _on_host(self, call: Node) -> LibraryKernel:
        """A call that the device's libraries lack, compiled for the CPU and run on copies."""
        from hlow.backends.cpu.backend import BACKEND as CPU

        run = CPU.compile(Compilation(Module("library_call", as_program(call)), self._options, HostServices())).run
        return LibraryKernel(library_call_on_host(self._driver, call, run), is_capturable=False)


def _with_fast_path(run: Runner, wanted: list[tuple[Any, ...]], general: Runner) -> Runner:
    """Arrays that are on the device already, and are just what the program takes, need no more checks."""

    def call(*positional: Any, **named: Any) -> tuple[Any, ...]:
        given = [type(x) is Array and (x.hlow_device, x.dtype, x.shape) for x in positional]
        return run(*positional) if given == wanted and not named else general(*positional, **named)

    return call


def _run(executor: Executor, shapes: Sequence[Shape], donated: Collection[int], *arguments: Any) -> tuple[Array, ...]:
    driver, donations = executor.driver, executor.code.plan.donations
    with driver.current():
        given = [x if isinstance(x, Array) else from_host(driver, x) for x in arguments]
        inputs = [x if array.address_of(x) % ALIGNMENT == 0 else array.copy_of(x) for x in given]
        if donated:
            _copy_aliased_donations(inputs, donated)
        outputs = [
            array.reshaped(inputs[donations[i]], x) if i in donations else array.empty(driver, x)
            for i, x in enumerate(shapes)
        ]
        try:
            executor.run(list(map(array.address_of, inputs)), list(map(array.address_of, outputs)))
        finally:
            if borrowed := list(filter(array.is_borrowed, given)):
                driver.hold(borrowed)
    return tuple(outputs)


def _copy_aliased_donations(inputs: list[Array], donated: Collection[int]) -> None:
    """Kernels overwrite only memory that is hlow's own and is no other argument's."""
    times = Counter(map(array.address_of, inputs))
    for i in donated:
        if array.is_borrowed(inputs[i]) or times[array.address_of(inputs[i])] > 1:
            inputs[i] = array.copy_of(inputs[i])


def _row_major(driver: Driver, foreign: dlpack.Foreign) -> Array:
    """Another library's array as it is; or, if it has other strides, a copy that a kernel gathers."""
    shape, address, strides, owner = foreign
    if foreign.is_row_major:
        return Array(driver, shape, address, owner)
    before = sum((1 - n) * stride for n, stride in zip(shape.dims, strides) if stride < 0)
    span = shape.with_dims([1 + sum((n - 1) * abs(stride) for n, stride in zip(shape.dims, strides))])
    memory = Array(driver, span, address - before * shape.dtype.itemsize, owner)
    gathered: Array = _gatherer(driver, span, shape.dims, strides, before)(memory)[0]
    return gathered


@functools.lru_cache(maxsize=64)
def _gatherer(driver: Driver, span: Shape, dims: Dims, strides: Dims, first: int) -> Runner:
    def gather(x: Node) -> list[Node]:
        offsets = sum(
            (build.iota(dims, d, S64) * n for d, n in enumerate(strides)), build.full(Shape(S64, dims), first)
        )
        axes: dict[str, Any] = {
            "offset_dims": (),
            "collapsed_slice_dims": (0,),
            "start_index_map": (0,),
            "slice_sizes": (1,),
        }
        return [make(Op.GATHER, x, offsets, index_vector_dim=len(dims), **axes)]

    module = Module("strided", build.trace("strided", [span], gather))
    return load(driver, Compilation(module, Options(), HostServices())).run


BACKEND = Gpus()
