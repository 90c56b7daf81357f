"""The mock driver's graphs, which keep the rules that NVIDIA's documentation gives.

A graph is copied when it is added as a child, instantiated or launched. An update must keep a node's topology. A
condition has no value until a kernel sets it, and those kernels are hlow's own, compiled for the host.
"""

import ctypes
import functools
from typing import NamedTuple

from cuda.bindings import driver as real

from hlow.backends.gpu.cuda.graphs import SETTERS_TEXT
from hlow.llvm.linker import link
from hlow.llvm.processors import host_target

_BODIES_AT = 16  # of phGraph_out, in a CUDA_CONDITIONAL_NODE_PARAMS
_conditions = {}


class Failure(Exception):
    pass


class Conditional(NamedTuple):
    handle: int
    is_loop: bool
    bodies: list


@ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint32)
def _set_conditional(handle, value):
    _conditions[handle] = value


@functools.cache
def _setters():
    imports = {"cudaGraphSetConditional": ctypes.cast(_set_conditional, ctypes.c_void_p).value}
    names = ["test_predicate", "pick_branch", "start_count", "count_down"]
    return link(SETTERS_TEXT.replace("ptx_kernel ", ""), host_target(), names, imports=imports)


class Graphs:
    """`graphs` holds each one's nodes, in order. A node is a `Conditional`, or a list of (kind, work)."""

    def __init__(self):
        self.captures, self.graphs, self.executables, self.unused_conditions, self.arrays = {}, {}, {}, {}, []

    def _new_graph(self, nodes=()):
        self.graphs[handle := next(self.handles)] = {next(self.handles): [x] for x in nodes}
        return handle

    def _StreamBeginCapture(self, stream, mode):
        assert int(stream) not in self.captures
        self.captures[int(stream)] = []

    def _StreamEndCapture(self, stream):
        return real.CUgraph(self._new_graph(self.captures.pop(int(stream))))

    def _GraphCreate(self, flags):
        return real.CUgraph(self._new_graph())

    def _GraphDestroy(self, graph):
        for node in self.graphs.pop(int(graph)).values():
            for body in node.bodies if isinstance(node, Conditional) else ():
                self._GraphDestroy(body)

    def _add(self, graph, after, count, node):
        nodes = self.graphs[int(graph)]
        assert list(map(int, after)) == list(nodes)[-1:] and count == len(after), "nodes would run in no order"
        nodes[handle := next(self.handles)] = node
        return real.CUgraphNode(handle)

    def _flat(self, child):
        return [step for node in self.graphs[int(child)].values() for step in node]

    def _setter(self, launch):
        sizes = [getattr(launch, f"{name}Dim{axis}") for name in ("grid", "block") for axis in "XYZ"]
        assert sizes == [1] * 6
        name = self.functions[int(launch.func)]
        slots = ctypes.cast(launch.kernelParams, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
        handle, address, number = (slots[i][0] for i in range(3))
        kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 3)(_setters().address(name))
        return [("kernel", lambda: kernel(handle, self.check(address, 1), number))]

    def _GraphAddEmptyNode(self, graph, after, count):
        return self._add(graph, after, count, [])

    def _GraphAddChildGraphNode(self, graph, after, count, child):
        return self._add(graph, after, count, self._flat(child))

    def _GraphAddKernelNode(self, graph, after, count, launch):
        return self._add(graph, after, count, self._setter(launch))

    def _GraphConditionalHandleCreate(self, graph, context, default, flags):
        self.unused_conditions[handle := next(self.handles)] = int(graph), int(context)
        return real.CUgraphConditionalHandle(handle)

    def _GraphAddNode(self, graph, after, edges, count, node):
        assert len(edges) == count, "CUDA 12's bindings want one for each"
        fields, kind = node.conditional, node.conditional.type.name.rpartition("_")[2]
        assert node.type.name.endswith("CONDITIONAL") and (kind == "SWITCH" or (kind, fields.size) == ("WHILE", 1))
        assert self.unused_conditions.pop(int(fields.handle)) == (int(graph), int(fields.ctx))
        bodies = [self._new_graph() for _ in range(fields.size)]
        self.arrays.append((ctypes.c_void_p * len(bodies))(*bodies))
        ctypes.c_void_p.from_address(fields.getPtr() + _BODIES_AT).value = ctypes.addressof(self.arrays[-1])
        return self._add(graph, after, count, Conditional(int(fields.handle), kind == "WHILE", bodies))

    def _GraphInstantiate(self, graph, flags):
        leaves = {}

        def frozen(graph):
            assert self.graphs[graph], "an empty graph"
            leaves.update((key, x) for key, x in self.graphs[graph].items() if isinstance(x, list))
            nodes = self.graphs[graph].items()
            return [key if isinstance(x, list) else x._replace(bodies=list(map(frozen, x.bodies))) for key, x in nodes]

        self.executables[handle := next(self.handles)] = int(graph), frozen(int(graph)), leaves
        return real.CUgraphExec(handle)

    def _GraphExecDestroy(self, executable):
        del self.executables[int(executable)]

    def _update(self, executable, node, steps):
        graph, _, leaves = self.executables[int(executable)]
        assert graph in self.graphs, "a node is named after its graph was destroyed"
        if [kind for kind, _ in steps] != [kind for kind, _ in leaves[int(node)]]:
            raise Failure("INVALID_VALUE")
        leaves[int(node)] = steps

    def _GraphExecChildGraphNodeSetParams(self, executable, node, child):
        self._update(executable, node, self._flat(child))

    def _GraphExecKernelNodeSetParams(self, executable, node, launch):
        self._update(executable, node, self._setter(launch))

    def _GraphLaunch(self, executable, stream):
        _, nodes, leaves = self.executables[int(executable)]
        self.enqueue(stream, "graph", functools.partial(_run, nodes, dict(leaves)))


def _run(nodes, leaves):
    for node in nodes:
        if not isinstance(node, Conditional):
            for _, work in leaves[node]:
                work()
        elif node.is_loop:
            while _conditions.pop(node.handle):
                _run(node.bodies[0], leaves)
        elif (choice := _conditions.pop(node.handle)) < len(node.bodies):
            _run(node.bodies[choice], leaves)
