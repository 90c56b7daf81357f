"""What a running program asks of the process around it: custom calls, infeed and outfeed."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from hlow.ir import AnyShape, Computation, Node, TupleShape, build
from hlow.ir.attributes import Config
from hlow.ir.trees import Array

INITIAL_RNG_STATE = 0x7012395  # as in XLA


class HostServices:
    """A program's random state, which is all that a program with no requests needs. `runtime.host` serves those."""

    device = ""

    def __init__(self) -> None:
        self._rng_state = INITIAL_RNG_STATE
        self._rng_lock = threading.Lock()

    def check(self, request: Computation) -> None:
        """Refuse a request that cannot be served, while compiling."""
        raise NotImplementedError

    def call(self, request: Computation, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Serve a request. The arrays are its operands' and its result's, depth first; `outputs` are written."""
        raise NotImplementedError

    def takes_device_memory(self, request: Computation) -> bool:
        """Whether a request is for `call_on_stream`."""
        raise NotImplementedError

    def call_on_stream(self, request: Computation, stream: int, addresses: Sequence[int]) -> None:
        """Let a request queue its own work on a GPU, on the addresses of those arrays."""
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
    """A custom call's operands, in the layouts that it wants them in."""
    return TupleShape(node.attrs["operand_layout_constraints"] or tuple(x.type for x in node.operands))


def aliased_leaves(node: Node) -> list[tuple[int, int]]:
    """Each array of a custom call's result that shares memory with an array of its operands, and that one."""
    operands = declared_operands(node)
    return [
        pair
        for alias in node.attrs["output_to_operand_aliasing"]
        for pair in zip(_leaves_at(node.type, alias.output), _leaves_at(operands, (alias.operand, *alias.path)))
    ]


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
