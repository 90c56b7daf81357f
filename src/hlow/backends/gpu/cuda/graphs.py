"""Steps as one CUDA graph: built once, and then only pointed at new addresses.

The graph is a chain. Its links are pieces, each a child graph captured from a few tasks, and conditional nodes, whose
bodies are chains again. When addresses change, only the pieces that use them are replaced.
"""

from __future__ import annotations

import ctypes
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from hlow.backends.gpu.cuda.api import bindings, call
from hlow.backends.gpu.runtime.commands import Bases, Choose, Loop, Place, Repeat, Step, Task, run_each
from hlow.backends.gpu.runtime.driver import Memory
from hlow.errors import ExecutionError, HlowError, UnsupportedError

if TYPE_CHECKING:
    from hlow.backends.gpu.cuda.driver import Cuda

OLDEST_DRIVER = 12080  # for switch nodes
_PIECE = 16  # tasks
_KEPT_CAPTURES = 4  # of each piece, since a caller's arrays tend to take turns at a few addresses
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


class _Link(NamedTuple):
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
    """Call it, within `driver.current()`, to queue its steps. If the driver will not build it, the host runs them."""

    def __init__(self, driver: Cuda, steps: Sequence[Step]) -> None:
        self.driver, self.steps = driver, steps
        self._built: _Built | None = None
        self._failures = 0

    def __call__(self, bases: Bases) -> None:
        with self.driver.graph_lock:
            built, self._built = self._built, None  # one that fails half way through an update is of no more use
            self._built = built if built and built.moved_to(bases) else self._build(bases)
            if self._built:
                call("cuGraphLaunch", self._built.executable, self.driver.stream)
                return
        run_each(self.steps, self.driver, bases)

    def _build(self, bases: Bases) -> _Built | None:
        if self._failures < _ATTEMPTS:
            try:
                return _Built(self.driver, self.steps, bases)
            except (ExecutionError, UnsupportedError) as error:
                self._failures += 1
                message = f"hlow cannot build a CUDA graph, so it launches each kernel from the host: {error.message}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


