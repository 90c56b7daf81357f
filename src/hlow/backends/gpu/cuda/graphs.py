"""A command buffer as a CUDA graph: built once, and then only updated with new addresses. In XLA: CudaCommandBuffer.

The graph is a chain. Its nodes are child graphs, each captured from a few commands, and conditional nodes, whose bodies
are chains again. When addresses change, only the child graphs that use them are replaced.
"""

from __future__ import annotations

import ctypes
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

from hlow.backends.gpu.cuda.api import bindings, call
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.backends.gpu.cuda.modules import CudaModule
from hlow.backends.gpu.runtime.commands import (
    Bases,
    BufferRef,
    Command,
    ForCommand,
    SwitchCommand,
    WhileCommand,
    WorkCommand,
    run_each,
)
from hlow.backends.gpu.runtime.driver import DeviceMemory
from hlow.backends.gpu.tuning import CHILD_GRAPH_COMMANDS, KEPT_CAPTURES
from hlow.errors import ExecutionError, HlowError, UnsupportedError

OLDEST_DRIVER = 12080  # for switch nodes
_ATTEMPTS = 2  # at building; a library may do on its first call what no capture allows

# Each kernel sets the value that a conditional node goes by. The driver supplies the function that they call.
_SETTERS = {
    "test_predicate": "%byte = load i8, ptr %at\n%set = icmp ne i8 %byte, 0\n%value = zext i1 %set to i32",
    "pick_branch": """%choice = load i32, ptr %at
        %last = trunc i64 %n to i32
        %exists = icmp ult i32 %choice, %last
        %value = select i1 %exists, i32 %choice, i32 %last""",
    "start_count": "store i64 %n, ptr %at\n%more = icmp ne i64 %n, 0\n%value = zext i1 %more to i32",
    "count_down": """%before = load i64, ptr %at
        %left = sub i64 %before, 1
        store i64 %left, ptr %at
        %more = icmp ne i64 %left, 0
        %value = zext i1 %more to i32""",
}
SETTERS_TEXT = "declare void @cudaGraphSetConditional(i64, i32)\n" + "".join(
    f"define ptx_kernel void @{name}(i64 %handle, ptr %at, i64 %n) {{\n{body}\n"
    "call void @cudaGraphSetConditional(i64 %handle, i32 %value)\nret void\n}\n"
    for name, body in _SETTERS.items()
)
Setters = Callable[[], CudaModule]  # gives those kernels, compiled on first use


class _UpdatableNode(NamedTuple):
    """A node that holds addresses."""

    uses: frozenset[int]  # which of the bases
    update: Callable[[Any, Bases], None]  # changes it in an executable graph


class _Chain:
    def __init__(self, graph: Any) -> None:
        self.graph, self.last = graph, list[Any]()

    def add(self, function: str, *arguments: Any, has_edges: bool = False) -> Any:
        edges = [[bindings().CUgraphEdgeData() for _ in self.last]] if has_edges else []  # each an ordinary one
        self.last = [call(function, self.graph, self.last, *edges, len(self.last), *arguments)]
        return self.last[0]


class Graph:
    """Call it, within `device.current()`, to queue its commands. If it cannot be built, the host runs them."""

    def __init__(self, device: CudaDevice, setters: Setters, commands: Sequence[Command]) -> None:
        self.device, self.setters, self.commands = device, setters, commands
        self._built: _Instantiated | None = None
        self._failures = 0

    def __call__(self, bases: Bases) -> None:
        with self.device.graph_lock:
            built, self._built = self._built, None  # one that fails half way through an update is of no more use
            self._built = built if built and built.updated_to(bases) else self._build(bases)
            if self._built:
                call("cuGraphLaunch", self._built.executable, self.device.stream)
                return
        run_each(self.commands, self.device.download, bases)

    def _build(self, bases: Bases) -> _Instantiated | None:
        if self._failures < _ATTEMPTS:
            try:
                return _Instantiated(self.device, self.setters, self.commands, bases)
            except (ExecutionError, UnsupportedError) as error:
                self._failures += 1
                message = f"hlow cannot build a CUDA graph, so it launches each kernel from the host: {error.message}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


