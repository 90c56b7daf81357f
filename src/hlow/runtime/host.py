"""Serving a program's host calls. In XLA: the custom-call, infeed and outfeed thunks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from hlow.errors import ExecutionError
from hlow.ir import Computation, Node, Op, TupleShape
from hlow.ir.attributes import Config
from hlow.ir.host_calls import TRAP_TARGET, CallSite, HostServices, laid_out, opaque_of
from hlow.ir.trees import Array, store, unflatten
from hlow.runtime.custom_calls.registry import (
    PYTHON_CONVENTIONS,
    CustomCallTarget,
    find_target,
    name_of,
    register_custom_call,
)
from hlow.runtime.feeds import Feed


class Host(HostServices):
    """One executable's feeds, random state and custom calls."""

    def __init__(self, device: str = "interpreter") -> None:
        super().__init__()
        self.device = device
        self.infeed = Feed("infeed")
        self.outfeed = Feed("outfeed")
        self._sites: WeakValueDictionary[tuple[Node, str], CallSite] = WeakValueDictionary()

    def on(self, device: str) -> Host:
        """A host with the same feeds, for the same program on another device."""
        other = copy.copy(self)
        other.device = device
        return other

    def bind(self, request: Computation) -> CallSite:
        key = request.root, self.device  # a loop's body may be emitted twice, but each of its calls has one state
        return self._sites.get(key) or self._sites.setdefault(key, self._new_site(request.root))

    def _new_site(self, node: Node) -> CallSite:
        if node.op is not Op.CUSTOM_CALL:
            return _FeedSite(node, self.infeed if node.op is Op.INFEED else self.outfeed)
        target = find_target(node, self.device)
        if target.convention in PYTHON_CONVENTIONS:
            return _PythonSite(node, target)
        from hlow.runtime.custom_calls import c_calls, ffi  # they need LLVM, which the interpreter does without

        if target.convention == "ffi":
            return ffi.TypedSite(node, target, _device_number)
        return c_calls.UntypedSite(node, target)

    def bind_on_stream(self, request: Computation) -> Callable[[int, Sequence[int]], None] | None:
        node = request.root
        if node.op is not Op.CUSTOM_CALL or (target := find_target(node, self.device)).convention != "stream":
            return None
        from hlow.runtime.custom_calls.c_calls import call_on_stream

        return partial(call_on_stream, node, target)


def _device_number() -> int:
    from hlow.runtime.collectives.communicator import device_number

    return device_number()


class _FeedSite(CallSite):
    def __init__(self, node: Node, feed: Feed) -> None:
        super().__init__(node)
        self.feed = feed

    def __call__(self, buffers: Sequence[Array]) -> None:
        node, arrays = self.node, list(map(laid_out, self.shapes, buffers))
        try:
            if node.op is Op.INFEED:
                store(self.feed.get(), arrays, node, "the infeed queue")
            else:
                self.feed.put(unflatten(node.operands[0].type, arrays))
        except ExecutionError as error:
            raise ExecutionError(error.message, node.span) from None


class _PythonSite(CallSite):
    def __init__(self, node: Node, target: CustomCallTarget) -> None:
        super().__init__(node)
        self.target = target

    def __call__(self, buffers: Sequence[Array]) -> None:
        arrays, count = list(map(laid_out, self.shapes, buffers)), len(self.operands)
        inputs, outputs = arrays[:count], arrays[count:]
        if self.target.convention == "views":
            self._call_on_row_major_views(inputs, outputs)
        elif self.target.convention == "in-place":
            _call_on_views(self.target, self.node, inputs, outputs)
        else:
            _call_on_copies(self.target, self.node, inputs, outputs)

    def _call_on_row_major_views(self, inputs: list[Array], outputs: list[Array]) -> None:
        """An array in another layout is copied, and so is an input that writing an output would change."""
        aliased = self.aliases.values()
        inputs = [np.array(x, order="C", copy=True if i in aliased else None) for i, x in enumerate(inputs)]
        written = [np.asarray(x, order="C") for x in outputs]
        _call_on_views(self.target, self.node, inputs, written)
        for output, result in zip(outputs, written):
            if result is not output:
                output[...] = result


def _call_on_views(target: CustomCallTarget, node: Node, inputs: Sequence[Array], outputs: list[Array]) -> None:
    try:
        target.function(inputs, outputs, **_keywords(node))
    except ExecutionError as error:
        raise ExecutionError(error.message, node.span) from None
    except Exception as error:
        raise _failure(node, error) from error


def _failure(node: Node, error: Exception) -> ExecutionError:
    return ExecutionError(f"{name_of(node)} raised {type(error).__name__}: {error}", node.span)


def _call_on_copies(target: CustomCallTarget, node: Node, inputs: Sequence[Array], outputs: list[Array]) -> None:
    # The function may keep or change its arrays, and the program reuses its memory.
    arrays = [np.array(x, order="C") for x in inputs]
    try:
        if target.convention == "buffers":
            results = tuple(np.zeros_like(x, order="C") for x in outputs)
            target.function(arrays, list(results), **_keywords(node))
        else:
            operands = unflatten(TupleShape(tuple(x.type for x in node.operands)), arrays)
            results = target.function(*operands, **_keywords(node))
    except Exception as error:
        raise _failure(node, error) from error
    is_listed = isinstance(results, list) and isinstance(node.type, TupleShape)
    store(tuple(results) if is_listed else results, outputs, node, name_of(node))


def _keywords(node: Node) -> dict[str, Any]:
    config = node.attrs["backend_config"]
    if isinstance(config, Config):
        return config.as_dict()
    return {"opaque": opaque_of(node)} if config else {}


def _report_nan(counters: Sequence[Any], _: object, *, what: str, place: int) -> None:
    loops = " within".join(f" iteration {counter}" for counter in reversed(counters))
    raise ExecutionError(f"{what} made a NaN from operands with none" + (f", in loop{loops}" if loops else ""))


register_custom_call(TRAP_TARGET, _report_nan, convention="views")
register_custom_call("dce_sink", lambda *_, **__: None, convention="in-place")  # JAX's way to keep a value computed