class _Built:
    def __init__(self, driver: Cuda, steps: Sequence[Step], bases: Bases) -> None:
        self.bases, builder = bases, _Builder(driver, bases)
        graph = call("cuGraphCreate", 0)  # it must outlive the executable, since updates name its nodes
        weakref.finalize(self, _destroy, driver, "cuGraphDestroy", graph).atexit = False
        builder.extend(_Chain(graph), steps)
        self.links, self.counters = builder.links, builder.counters
        self.executable = call("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, _destroy, driver, "cuGraphExecDestroy", self.executable).atexit = False

    def moved_to(self, bases: Bases) -> bool:
        """Launches that are already queued keep their addresses. The driver may refuse some changes."""
        if bases != self.bases:
            moved = {i for i, (old, new) in enumerate(zip(self.bases, bases)) if old != new}
            try:
                for link in self.links:
                    if not moved.isdisjoint(link.uses):
                        link.update(self.executable, bases)
            except ExecutionError:
                return False
            self.bases = bases
        return True


class _Builder:
    def __init__(self, driver: Cuda, bases: Bases) -> None:
        self.driver, self.bases = driver, bases
        self.links: list[_Link] = []
        self.counters: list[Memory] = []

    def extend(self, chain: _Chain, steps: Sequence[Step]) -> None:
        for are_tasks, group in groupby(_unrolled(steps), lambda step: isinstance(step, Task)):
            run: list[Any] = list(group)
            if are_tasks:
                for start in range(0, len(run), _PIECE):
                    self._piece(chain, run[start : start + _PIECE])
            else:
                for step in run:
                    self._control(chain, step)
        if not chain.last:
            chain.add("cuGraphAddEmptyNode")

    def _piece(self, chain: _Chain, tasks: Sequence[Task]) -> None:
        uses = sorted({base for task in tasks for base, _ in task.places})
        captured = functools.lru_cache(_KEPT_CAPTURES)(functools.partial(_Captured, self.driver, tasks, uses))

        def child(bases: Bases) -> Any:
            return captured(*[bases[base] for base in uses]).graph

        def update(executable: Any, bases: Bases) -> None:
            call("cuGraphExecChildGraphNodeSetParams", executable, node, child(bases))

        node = chain.add("cuGraphAddChildGraphNode", child(self.bases))
        self.links.append(_Link(frozenset(uses), update))

    def _control(self, chain: _Chain, step: Repeat | Loop | Choose) -> None:
        handle = call("cuGraphConditionalHandleCreate", chain.graph, self.driver.context, 0, 0)
        match step:
            case Repeat(count, body):
                self.counters.append(counter := Memory(self.driver, 8))
                chain.add("cuGraphAddKernelNode", _setter(self.driver, "start_count", handle, counter.address, count))
                (inner,) = self._conditional(chain, handle, "WHILE", 1)
                self.extend(inner, body)
                inner.add("cuGraphAddKernelNode", _setter(self.driver, "count_down", handle, counter.address))
            case Loop(condition, predicate, body):
                self.extend(chain, condition)
                self._decide(chain, "test_predicate", handle, predicate)
                (inner,) = self._conditional(chain, handle, "WHILE", 1)
                self.extend(inner, [*body, *condition])
                self._decide(inner, "test_predicate", handle, predicate)
            case Choose(choice, branches):
                self._decide(chain, "pick_branch", handle, choice, len(branches) - 1)
                for inner, branch in zip(self._conditional(chain, handle, "SWITCH", len(branches)), branches):
                    self.extend(inner, branch)

    def _decide(self, chain: _Chain, name: str, handle: Any, place: Place, number: int = 0) -> None:
        driver, (base, offset) = self.driver, place
        node = chain.add("cuGraphAddKernelNode", _setter(driver, name, handle, self.bases[base] + offset, number))

        def update(executable: Any, bases: Bases) -> None:
            launch = _setter(driver, name, handle, bases[base] + offset, number)
            call("cuGraphExecKernelNodeSetParams", executable, node, launch)

        self.links.append(_Link(frozenset([base]), update))

    def _conditional(self, chain: _Chain, handle: Any, kind: str, bodies: int) -> list[_Chain]:
        cu = bindings()
        node = cu.CUgraphNodeParams()
        node.type, fields = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL, node.conditional
        fields.type = getattr(cu.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        fields.handle, fields.size, fields.ctx = handle, bodies, self.driver.context
        # CUDA 13 gave the plain name to the function that takes edges' data.
        chain.add("cuGraphAddNode_v2" if hasattr(cu, "cuGraphAddNode_v2") else "cuGraphAddNode", node, has_edges=True)
        return [_Chain(int(body)) for body in fields.phGraph_out]


def _unrolled(steps: Sequence[Step]) -> Iterator[Step]:
    """Counting a trip costs a kernel and a decision, so a short body is written out until it fills a piece."""
    for step in steps:
        if not isinstance(step, Repeat):
            yield step
            continue
        body = list(_unrolled(step.body))
        copies = max(_PIECE // max(len(body), 1), 1) if all(isinstance(x, Task) for x in body) else 1
        trips, rest = divmod(step.trips, copies)
        yield from [Repeat(trips, body * copies), *body * rest] if trips > 1 else body * step.trips


class _Captured:
    """A graph of what some tasks queue, given the addresses of the bases that they use. Whatever takes it copies it."""

    def __init__(self, driver: Cuda, tasks: Sequence[Task], uses: Sequence[int], *addresses: int) -> None:
        at = dict(zip(uses, addresses))
        with driver.diverted() as stream:
            # Relaxed, since a finaliser or another thread may call the driver at any moment.
            call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for task in tasks:
                    task.work([at[base] + offset for base, offset in task.places])
            except BaseException:
                with suppress(HlowError):
                    call("cuGraphDestroy", call("cuStreamEndCapture", stream))
                raise
            self.graph = call("cuStreamEndCapture", stream)
        weakref.finalize(self, _destroy, driver, "cuGraphDestroy", self.graph).atexit = False


def _setter(driver: Cuda, name: str, handle: Any, address: int, number: int = 0) -> Any:
    launch = bindings().CUDA_KERNEL_NODE_PARAMS()
    launch.func = driver.setters.kernel(name)
    launch.gridDimX = launch.gridDimY = launch.gridDimZ = launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
    launch.kernelParams = (int(handle), address, number), (ctypes.c_ulonglong, ctypes.c_void_p, ctypes.c_ulonglong)
    return launch


def _destroy(driver: Cuda, function: str, graph: Any) -> None:
    """The driver lets launches that are queued finish first."""
    with suppress(HlowError), driver.current():
        call(function, graph)
