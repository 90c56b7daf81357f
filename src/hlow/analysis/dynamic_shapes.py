"""Whether a program has bounded dynamic shapes, and so needs the dynamic padder."""

from __future__ import annotations

from hlow.ir import Module, Node, Op

_SIZE_OPS = (Op.GET_DIMENSION_SIZE, Op.SET_DIMENSION_SIZE, Op.DYNAMIC_RESHAPE)


def is_size_op(node: Node) -> bool:
    """Whether it is one of the ops and custom calls that exist only for dynamic shapes."""
    return node.op in _SIZE_OPS or node.attrs.get("custom_call_target") in ("PadToStatic", "SliceToDynamic")


def has_dynamic_shapes(module: Module) -> bool:
    if any(leaf.dynamic for shape in module.entry.parameter_shapes for leaf in shape.leaves()):
        return True
    if not module.entry.ops.isdisjoint(_SIZE_OPS):
        return True
    return any(is_size_op(node) for computation in module.computations() for node in computation.callers)
