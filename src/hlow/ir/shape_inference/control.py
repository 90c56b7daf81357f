"""Shape inference for tuples, calls, control flow and side effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import ShapeError
from hlow.ir.attributes import Alias
from hlow.ir.dtypes import PRED, S32, U64
from hlow.ir.limits import check_tuple
from hlow.ir.shape_inference import checks
from hlow.ir.shape_inference.checks import Callee, as_array
from hlow.ir.shapes import TOKEN, AnyShape, Shape, TupleShape


def declared(*operands: AnyShape, result: AnyShape, **attrs: Any) -> AnyShape:
    return result


def unchanged(x: AnyShape, *others: AnyShape) -> AnyShape:
    return x


def tupled(*elements: AnyShape) -> TupleShape:
    return check_tuple(TupleShape(elements))


def tuple_element(x: AnyShape, *, index: int) -> AnyShape:
    if not isinstance(x, TupleShape) or not 0 <= index < len(x.elements):
        raise ShapeError(f"{x} has no element {index}", attr="index")
    return x.elements[index]


def call(*operands: AnyShape, to_apply: Callee) -> AnyShape:
    checks.call(to_apply, operands, None, "to_apply")
    return to_apply.result_shape


def fusion(*operands: AnyShape, calls: Callee, kind: str, rows: int) -> AnyShape:
    checks.call(calls, operands, None, "calls")
    return calls.result_shape


def while_loop(state: AnyShape, *, condition: Callee, body: Callee) -> AnyShape:
    checks.call(condition, [state], Shape(PRED), "condition")
    checks.call(body, [state], state, "body")
    return state


def loop(*operands: Shape, condition: Callee, body: Callee, trip_count: int) -> AnyShape:
    state = TupleShape(operands[: len(list(body.result_shape.leaves()))])
    checks.call(condition, operands, Shape(PRED), "condition")
    checks.call(body, operands, state, "body")
    return state


def conditional(which: AnyShape, *operands: AnyShape, branch_computations: Sequence[Callee]) -> AnyShape:
    if which != Shape(S32) and (which != Shape(PRED) or len(operands) != 2):
        raise ShapeError(f"the choice must be s32[], or pred[] between two branches, not {which}")
    if not operands or len(operands) != len(branch_computations):
        raise ShapeError(f"expected one operand for each of {len(branch_computations)} branches, not {len(operands)}")
    for operand, branch in zip(operands, branch_computations):
        checks.call(branch, [operand], branch_computations[0].result_shape, "branch_computations")
    return branch_computations[0].result_shape


def switch(which: Shape, *operands: Shape, branch_computations: Sequence[Callee]) -> AnyShape:
    checks.scalar_of(Shape(S32), which, "the choice")
    if not branch_computations:
        raise ShapeError("expected at least one branch", attr="branch_computations")
    result = TupleShape(tuple(branch_computations[0].result_shape.leaves()))
    for branch in branch_computations:
        checks.call(branch, operands, result, "branch_computations")
    return result


def after_all(*tokens: AnyShape) -> Shape:
    for token in tokens:
        if token != TOKEN:
            raise ShapeError(f"expected a token, not {token}")
    return TOKEN


def infeed(token: AnyShape, *, result: AnyShape, infeed_config: str) -> AnyShape:
    after_all(token)
    if not isinstance(result, TupleShape) or result.elements[1:] != (TOKEN,):
        raise ShapeError(f"the result must be a pair of the data and a token, not {result}")
    return result


def outfeed(data: AnyShape, token: AnyShape, **attrs: Any) -> Shape:
    return after_all(token)


def custom_call(
    *operands: AnyShape,
    result: AnyShape,
    operand_layout_constraints: Sequence[AnyShape],
    output_to_operand_aliasing: Sequence[Alias],
    **attrs: Any,
) -> AnyShape:
    if operand_layout_constraints and tuple(operand_layout_constraints) != operands:
        raise ShapeError(f"expected a layout for each of {list(operands)}", attr="operand_layout_constraints")
    checks.aliases(output_to_operand_aliasing, operands, result, "output_to_operand_aliasing")
    return result


def rng(a: Shape, b: Shape, *, result: AnyShape, distribution: str) -> Shape:
    out = as_array(result)
    checks.kind(out, "f" if distribution == "rng_normal" else "psuf")
    for bound in (a, b):
        checks.scalar_of(out, bound, "a distribution's parameter")
    return out


def rng_bit_generator(state: Shape, *, result: AnyShape, algorithm: str) -> AnyShape:
    if not isinstance(result, TupleShape) or len(result.elements) != 2 or result.elements[0] != state:
        raise ShapeError(f"the result must be a pair of the state {state} and the bits, not {result}")
    checks.kind(state, "su")
    checks.kind(as_array(result.elements[1]), "suf")
    return result


def rng_state(*, delta: int) -> Shape:
    return Shape(U64, (2,))
