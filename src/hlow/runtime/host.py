"""Serving a program's host calls. In XLA: the custom-call, infeed and outfeed thunks."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.errors import ExecutionError
from hlow.ir import Computation, Node, Op, TupleShape
from hlow.ir.attributes import Config
from hlow.ir.host_calls import HostServices, opaque_of
from hlow.ir.trees import Array, store, unflatten
from hlow.passes.trap_nans import TRAP_TARGET
from hlow.runtime.custom_calls.c_calls import call_c, call_c_on_stream
from hlow.runtime.custom_calls.registry import CustomCallTarget, find_target, register_custom_call
from hlow.runtime.feeds import Feed


class Host(HostServices):
    """One executable's feeds, random state and custom calls."""

    def __init__(self, device: str = "interpreter") -> None:
        super().__init__()
        self.device = device
        self.infeed = Feed("infeed")
        self.outfeed = Feed("outfeed")

    def on(self, device: str) -> Host:
        """A host with the same feeds, for the same program on another device."""
        other = copy.copy(self)
        other.device = device
        return other

    def check(self, request: Computation) -> None:
        if request.root.op is Op.CUSTOM_CALL:
            find_target(request.root, self.device)

    def takes_device_memory(self, request: Computation) -> bool:
        node = request.root
        return node.op is Op.CUSTOM_CALL and find_target(node, self.device).convention == "stream"

    def call_on_stream(self, request: Computation, stream: int, addresses: Sequence[int]) -> None:
        call_c_on_stream(find_target(request.root, self.device).address or 0, request.root, stream, addresses)

    def call(self, request: Computation, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        node = request.root
        if node.op is Op.CUSTOM_CALL:
            target = find_target(node, self.device)
            if target.convention == "views":
                _call_on_views(target, node, inputs, outputs)
            elif target.address is None:
                _call_python(target, node, inputs, list(outputs))
            else:
                call_c(target.address, str(target.convention), node, inputs, outputs)
            return
        try:
            if node.op is Op.INFEED:
                store(self.infeed.get(), list(outputs), node, "the infeed queue")
            else:
                self.outfeed.put(unflatten(node.operands[0].type, inputs))
        except ExecutionError as error:
            raise ExecutionError(error.message, node.span) from None


def _call_on_views(target: CustomCallTarget, node: Node, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    try:
        target.function(inputs, outputs, **_keywords(node))
    except ExecutionError as error:
        raise ExecutionError(error.message, node.span) from None
    except Exception as error:
        raise _failure(node, error) from error


def _name(node: Node) -> str:
    return f'the custom call "{node.attrs["custom_call_target"]}"'


def _failure(node: Node, error: Exception) -> ExecutionError:
    return ExecutionError(f"{_name(node)} raised {type(error).__name__}: {error}", node.span)


def _call_python(target: CustomCallTarget, node: Node, inputs: Sequence[Array], outputs: list[Array]) -> None:
    # Copies, since the function may keep or change them, and the program reuses its memory.
    arrays = [np.array(x, order="C") for x in inputs]
    try:
        if target.convention == "buffers":
            results = tuple(np.zeros_like(x) for x in outputs)
            target.function(arrays, list(results), **_keywords(node))
        else:
            operands = unflatten(TupleShape(tuple(x.type for x in node.operands)), arrays)
            results = target.function(*operands, **_keywords(node))
    except Exception as error:
        raise _failure(node, error) from error
    is_listed = isinstance(results, list) and isinstance(node.type, TupleShape)
    store(tuple(results) if is_listed else results, outputs, node, _name(node))


def _keywords(node: Node) -> dict[str, Any]:
    config = node.attrs["backend_config"]
    if isinstance(config, Config):
        return config.as_dict()
    return {"opaque": opaque_of(node)} if config else {}


def _report_nan(counters: Sequence[Any], _: object, *, what: str, place: int) -> None:
    loops = " within".join(f" iteration {counter}" for counter in reversed(counters))
    raise ExecutionError(f"{what} made a NaN from operands with none" + (f", in loop{loops}" if loops else ""))


register_custom_call(TRAP_TARGET, _report_nan, convention="views")
