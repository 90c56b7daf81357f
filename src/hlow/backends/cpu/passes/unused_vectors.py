"""Spare a decomposition the eigenvectors or singular vectors that nothing reads, which are most of its work."""

from __future__ import annotations

from hlow.ir import Computation, Node, Op, TupleShape, make
from hlow.ir.rewrite import CONTROL_FLOW, map_callees, rebuild

# For each library call, the options that only fill in some results, and those results' numbers.
_FILLED_BY = {
    "eigh": {"vectors": {0}},
    "svd": {"vectors": {1, 2}},
    "real_eig": {"left": {2}, "right": {3}},
    "complex_eig": {"left": {1}, "right": {2}},
    "real_schur": {"vectors": {1}},
    "complex_schur": {"vectors": {1}},
}


def drop_unused_vectors(computation: Computation) -> Computation:
    """JAX asks for them even in `eigvalsh`.

    Before:
        d = (f32[1,9,9], f32[1,9], s32[1]) library-call(a), name=eigh, options={lower,vectors}
        ROOT w = f32[1,9] get-tuple-element(d), index=1
    After:
        d = (f32[1,9,9], f32[1,9], s32[1]) library-call(a), name=eigh, options={lower}
        ROOT w = f32[1,9] get-tuple-element(d), index=1
    """

    def change(old: Node, node: Node) -> Node:
        if old.op is Op.LIBRARY_CALL and old.attrs["name"] in _FILLED_BY:
            users = computation.users[old]
            if old is not computation.root and all(user.op is Op.GET_TUPLE_ELEMENT for user in users):
                return _with_only(node, {user.attrs["index"] for user in users})
        return map_callees(node, drop_unused_vectors) if old.op in CONTROL_FLOW else node

    return rebuild(computation, change)


def _with_only(call: Node, used: set[int]) -> Node:
    needless = {option for option, results in _FILLED_BY[call.attrs["name"]].items() if used.isdisjoint(results)}
    if needless.isdisjoint(call.attrs["options"]):
        return call
    attrs = {**call.attrs, "options": [option for option in call.attrs["options"] if option not in needless]}
    shapes = list(call.type.leaves())
    if attrs["name"] == "svd":
        attrs.update(p=1, q=1)
        for result, axis in (1, 1), (2, 2):  # U's columns, and the rows of V's adjoint
            shapes[result] = shapes[result].with_dims(
                [1 if d == axis else n for d, n in enumerate(shapes[result].dims)]
            )
    return make(Op.LIBRARY_CALL, *call.operands, shape=TupleShape(tuple(shapes)), origin=call.origin, **attrs)
