"""Cost analysis: the FLOPs and bytes of a kernel, by its shapes alone. In XLA: HloCostAnalysis."""

from __future__ import annotations

import math

from hlow.analysis.heroes import hero_of, updated_operands
from hlow.buffers.thunks import Launch
from hlow.indexing import maps
from hlow.ir import Computation, Node, Op

_READ_PART = (Op.SLICE, Op.DYNAMIC_SLICE, Op.GATHER)
_NO_ARITHMETIC = (Op.ARITHMETIC_FENCE, Op.CONVERT, Op.BITCAST_CONVERT, Op.SELECT)


def instructions_in(fusion: Computation) -> list[Node]:
    """Those of a pipeline's stages too."""
    return [x for node in fusion.nodes for x in (node.attrs["calls"].nodes if node.op is Op.FUSION else [node])]


def name_of(node: Node) -> str:
    """Its op, as a user would call it."""
    if node.op is Op.HOST_CALL:
        return str(node.attrs["request"].root.op)
    return str(node.attrs["name"] if node.op is Op.LIBRARY_CALL else node.op)


def flops_of(fusion: Computation) -> int:
    """A function such as exp counts as one. Sorts and library calls count as none."""
    return sum(map(flops_at, instructions_in(fusion)))


def flops_at(node: Node) -> int:
    result = next(node.type.leaves(), None)
    if result is None or not result.dtype.is_float or node.op in _NO_ARITHMETIC:
        return 0
    if node.op in (Op.DOT, Op.RAGGED_DOT):
        summed = node.attrs["lhs_contracting_dims"]
        is_shared_out = node.op is Op.RAGGED_DOT and node.attrs["lhs_ragged_dims"][0] in summed
        sums = math.prod(result.dims[1:]) if is_shared_out else result.size
        return 2 * sums * math.prod(node.operands[0].dims[d] for d in summed)
    if node.op is Op.CONVOLUTION:
        weights = node.operands[1].shape
        features: int = weights.dims[node.attrs["dim_labels"].kernel_output]
        return 2 * result.size * weights.size // features
    if node.op in maps.REDUCTIONS:
        return result.size * math.prod(maps.reduced_sizes(node))
    if node.op is Op.SCATTER:
        return node.operands[-1].shape.size
    if node.op is Op.FMA:
        return 2 * result.size
    return result.size if node.op.elementwise or node.op is Op.CUMULATIVE else 0


def bytes_of(launch: Launch) -> int:
    """Each array counts once; but only the part that is sliced out of it, or updated in it."""
    fusion: Computation = launch.node.attrs["calls"]
    hero = hero_of(fusion)
    updated = updated_operands(hero) if hero else ()
    read = sum(_bytes_read(x, fusion) for x in fusion.parameters if x not in updated)
    if hero and updated:
        updates = hero.operands[-len(updated) :] if hero.op is Op.SCATTER else hero.operands[1:2]
        return read + sum(x.shape.nbytes for x in updates)
    return read + sum(each.nbytes for each in launch.outputs)


def _bytes_read(parameter: Node, fusion: Computation) -> int:
    users = fusion.users[parameter]
    if all(user.op in _READ_PART and user.operands[0] is parameter for user in users):
        return min(sum(user.shape.nbytes for user in users), parameter.shape.nbytes)
    return parameter.shape.nbytes
