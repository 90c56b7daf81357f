"""A manual computation (shard_map) as HLO carries it for Shardy: a call, between two custom calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hlow.errors import Span, UnsupportedError
from hlow.frontends import shardings
from hlow.frontends.hlo.values import unescaped
from hlow.frontends.lexer import QUOTED
from hlow.frontends.patterns import regex
from hlow.frontends.shardy import ShardyReader, entering, leaving
from hlow.ir import Computation, Node, Op, build
from hlow.ir.sharding import MARKS, WHOLE

_BODY = "xla.sdy.manual_computation_body"
_MESH = regex(r"([\w.$-]{1,200}+) = #sdy\.mesh(<[^<>]*+>)")
_NOTE = regex(rf"xla\.sdy\.(\w++)=({QUOTED})")


def meshes_in(frontend_attributes: str) -> dict[str, str]:
    return dict(_MESH.findall(frontend_attributes.replace('\\"', '"')))


def notes_in(frontend_attributes: str) -> dict[str, str]:
    return {name: unescaped(text[1:-1]) for name, text in _NOTE.findall(frontend_attributes)}


def edge(target: str, operands: Sequence[Node], notes: Mapping[str, str], reader: ShardyReader, span: Span) -> Node:
    """The result of one of those custom calls."""
    cross, name = (entering, "in_shardings") if target == shardings.GLOBAL_TO_LOCAL else (leaving, "out_shardings")
    written = reader.read_for(notes.get(name), operands, span)
    manual = reader.with_manual(notes.get("manual_axes"), written, span)
    results = [cross(x, each, WHOLE, manual) for x, each in zip(operands, written)]
    return results[0] if len(results) == 1 else build.tuple_of(results)


def refuse_nesting(computations: Mapping[str, Computation]) -> None:
    """A callee is read before its caller, and so without knowing which axes are manual around it."""
    pending = [computation for name, computation in computations.items() if name.startswith(_BODY)]
    seen = set(map(id, pending))
    while pending:
        for node in pending.pop().nodes:
            if node.op is Op.CUSTOM_CALL and node.attrs["custom_call_target"] in MARKS[1:]:
                raise UnsupportedError("a shard_map inside another can be read from StableHLO, but not HLO", node.span)
            fresh = [callee for callee in node.callees if id(callee) not in seen]
            seen.update(map(id, fresh))
            pending += fresh
