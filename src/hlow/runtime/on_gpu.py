"""The `cuda` and `cuda-sim` devices."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from hlow.errors import DeviceError
from hlow.gpu import array, cuda, dlpack
from hlow.gpu.array import Array
from hlow.gpu.calls import in_declared_layouts, through_host
from hlow.gpu.compiler import Code
from hlow.gpu.dialects import ALIGNMENT
from hlow.gpu.driver import Driver, HostArray, LibraryCall
from hlow.gpu.executor import Executor
from hlow.gpu.offload import Offload
from hlow.gpu.offload.routines import as_program, suited_to_libraries
from hlow.gpu.simulator import Simulator
from hlow.host import Host
from hlow.ir import Computation, Dims, Node, Op, Shape, build, make
from hlow.ir.dtypes import S64
from hlow.ir.shapes import strides_of
from hlow.options import Options
from hlow.runtime.backend import Backend, Build, Compiled, Runner
from hlow.runtime.driver import optimise


class Gpus(Backend):
    def __init__(self) -> None:
        self._drivers: dict[str, Driver] = {}
        self._lock = threading.Lock()

    def devices(self) -> list[str]:
        try:
            return [*[f"cuda:{number}" for number in range(cuda.device_count())], Simulator.name]
        except DeviceError:
            return [Simulator.name]

    def driver_of(self, device: str) -> Driver:
        with self._lock:
            if device not in self._drivers:
                is_simulated = device == Simulator.name
                self._drivers[device] = Simulator() if is_simulated else cuda.Cuda(int(device.partition(":")[2]))
            return self._drivers[device]

    def compile(self, build: Build) -> Compiled:
        run = load(self.driver_of(build.device), build.entry, build.options, build.donated, build.host)
        wanted = [(build.device, x.dtype.numpy, x.dims) for x in build.entry.parameters]
        return Compiled(run, functools.partial(_with_shortcut, run, wanted))

    def put(self, array: HostArray, device: str) -> Array:
        return _uploaded(self.driver_of(device), array)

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


def load(driver: Driver, entry: Computation, options: Options, donated: Collection[int], host: Host) -> Runner:
    """Compile a prepared program for a device."""
    entry = suited_to_libraries(in_declared_layouts(entry, driver.name))
    fused = optimise(entry, driver.target, options, Offload(driver.accepts, options))
    call_for = functools.cache(lambda routine: driver.routine(routine) or _on_host(driver, routine, options))
    code = Code(fused, driver.target, options, donated, driver.dialect, lambda x: call_for(x).workspace_bytes)
    with driver.current():
        executor = Executor(code, driver, host, call_for)
    return functools.partial(_run, executor, list(entry.result_shape.leaves()), donated)


def _on_host(driver: Driver, routine: Node, options: Options) -> LibraryCall:
    """A routine that the device's libraries lack, compiled for the CPU and run on copies."""
    from hlow.runtime import on_cpu

    program = as_program(routine)
    run = on_cpu.BACKEND.compile(Build(program, "cpu", replace(options, dump=""), frozenset(), Host("cpu"))).run

    def compute(inputs: Sequence[HostArray], outputs: Sequence[HostArray]) -> None:
        for output, result in zip(outputs, run(*inputs), strict=True):
            output[...] = result

    shapes = [x.shape for x in routine.operands], list(routine.type.leaves())
    return LibraryCall(functools.partial(through_host, driver, *shapes, compute), is_capturable=False)


def _with_shortcut(run: Runner, wanted: list[tuple[Any, ...]], general: Runner) -> Runner:
    """Arrays that are on the device already, and are just what the program takes, need no more checks."""

    def call(*positional: Any, **named: Any) -> tuple[Any, ...]:
        given = [type(x) is Array and (x.hlow_device, x.dtype, x.shape) for x in positional]
        return run(*positional) if given == wanted and not named else general(*positional, **named)

    return call


def _uploaded(driver: Driver, value: HostArray) -> Array:
    with driver.current():
        return array.from_host(driver, value)


def _run(executor: Executor, shapes: list[Shape], donated: Collection[int], *arguments: Any) -> tuple[Array, ...]:
    driver, donations = executor.driver, executor.code.plan.donations
    with driver.current():
        given = [x if isinstance(x, Array) else array.from_host(driver, x) for x in arguments]
        inputs = [x if array.address_of(x) % ALIGNMENT == 0 else array.copy_of(x) for x in given]
        if donated:
            _copy_what_is_shared(inputs, donated)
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


def _copy_what_is_shared(inputs: list[Array], donated: Collection[int]) -> None:
    """Kernels overwrite only memory that is hlow's own and is no other argument's."""
    times = Counter(map(array.address_of, inputs))
    for i in donated:
        if array.is_borrowed(inputs[i]) or times[array.address_of(inputs[i])] > 1:
            inputs[i] = array.copy_of(inputs[i])


def _row_major(driver: Driver, foreign: dlpack.Foreign) -> Array:
    """Another library's array as it is; or, if it has other strides, a copy that a kernel gathers."""
    shape, address, strides, owner = foreign
    if not shape.size or all(n == 1 or a == b for n, a, b in zip(shape.dims, strides, strides_of(shape.dims))):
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

    return load(driver, build.trace("strided", [span], gather), Options(), (), Host(driver.name))


BACKEND = Gpus()
