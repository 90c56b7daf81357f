"""Spare a decomposition the eigenvectors or singular vectors that nothing reads, which are most of its work."""

from __future__ import annotations

from hlow.ir import Computation, Node, Op, TupleShape, make
from hlow.ir.rewrite import CONTROL_FLOW, map_callees, rebuild

# The results that hold each library call's vectors. A general eig keeps its own: without them LAPACK finds the values
# in another order, which would not pair with the vectors that another program takes from the same matrix.
_VECTORS = {"eigh": {0}, "svd": {1, 2}, "real_schur": {1}, "complex_schur": {1}}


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
        if old.op is Op.LIBRARY_CALL and old.attrs["name"] in _VECTORS and "vectors" in old.attrs["options"]:
            users, vectors = computation.users[old], _VECTORS[old.attrs["name"]]
            is_read = any(user.op is not Op.GET_TUPLE_ELEMENT or user.attrs["index"] in vectors for user in users)
            return node if is_read or old is computation.root else _without_vectors(node)
        return map_callees(node, drop_unused_vectors) if old.op in CONTROL_FLOW else node

    return rebuild(computation, change)


def _without_vectors(call: Node) -> Node:
    attrs = {**call.attrs, "options": [option for option in call.attrs["options"] if option != "vectors"]}
    shapes = list(call.type.leaves())
    if attrs["name"] == "svd":
        attrs.update(p=1, q=1)
        for result, axis in (1, 1), (2, 2):  # U's columns, and the rows of V's adjoint
            shapes[result] = shapes[result].with_dims(
                [1 if d == axis else n for d, n in enumerate(shapes[result].dims)]
            )
    return make(Op.LIBRARY_CALL, *call.operands, shape=TupleShape(tuple(shapes)), origin=call.origin, **attrs)
