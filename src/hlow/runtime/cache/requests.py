"""A program's host calls as JSON, so that a cache hit can serve them without parsing the program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from hlow.errors import Source, Span
from hlow.ir import Computation, Node, Op, build
from hlow.ir.host_calls import request_for
from hlow.runtime.cache.encoding import decoded, encoded

Rename = Callable[[str], str]


def as_json(requests: Sequence[Computation], path: str, rename: Rename) -> Any:
    """Only places in the text called `path` are kept. A call that is listed twice stays one, since it has one state."""
    numbers = {node: i for i, node in enumerate(dict.fromkeys(request.root for request in requests))}
    return [[_call_as_json(_renamed(node, rename), path) for node in numbers], [numbers[x.root] for x in requests]]


def from_json(saved: Any, source: Source, rename: Rename) -> list[Computation]:
    calls, numbers = saved
    requests = [request_for(_renamed(_call_from_json(call, source), rename)) for call in calls]
    return [requests[number] for number in numbers]


def _call_as_json(node: Node, path: str) -> Any:
    place = (node.span.start, node.span.end) if node.span and node.span.source.path == path else None
    origin, operands = node.origin and node.origin._replace(span=None), tuple(x.type for x in node.operands)
    return encoded((node.op.name, operands, tuple(node.attrs.items()), node.type, origin, place))


def _call_from_json(call: Any, source: Source) -> Node:
    op, operands, attrs, result, origin, place = decoded(call)
    parameters = tuple(build.parameter(i, shape) for i, shape in enumerate(operands))
    if place:
        origin = origin._replace(span=Span(source, *place))
    return Node(Op[op], parameters, dict(attrs), result, origin)


def _renamed(node: Node, rename: Rename) -> Node:
    is_named = node.op is Op.CUSTOM_CALL
    return node.with_attrs(custom_call_target=rename(node.attrs["custom_call_target"])) if is_named else node
