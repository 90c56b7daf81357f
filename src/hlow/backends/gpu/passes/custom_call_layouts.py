"""Layout assignment for the custom calls that see device memory. In XLA: part of GpuLayoutAssignment."""

from __future__ import annotations

from hlow.backends.gpu.runtime.custom_calls import is_ptx
from hlow.decompositions.layouts import major_to_minor
from hlow.ir import Computation, Node, Op, TupleShape, build
from hlow.ir.host_calls import HostServices, declared_operands
from hlow.ir.rewrite import CONTROL_FLOW, rebuild
from hlow.ir.shapes import inverse_permutation


def in_declared_layouts(entry: Computation, host: HostServices) -> Computation:
    """Transpose around each such call, so that it finds each array in the layout that it names."""

    def sees_device_memory(call: Node) -> bool:
        if call.op is not Op.HOST_CALL:
            return False
        request = call.attrs["request"]
        return is_ptx(request.root) or host.takes_device_memory(request)

    return rebuild(entry, lambda old, node: _laid_out(node) if sees_device_memory(old) else node, into=CONTROL_FLOW)


def _laid_out(call: Node) -> Node:
    node = call.attrs["request"].root
    given, made = ([major_to_minor(x) for x in each.leaves()] for each in (declared_operands(node), node.type))
    shapes = [x.with_dims(x.dims[d] for d in order) for x, order in zip(call.type.leaves(), made)]
    operands = tuple(map(build.transpose, call.operands, given))
    new = Node(Op.HOST_CALL, operands, call.attrs, TupleShape(tuple(shapes)), call.origin)
    return build.tuple_of(map(build.transpose, build.elements(new), map(inverse_permutation, made))) if shapes else new
