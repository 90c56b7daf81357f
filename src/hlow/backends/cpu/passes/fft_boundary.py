"""Let FFTs read a program's complex arguments, and write its results, interleaved as they are in memory."""

from __future__ import annotations

from hlow.ir import Computation, Node, Op, TupleShape, build
from hlow.ir.library_calls import SHORT_FFT
from hlow.ir.rewrite import rebuild


def interleave_fft_boundaries(entry: Computation) -> Computation:
    """Save the passes that would split a complex argument and join a complex result. Runs before `split_complex`.

    Before:
        parts = (f32[8], f32[8]) library-call(real(z), imag(z), roots)
        ROOT w = c64[8] complex(parts.0, parts.1)
    After:
        ROOT w = (c64[8]) library-call(z, roots)
    """
    if not any(map(_is_transform, entry.nodes)):
        return entry
    transforms: dict[Node, Node] = {}

    def interleave(old: Node, node: Node) -> Node:
        if _is_transform(old):
            argument = _split_argument(old)
            transforms[old] = node.with_operands([argument, node.operands[-1]]) if argument else node
            return transforms[old]
        if source := _joined_transform(old, entry):
            call = transforms[source]
            return build.element(Node(call.op, call.operands, call.attrs, TupleShape((old.type,)), call.origin), 0)
        return node

    return rebuild(entry, interleave)


def _is_transform(node: Node) -> bool:
    return node.op is Op.LIBRARY_CALL and node.attrs["name"] == SHORT_FFT


def _back_through_reshapes(x: Node) -> list[Node]:
    chain = [x]
    while chain[-1].op is Op.RESHAPE:
        chain += chain[-1].operands
    return chain


def _split_argument(transform: Node) -> Node | None:
    """The argument whose parts a transform reads."""
    match [_back_through_reshapes(x)[-1] for x in transform.operands]:
        case [Node(Op.REAL, [z]), Node(Op.IMAG, [same]), _] if z is same and z.dtype.is_complex:
            return z if z.op is Op.PARAMETER else None
    return None


def _joined_transform(node: Node, entry: Computation) -> Node | None:
    """The transform whose results are only the parts of `node`, which is only a result."""
    if node.op is not Op.COMPLEX or entry.users[node] != [entry.root] or entry.root.op is not Op.TUPLE:
        return None
    real, imag = map(_back_through_reshapes, node.operands)
    match real[-1], imag[-1]:
        case Node(Op.GET_TUPLE_ELEMENT, [x], {"index": 0}), Node(Op.GET_TUPLE_ELEMENT, [same], {"index": 1}):
            if x is same and _is_transform(x) and all(len(entry.users[each]) == 1 for each in real + imag):
                return x
    return None
