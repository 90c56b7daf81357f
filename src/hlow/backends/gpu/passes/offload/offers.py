"""A match of some instructions to one library call, which is offered to the library and may be refused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from hlow.backends.gpu.descriptions import ProblemDescription
from hlow.ir import Dims, Node, Op, Shape, TupleShape, build, make
from hlow.ir.dtypes import F32
from hlow.ir.records import dataclass
from hlow.ir.shapes import inverse_permutation


class Relayout(NamedTuple):
    """A transpose, and then a reshape."""

    order: Dims
    dims: Dims

    def apply(self, x: Node) -> Node:
        return build.reshape(build.transpose(x, self.order), self.dims)

    def undo(self, x: Node, dims: Dims) -> Node:
        return build.transpose(build.reshape(x, [dims[d] for d in self.order]), inverse_permutation(self.order))


@dataclass(frozen=True)
class Offer:
    """A library call that could stand for some instructions, of which only the last is used by any other."""

    description: ProblemDescription
    covered: tuple[Node, ...]
    operands: tuple[tuple[Node, Callable[[Node], Node]], ...]  # an instruction, and how to lay it out for the library
    stored: Dims  # the result's axes, as they lie in memory
    moves: tuple[Relayout, ...]  # from that to the last instruction's result

    def described(self, **changes: Any) -> Offer:
        return replace(self, description=replace(self.description, **changes))

    def widened(self) -> Offer:
        """With narrow float operands converted to f32. TF32 holds them exactly."""

        def wide(lay_out: Callable[[Node], Node]) -> Callable[[Node], Node]:
            return lambda x: build.convert(lay_out(x), F32)

        lhs, rhs = (view._replace(dtype=F32) for view in (self.description.lhs, self.description.rhs))
        operands = tuple((x, wide(lay_out)) for x, lay_out in self.operands)
        return replace(self, operands=operands).described(lhs=lhs, rhs=rhs, may_use_tf32=True)

    def as_stored(self, x: Node) -> Node:
        """An array like the last instruction's result, laid out like the library's."""
        for move, dims in reversed(list(zip(self.moves, [self.stored, *[move.dims for move in self.moves]]))):
            x = move.undo(x, dims)
        return x

    def built(self, new: Mapping[Node, Node]) -> Node:
        described = self.description
        call = make(
            Op.LIBRARY_CALL,
            *[lay_out(new[x]) for x, lay_out in self.operands],
            shape=TupleShape((Shape(described.result.dtype, self.stored),)),
            origin=self.covered[0].origin,
            name=described.kind.value,
            description=described,
        )
        result = build.element(call, 0)
        for move in self.moves:
            result = move.apply(result)
        return result
