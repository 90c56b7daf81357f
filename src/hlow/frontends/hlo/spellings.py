"""Instructions that HLO text spells otherwise than the op table does: older and newer forms, and asynchronous pairs."""

from __future__ import annotations

from typing import Any

from hlow.errors import ShapeError
from hlow.frontends.hlo.values import as_dictionary
from hlow.ir import AnyShape, Node, Op, Shape, TupleShape, build, make
from hlow.ir.attributes import API_VERSIONS, Attr, Kind
from hlow.ir.dtypes import PRED, U8
from hlow.ir.ops import BY_TEXT

# Hints to XLA's own passes and back ends. None changes what is computed.
_HINTS = """
    async_execution_thread backend_config constrain_layout control-predecessors convolution_kind
    cross_program_prefetch_index custom_call_schedule domain execution_thread frontend_attributes is_composite
    is_stable mode operand_precision origin original_value outer_dimension_partitions outfeed_shape
    output_to_operand_aliasing parameter_replication result_accuracy schedule sharding statistics
"""
_IGNORED = frozenset(_HINTS.split())
# What XLA's back ends attach to a call of their libraries.
_LIBRARY_HINTS = frozenset(["literal", "padding_type"])

# Attributes that `respelled` turns into those of the table.
OTHER_ATTRS = {
    Op.CONDITIONAL: {"true_computation": Attr(Kind.COMPUTATION), "false_computation": Attr(Kind.COMPUTATION)},
    Op.CUSTOM_CALL: {"to_apply": Attr(Kind.COMPUTATION), "opaque": Attr(Kind.STRING)},
    Op.COMPARE: {"order": Attr(Kind.WORD)},
    Op.CALL: {"calls": Attr(Kind.COMPUTATION)},
    Op.ALL_REDUCE: {"all_reduce_id": Attr(Kind.INT)},
    Op.GATHER: {name: Attr(Kind.INTS) for name in ("output_window_dims", "elided_window_dims", "window_bounds")}
    | {"gather_dims_to_operand_dims": Attr(Kind.INTS)},
}
_RENAMED = {
    "opaque": "backend_config",
    "all_reduce_id": "channel_id",
    "output_window_dims": "offset_dims",
    "elided_window_dims": "collapsed_slice_dims",
    "gather_dims_to_operand_dims": "start_index_map",
    "window_bounds": "slice_sizes",
}
_COMPARISONS = {
    "equal-to": "EQ",
    "not-equal-to": "NE",
    "less-than": "LT",
    "less-than-or-equal-to": "LE",
    "greater-than": "GT",
    "greater-than-or-equal-to": "GE",
}
# No rule can check an op of hlow's own that is told its result, and native code would trust it. Such ops are not read.
_READABLE = {text: op for text, op in BY_TEXT.items() if not (op.row.own and op.row.declared)}
OPS = _READABLE | dict.fromkeys(_COMPARISONS, Op.COMPARE)
OPS |= {"cross-replica-sum": Op.ALL_REDUCE, "domain": Op.COPY, "async-start": Op.CALL}
# An asynchronous op does its work at its start, and its later steps pass the result along.
OPS |= {f"{text}-start": op for text, op in _READABLE.items()}
LATER_STEPS = frozenset(f"{text}-{step}" for text in [*BY_TEXT, "async"] for step in ("update", "done"))


def is_hint(op: Op, attr: str) -> bool:
    return attr in _IGNORED or (op is Op.CUSTOM_CALL and attr in _LIBRARY_HINTS)


def result_of_start(opcode: str, shape: AnyShape | None) -> AnyShape | None:
    """The result's shape, out of the tuple of buffers that an asynchronous start is declared with."""
    if opcode == "all-reduce-start" or shape is None:
        return shape
    if not isinstance(shape, TupleShape) or len(shape.elements) < 2:
        raise ShapeError(f"{opcode} must give a tuple of its operands and its result, not {shape}", attr="shape")
    return shape.elements[0 if opcode == "copy-start" else 1]


def respelled(opcode: str, op: Op, shape: AnyShape | None, operands: list[Node], attrs: dict[str, Any]) -> list[Node]:
    """Bring `attrs` to the table's form, in place, and give the operands."""
    if op in OTHER_ATTRS:
        for name in attrs.keys() & _RENAMED.keys():
            attrs[_RENAMED[name]] = attrs.pop(name)
    if "operand_precision" in attrs:
        attrs["operand_precision"] = tuple(map(str.lower, attrs["operand_precision"]))
    if op is Op.COMPARE:
        _respell_comparison(opcode, operands, attrs)
    elif op is Op.CONDITIONAL and "true_computation" in attrs and "false_computation" in attrs:
        attrs["branch_computations"] = attrs.pop("true_computation"), attrs.pop("false_computation")
    elif op is Op.CALL and "calls" in attrs:
        attrs["to_apply"] = attrs.pop("calls")
    elif op is Op.CUSTOM_CALL:
        if "to_apply" in attrs:
            attrs["called_computations"] = (attrs.pop("to_apply"),)
        # XLA's own TopK has a dictionary too, without saying that it is typed.
        is_typed = attrs.get("api_version") == API_VERSIONS[-1] or attrs.get("custom_call_target") == "TopK"
        if is_typed and (config := as_dictionary(attrs.get("backend_config", ""))):
            attrs["backend_config"] = config
    elif op is Op.BITCAST_CONVERT and len(operands) == 1 and isinstance(shape, Shape):
        return [_with_pred_as_byte(operands[0], shape)]
    elif op is Op.BROADCAST:
        attrs.setdefault("dimensions", ())
    elif (op, len(operands)) in ((Op.DYNAMIC_SLICE, 2), (Op.DYNAMIC_UPDATE_SLICE, 3)):
        return operands[:-1] + _scalar_starts(operands[0], operands[-1])
    return operands


def _respell_comparison(opcode: str, operands: list[Node], attrs: dict[str, Any]) -> None:
    if opcode in _COMPARISONS:
        attrs["direction"] = _COMPARISONS[opcode]
    if "order" in attrs:
        attrs["type"] = _type_for_order(attrs.pop("order"), operands)
    if attrs.get("type") in ("FLOAT", "SIGNED", "UNSIGNED"):
        del attrs["type"]


def _with_pred_as_byte(x: Node, result: Shape) -> Node:
    """The operand for a bitcast whose shapes count a pred as 8 bits, as XLA may. In StableHLO it is one."""
    if not isinstance(x.type, Shape) or (x.dtype is PRED) == (result.dtype is PRED):
        return x
    old, new = (U8 if dtype is PRED else dtype for dtype in (x.dtype, result.dtype))
    try:
        as_bytes = make(Op.BITCAST_CONVERT, build.convert(x, old), shape=result.with_dtype(new))
    except ShapeError:
        return x
    return build.convert(as_bytes, result.dtype)


def _type_for_order(order: str, operands: list[Node]) -> str:
    if order not in ("PARTIAL", "TOTAL"):
        raise ShapeError(f"order must be PARTIAL or TOTAL, not {order}", attr="order")
    of_floats = all(isinstance(x.type, Shape) and x.dtype.is_float for x in operands)
    return "TOTALORDER" if order == "TOTAL" and of_floats else ""


def _scalar_starts(x: Node, starts: Node) -> list[Node]:
    """Starts used to come as one vector."""
    if not isinstance(x.type, Shape) or not isinstance(starts.type, Shape) or starts.dims != (x.shape.rank,):
        return [starts]
    return build.scalars(starts)
