"""What a running program asks of the process around it: custom calls, infeed and outfeed."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from hlow.ir import AnyShape, Computation, Node, Shape, TupleShape, build
from hlow.ir.attributes import Config
from hlow.ir.shapes import inverse_permutation
from hlow.ir.trees import Array

INITIAL_RNG_STATE = 0x7012395  # as in XLA
TRAP_TARGET = "hlow.trap_nans"  # the custom call that reports a NaN
_ALIGNMENT = 64  # XLA's buffers have it, so C code may count on it


class CallSite(ABC):
    """A request, bound to what serves it.

    It is served on *buffers*: the bytes of each array of its operands and then of its result, depth first, in the
    layouts that it declares. An aliased result and its operand are one buffer.
    """

    # If it needs no Python: `i64 (argument, ptr buffers, ptr run_id)`, and that argument. This gives 0, or an error
    # for `raise_error`. The buffers must be aligned, and the id is a word that is 0 when a run begins.
    native = 0, 0
    has_state = False  # of its own, which another site for the same call would not share

    def __init__(self, node: Node) -> None:
        self.node = node
        self.operands, self.results = list(declared_operands(node).leaves()), list(node.type.leaves())
        self.shapes, self.aliases = self.operands + self.results, aliased_leaves(node)

    @abstractmethod
    def __call__(self, buffers: Sequence[Array]) -> None: ...

    def raise_error(self, error: int) -> None:
        raise NotImplementedError

    def new_buffers(self) -> list[Array]:
        """For a device that serves it on copies."""
        memory = [np.zeros(shape.nbytes + _ALIGNMENT, np.uint8) for shape in self.shapes]
        return [x[-x.ctypes.data % _ALIGNMENT :][: shape.nbytes] for x, shape in zip(memory, self.shapes)]

    def call_on_new(self, buffers: Sequence[Array]) -> None:
        """Serve it on `new_buffers`, whose operands are filled. As in a plan, an aliased result starts as a copy."""
        passed = list(buffers)
        for result, operand in self.aliases.items():
            passed[operand] = buffers[len(self.operands) + result]
            passed[operand][...] = buffers[operand]
        self(passed)


class HostServices:
    """A program's random state, which is all that a program with no requests needs. `runtime.host` serves those."""

    device = ""

    def __init__(self) -> None:
        self._rng_state = INITIAL_RNG_STATE
        self._rng_lock = threading.Lock()

    def bind(self, request: Computation) -> CallSite:
        """Find what serves a request, as a program is loaded; or refuse it."""
        raise NotImplementedError

    def bind_on_stream(self, request: Computation) -> Callable[[int, Sequence[int]], None] | None:
        """If a request queues its own work on a GPU: what does so, given a stream and the addresses of its buffers."""
        raise NotImplementedError

    def advance_rng(self, delta: int) -> Array:
        """Add to the 128-bit random counter, and give what it was, low word first."""
        with self._rng_lock:
            old = self._rng_state
            self._rng_state = (old + delta) % (1 << 128)
        return np.array(divmod(old, 1 << 64)[::-1], np.uint64)


def request_for(node: Node) -> Computation:
    """A custom call, infeed or outfeed, alone in a computation whose parameters are its operands."""
    parameters = build.parameters_like(node.operands)
    return Computation("request", parameters, node.with_operands(parameters))


def declared_operands(node: Node) -> TupleShape:
    """A request's operands, in the layouts that it wants them in."""
    return TupleShape(node.attrs.get("operand_layout_constraints") or tuple(x.type for x in node.operands))


def laid_out(shape: Shape, buffer: Array) -> Array:
    """A view of bytes as an array of this shape and layout."""
    if shape.layout is None:
        return np.ndarray(shape.dims, shape.dtype.numpy, buffer)
    stored = np.ndarray([shape.dims[d] for d in shape.major_to_minor], shape.dtype.numpy, buffer)
    return stored.transpose(inverse_permutation(shape.major_to_minor))


def aliased_leaves(node: Node) -> dict[int, int]:
    """For each array of a request's result that shares memory with an array of its operands, that one."""
    operands = declared_operands(node)
    return dict(
        pair
        for alias in node.attrs.get("output_to_operand_aliasing", ())
        for pair in zip(_leaves_at(node.type, alias.output), _leaves_at(operands, (alias.operand, *alias.path)))
    )


def _leaves_at(shape: AnyShape, path: Sequence[int]) -> range:
    """Which of a shape's arrays lie under a tuple path."""
    first = 0
    for index in path:
        assert isinstance(shape, TupleShape)
        first += len(list(TupleShape(shape.elements[:index]).leaves()))
        shape = shape.elements[index]
    return range(first, first + len(list(shape.leaves())))


def opaque_of(node: Node) -> bytes:
    config = node.attrs["backend_config"]
    return (config.text if isinstance(config, Config) else str(config)).encode(errors="surrogateescape")
