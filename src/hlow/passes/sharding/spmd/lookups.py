"""Ops that look up single rows of a split axis, as an embedding does: each partition serves those that it holds."""

from __future__ import annotations

from collections.abc import Iterator

from hlow.analysis.factors import Factor
from hlow.ir import Node, Op, build, make
from hlow.ir.dtypes import S32, S64
from hlow.ir.shapes import other_axes

_READS = Op.GATHER, Op.DYNAMIC_SLICE


def lookup_factors(node: Node) -> Iterator[Factor]:
    """A read is a sum over such an axis, to which all but one partition add nothing."""
    attrs, count = node.attrs, len(node.operands)
    if node.op in _READS and (node.dtype.bits >= 16 or not node.dtype.is_float):  # some 8-bit floats have no -0
        sizes = attrs["slice_sizes"] if node.op is Op.GATHER else node.dims
        for d in attrs.get("start_index_map", range(len(sizes))):
            if sizes[d] == 1:
                yield Factor(node.operands[0].dims[d], (d, *[None] * (count - 1)), (None,))
    elif node.op is Op.DYNAMIC_UPDATE_SLICE:
        for d, size in enumerate(node.operands[1].dims):
            if size == 1:
                yield Factor(node.dims[d], (d, *[None] * (count - 1)), (d,))
    elif node.op is Op.SCATTER:
        x, arrays = node.operands[0], count // 2
        spanned = other_axes(x.shape.rank, attrs["inserted_window_dims"], attrs["input_batching_dims"])
        sizes = {d: node.operands[-1].dims[window] for d, window in zip(spanned, attrs["update_window_dims"])}
        for d in attrs["scatter_dims_to_operand_dims"]:
            if sizes.get(d, 1) == 1:
                yield Factor(x.dims[d], (*[d] * arrays, *[None] * (arrays + 1)), (d,) * arrays)


def localised(node: Node, operands: list[Node], starts: dict[int, Node]) -> Node | None:
    """Make the indices among `operands` count from the `starts` of the shard. Give which lookups land in it.

    That is a scalar, or for a gather an array along the indices' batch axes. A scatter drops the others itself.
    """
    whole, held = node.operands[0].dims, operands[0].dims
    if node.op not in (Op.GATHER, Op.SCATTER):
        first, inside = len(operands) - len(whole), build.constant(True)
        clamped = [_clamped(x, n - 1) for x, n in zip(operands[first:], whole)]
        wide = S64 if any(x.dtype is S64 for x in (*clamped, *starts.values())) else S32
        operands[first:] = [build.convert(x, wide) for x in clamped]
        for d, start in starts.items():
            at = operands[first + d] = operands[first + d] - build.convert(start, wide)
            inside &= (at >= 0) & (at < held[d])
        return inside
    place, vector_axis = len(operands) // 2, node.attrs["index_vector_dim"]
    mapped = node.attrs["start_index_map" if node.op is Op.GATHER else "scatter_dims_to_operand_dims"]
    indices, parts, landed = operands[place], [], []
    for i, d in enumerate(mapped):
        part = build.slice_along(indices, vector_axis, i, i + 1) if vector_axis < len(indices.dims) else indices
        part = build.convert(_clamped(part, whole[d] - 1) if node.op is Op.GATHER else part, S64)
        if d in starts:
            part -= build.convert(starts[d], S64)
            landed.append((part >= 0) & (part < held[d]))
        parts.append(part)
    operands[place] = build.concatenate(parts, vector_axis)
    if node.op is Op.SCATTER:
        return None
    inside = landed[0]
    for each in landed[1:]:
        inside &= each
    return build.reshape(inside, [indices.dims[d] for d in other_axes(len(indices.dims), [vector_axis])])


def _clamped(index: Node, limit: int) -> Node:
    """In its own type, since a wider one might not hold it."""
    limit = min(limit, index.dtype.max)
    clamped = make(Op.CLAMP, index.filled(0), index, index.filled(limit))
    return build.convert(clamped, S32 if limit <= S32.max else S64)


def where_landed(node: Node, operands: list[Node], result: Node, inside: Node | None) -> Node:
    """The result of the op on localised operands, with no trace of the lookups that were another partition's."""
    if inside is None:
        return result
    if node.op is Op.DYNAMIC_UPDATE_SLICE:
        x, update, *starts = operands
        present = make(Op.DYNAMIC_SLICE, x, *starts, dynamic_slice_sizes=update.dims)
        return result.with_operands([x, build.select(inside, update, present), *starts])
    if node.op is Op.GATHER:
        inside = build.broadcast(inside, result.dims, other_axes(len(result.dims), node.attrs["offset_dims"]))
    nothing = -0j if node.dtype.is_complex else -0.0 if node.dtype.is_float else 0  # so that a -0 stays one
    return build.select(inside, result, nothing)
