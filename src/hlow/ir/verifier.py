"""The verifier of a whole graph. In XLA: HloVerifier.

`make` checks each node, but `with_operands` and `with_attrs` take the caller's word.
"""

from __future__ import annotations

from hlow.errors import ShapeError
from hlow.ir.graph import Computation, Node, make
from hlow.ir.limits import check_expansion, check_size
from hlow.ir.module import Module
from hlow.ir.ops import Op
from hlow.ir.shape_inference import checks
from hlow.ir.shapes import TupleShape


def verify(program: Module | Computation) -> None:
    """Raise a ShapeError at the first instruction that is ill-typed or out of place."""
    module = program if isinstance(program, Module) else Module(program.name, program)
    for computation in module.computations():
        if module is program:  # the limits are on what users write, and passes nest more, as a fusion does
            check_expansion(*computation.extent, computation.root.span)
        _verify_parameters(computation)
        for node in computation.nodes:
            _verify_node(node)
    entry = module.entry
    checks.aliases(module.aliases, entry.parameter_shapes, entry.result_shape, "input_output_alias")
    inputs = TupleShape(entry.parameter_shapes)
    for names, shape in (module.input_names, inputs), (module.output_names, entry.result_shape):
        if names and len(names) != len(list(shape.leaves())):
            raise ShapeError(f"expected a name for each array of {shape}, not {len(names)}")


def _verify_parameters(computation: Computation) -> None:
    for i, parameter in enumerate(computation.parameters):
        if parameter.op is not Op.PARAMETER or parameter.attrs["number"] != i:
            raise ShapeError(f"{computation.name}: expected parameter({i}), not {parameter}", parameter.span)
    for node in computation.nodes[len(computation.parameters) :]:
        if node.op is Op.PARAMETER:
            raise ShapeError(f"{computation.name} uses a parameter of another computation", node.span)


def _verify_node(node: Node) -> None:
    make(node.op, *node.operands, shape=node.type, origin=node.origin, **node.attrs)
    for leaf in node.type.leaves():
        check_size(leaf, node.span)