class _Instantiated:
    def __init__(self, device: CudaDevice, setters: Setters, commands: Sequence[Command], bases: Bases) -> None:
        self.bases = bases
        builder = _Builder(device, setters, bases)
        graph = call("cuGraphCreate", 0)  # it must outlive the executable, since updates name its nodes
        weakref.finalize(self, _destroy, device, "cuGraphDestroy", graph).atexit = False
        builder.extend(_Chain(graph), commands)
        self.updatable, self.counters = builder.updatable, builder.counters
        self.executable = call("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, _destroy, device, "cuGraphExecDestroy", self.executable).atexit = False

    def updated_to(self, bases: Bases) -> bool:
        """Launches that are already queued keep their addresses. The driver may refuse some changes."""
        if bases != self.bases:
            moved = {i for i, (old, new) in enumerate(zip(self.bases, bases)) if old != new}
            try:
                for node in self.updatable:
                    if not moved.isdisjoint(node.uses):
                        node.update(self.executable, bases)
            except ExecutionError:
                return False
            self.bases = bases
        return True


class _Builder:
    def __init__(self, device: CudaDevice, setters: Setters, bases: Bases) -> None:
        self.device, self.setters, self.bases = device, setters, bases
        self.updatable: list[_UpdatableNode] = []
        self.counters: list[DeviceMemory] = []

    def extend(self, chain: _Chain, commands: Sequence[Command]) -> None:
        for is_work, group in groupby(_unrolled(commands), lambda command: isinstance(command, WorkCommand)):
            run: list[Any] = list(group)
            if is_work:
                for start in range(0, len(run), CHILD_GRAPH_COMMANDS):
                    self._child_graph(chain, run[start : start + CHILD_GRAPH_COMMANDS])
            else:
                for command in run:
                    self._control(chain, command)
        if not chain.last:
            chain.add("cuGraphAddEmptyNode")

    def _child_graph(self, chain: _Chain, commands: Sequence[WorkCommand]) -> None:
        uses = sorted({base for command in commands for base, _ in command.buffers})
        captured = functools.lru_cache(KEPT_CAPTURES)(functools.partial(_Captured, self.device, commands, uses))

        def child(bases: Bases) -> Any:
            return captured(*[bases[base] for base in uses]).graph

        def update(executable: Any, bases: Bases) -> None:
            call("cuGraphExecChildGraphNodeSetParams", executable, node, child(bases))

        node = chain.add("cuGraphAddChildGraphNode", child(self.bases))
        self.updatable.append(_UpdatableNode(frozenset(uses), update))

    def _control(self, chain: _Chain, command: ForCommand | WhileCommand | SwitchCommand) -> None:
        handle = call("cuGraphConditionalHandleCreate", chain.graph, self.device.context, 0, 0)
        match command:
            case ForCommand(count, body):
                self.counters.append(counter := DeviceMemory(self.device, 8))
                chain.add("cuGraphAddKernelNode", _setter(self.setters, "start_count", handle, counter.address, count))
                (inner,) = self._conditional(chain, handle, "WHILE", 1)
                self.extend(inner, body)
                inner.add("cuGraphAddKernelNode", _setter(self.setters, "count_down", handle, counter.address))
            case WhileCommand(condition, predicate, body):
                self.extend(chain, condition)
                self._set_condition(chain, "test_predicate", handle, predicate)
                (inner,) = self._conditional(chain, handle, "WHILE", 1)
                self.extend(inner, [*body, *condition])
                self._set_condition(inner, "test_predicate", handle, predicate)
            case SwitchCommand(choice, branches):
                self._set_condition(chain, "pick_branch", handle, choice, len(branches) - 1)
                for inner, branch in zip(self._conditional(chain, handle, "SWITCH", len(branches)), branches):
                    self.extend(inner, branch)

    def _set_condition(self, chain: _Chain, name: str, handle: Any, buffer: BufferRef, number: int = 0) -> None:
        setters = self.setters  # so that `update` does not hold the builder
        base, offset = buffer
        node = chain.add("cuGraphAddKernelNode", _setter(setters, name, handle, self.bases[base] + offset, number))

        def update(executable: Any, bases: Bases) -> None:
            launch = _setter(setters, name, handle, bases[base] + offset, number)
            call("cuGraphExecKernelNodeSetParams", executable, node, launch)

        self.updatable.append(_UpdatableNode(frozenset([base]), update))

    def _conditional(self, chain: _Chain, handle: Any, kind: str, bodies: int) -> list[_Chain]:
        cu = bindings()
        node = cu.CUgraphNodeParams()
        node.type, fields = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL, node.conditional
        fields.type = getattr(cu.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        fields.handle, fields.size, fields.ctx = handle, bodies, self.device.context
        # CUDA 13 gave the plain name to the function that takes edges' data.
        chain.add("cuGraphAddNode_v2" if hasattr(cu, "cuGraphAddNode_v2") else "cuGraphAddNode", node, has_edges=True)
        return [_Chain(int(body)) for body in fields.phGraph_out]


def _unrolled(commands: Sequence[Command]) -> Iterator[Command]:
    """Counting a trip costs a kernel and a decision, so a short body is unrolled to fill a child graph."""
    for command in commands:
        if not isinstance(command, ForCommand):
            yield command
            continue
        body = list(_unrolled(command.body))
        is_straight = all(isinstance(x, WorkCommand) for x in body)
        factor = max(CHILD_GRAPH_COMMANDS // max(len(body), 1), 1) if is_straight else 1
        trips, rest = divmod(command.trips, factor)
        if trips > 1:
            yield ForCommand(trips, body * factor)
            yield from body * rest
        else:
            yield from body * command.trips


class _Captured:
    """A stream capture of some commands, given the addresses of the bases that they use. Its users copy it."""

    def __init__(
        self, device: CudaDevice, commands: Sequence[WorkCommand], uses: Sequence[int], *addresses: int
    ) -> None:
        at = dict(zip(uses, addresses))
        with device.capture_stream() as stream:
            # Relaxed, since a finaliser or another thread may call the driver at any moment.
            call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for command in commands:
                    command.work([at[base] + offset for base, offset in command.buffers])
            except BaseException:
                with suppress(HlowError):
                    call("cuGraphDestroy", call("cuStreamEndCapture", stream))
                raise
            self.graph = call("cuStreamEndCapture", stream)
        weakref.finalize(self, _destroy, device, "cuGraphDestroy", self.graph).atexit = False


def _setter(setters: Setters, name: str, handle: Any, address: int, number: int = 0) -> Any:
    launch = bindings().CUDA_KERNEL_NODE_PARAMS()
    launch.func = setters().kernel(name)
    launch.gridDimX = launch.gridDimY = launch.gridDimZ = launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
    launch.kernelParams = (int(handle), address, number), (ctypes.c_ulonglong, ctypes.c_void_p, ctypes.c_ulonglong)
    return launch


def _destroy(device: CudaDevice, function: str, graph: Any) -> None:
    """The driver lets launches that are queued finish first."""
    with suppress(HlowError), device.current():
        call(function, graph)
