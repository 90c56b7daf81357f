"""Factors: the axes of an op's operands and results that move together. In Shardy: OpShardingRule.

An op can be done in pieces along a factor, each piece on the same range of every axis that the factor has. Read as an
einsum, `ij,jk->ik` has the factors i, j and k, of which j is reduced. An op with an indexing map needs no rule.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hlow.analysis.reducers import sole_op
from hlow.indexing import maps
from hlow.indexing.algebra import Index, MultiIndex, Var
from hlow.ir import AnyShape, Dims, Node, Op, Shape, TupleShape, build, make
from hlow.ir.attributes import Range, WindowAxis
from hlow.ir.records import dataclass
from hlow.ir.shapes import other_axes

_ACROSS = (Op.ALL_GATHER, Op.ALL_REDUCE, Op.ALL_TO_ALL, Op.COLLECTIVE_BROADCAST, Op.COLLECTIVE_PERMUTE)


@dataclass(frozen=True)
class Factor:
    """For each operand and each array of the result, the axis that it has there, or None."""

    size: int
    operands: tuple[int | None, ...]
    results: tuple[int | None, ...]

    @property
    def is_reduced(self) -> bool:
        """Then its pieces give partial results, which are still to be combined."""
        return all(axis is None for axis in self.results)


def factors_of(node: Node) -> tuple[Factor, ...]:
    """An axis of size 1 is in none, nor is one along which the op mixes or moves elements."""
    types = [x.type for x in node.operands]
    arrays = [*types, *node.type.leaves()]
    if node.op not in _RULES or not all(isinstance(x, Shape) and x.size and not x.dynamic for x in arrays):
        return ()
    return _cached(node.op, tuple(types), node.attrs_key, node.type)


@functools.lru_cache(maxsize=4096)
def _cached(op: Op, types: tuple[AnyShape, ...], values: tuple[Any, ...], result: AnyShape) -> tuple[Factor, ...]:
    parameters = tuple(build.parameter(i, shape) for i, shape in enumerate(types))
    node = Node(op, parameters, dict(zip(op.row.attrs, values)), result)
    return tuple(factor for factor in _RULES[op](node) if factor.size > 1)


def resized(node: Node, operands: Sequence[Node], results: Sequence[Dims], **attrs: Any) -> Node:
    """The same op on pieces of its operands, giving arrays of these sizes. An iota starts from 0 in every piece."""
    shapes = [shape.with_dims(dims) for shape, dims in zip(node.type.leaves(), results, strict=True)]
    attrs, old = {**node.attrs, **attrs}, node.operands[0].dims if node.operands else ()
    changed = {d: n for d, n in enumerate(operands[0].dims) if n != old[d]} if operands else {}
    match node.op:
        case Op.SLICE:
            attrs["slice"] = [
                Range(0, changed[d], each.stride) if d in changed else each for d, each in enumerate(attrs["slice"])
            ]
        case Op.DYNAMIC_SLICE:
            attrs["dynamic_slice_sizes"] = results[0]
        case Op.GATHER:
            attrs["slice_sizes"] = list(map(min, attrs["slice_sizes"], operands[0].dims))
        case Op.CONVOLUTION if _is_depthwise(node):
            attrs["feature_group_count"] = operands[0].dims[attrs["dim_labels"].input_feature]
        case Op.CUSTOM_CALL:
            shapes = [Shape(x.dtype, dims, x.layout) for x, dims in zip(node.type.leaves(), results)]
            laid_out = zip(attrs["operand_layout_constraints"], operands)
            attrs["operand_layout_constraints"] = [Shape(x.dtype, x.dims, shape.layout) for shape, x in laid_out]
    shape = TupleShape(tuple(shapes)) if isinstance(node.type, TupleShape) else shapes[0]
    return make(node.op, *operands, shape=shape, origin=node.origin, **attrs)


def _along(node: Node, axes: Iterable[int], arrays: int | None = None) -> list[Factor]:
    """Axes that have one number in every result, and in the leading `arrays` operands but for scalars."""
    results = list(node.type.leaves())
    has_them = [bool(x.dims) and (arrays is None or i < arrays) for i, x in enumerate(node.operands)]
    return [
        Factor(results[0].dims[d], tuple(d if has else None for has in has_them), (d,) * len(results)) for d in axes
    ]


def _rank(node: Node) -> int:
    return min(x.rank for x in node.type.leaves())


def _elementwise(node: Node) -> list[Factor]:
    """A bitcast between widths has one more axis on one side."""
    return _along(node, range(min(_rank(node), max((x.shape.rank for x in node.operands), default=_rank(node)))))


def _all_but_dimensions(node: Node) -> list[Factor]:
    if len({x.shape.rank for x in node.operands if x.dims}) > 1:
        return []
    factors = _along(node, other_axes(_rank(node), node.attrs.get("dimensions", ())))
    return [f for f in factors if all(d is None or x.dims[d] == f.size for x, d in zip(node.operands, f.operands))]


def _from_indexing_map(node: Node) -> list[Factor]:
    """A variable is a factor if each operand is read either at just that variable, along one axis, or without it."""
    results = list(node.type.leaves())
    outer = [Var(0, n - 1) for n in results[0].dims]
    inner = [Var(0, n - 1) for n in maps.reduced_sizes(node)] if node.op is Op.REDUCE else []
    reads, bounds = _reads(node, tuple(var.index for var in outer), tuple(var.index for var in inner))
    if any(x.dims and x not in reads for x in node.operands):
        return []
    factors = []
    for d, var in enumerate(outer + inner):
        uses = [_uses(var, x, reads.get(x, ())) for x in node.operands]
        if all(each is not None and len(each) < 2 for each in uses) and not any(var in x.variables for x in bounds):
            axes = tuple(each[0] if each else None for each in uses)
            factors.append(Factor(var.high + 1, axes, (d if d < len(outer) else None,) * len(results)))
    return factors


def _reads(node: Node, at: MultiIndex, step: MultiIndex) -> tuple[dict[Node, MultiIndex], list[Index]]:
    """Where each operand is read for one element, and the indices whose values decide whether it is."""
    reads: dict[Node, MultiIndex] = {}

    def lookup(x: Node, index: MultiIndex, limit: int) -> Index:
        reads[x] = index
        return Var(0, limit).index

    if node.op in maps.MOVES:
        reads[node.operands[0]] = maps.moved(node, at, lookup)
        if node.op is Op.GATHER and node.operands[1] not in reads:  # every start is clamped to 0
            batch = tuple(at[d] for d in other_axes(len(at), node.attrs["offset_dims"]))
            reads[node.operands[1]] = maps.index_part(node.operands[1], node.attrs["index_vector_dim"], batch, 0)
        return reads, []
    if node.op in maps.CHOICES:
        choices = maps.choices(node, at, lookup)
    else:
        step = step or tuple(Var(0, n - 1).index for n in maps.reduced_sizes(node))
        choice = maps.reduced(node, at, step)
        choices = [choice._replace(operand=x) for x in node.operands if x.dims] if choice else []
    reads |= {choice.operand: choice.at for choice in choices}
    return reads, [bound.value for choice in choices for bound in choice.bounds]


def _uses(var: Var, x: Node, at: MultiIndex) -> list[int] | None:
    """The axes of `x` that are read at just `var`; or None, if it is used in any other way."""
    axes = [d for d, index in enumerate(at) if var in index.variables]
    return axes if all(at[d].only_atom is var and x.dims[d] == var.high + 1 for d in axes) else None


def _dot(node: Node) -> list[Factor]:
    (lhs, rhs), attrs = node.operands, node.attrs
    summed = list(zip(attrs["lhs_contracting_dims"], attrs["rhs_contracting_dims"]))
    kept: list[tuple[int | None, int | None]] = list(zip(attrs["lhs_batch_dims"], attrs["rhs_batch_dims"]))
    kept += [(d, None) for d in other_axes(lhs.shape.rank, attrs["lhs_batch_dims"], attrs["lhs_contracting_dims"])]
    kept += [(None, d) for d in other_axes(rhs.shape.rank, attrs["rhs_batch_dims"], attrs["rhs_contracting_dims"])]
    return [
        *(Factor(node.dims[d], pair, (d,)) for d, pair in enumerate(kept)),
        *(Factor(lhs.dims[pair[0]], pair, (None,)) for pair in summed),
    ]


def _is_depthwise(node: Node) -> bool:
    axes, groups = node.attrs["dim_labels"], node.attrs["feature_group_count"]
    return bool(1 < groups == node.operands[0].dims[axes.input_feature] == node.dims[axes.output_feature])


def _convolution(node: Node) -> list[Factor]:
    axes, factors = node.attrs["dim_labels"], []
    features, batches = node.attrs["feature_group_count"], node.attrs["batch_group_count"]
    if batches == 1:
        factors.append(Factor(node.dims[axes.output_batch], (axes.input_batch, None), (axes.output_batch,)))
    if features == 1:
        size = node.operands[1].dims[axes.kernel_input]
        factors.append(Factor(size, (axes.input_feature, axes.kernel_input), (None,)))
    if features == batches == 1 or _is_depthwise(node):
        operands = axes.input_feature if features > 1 else None, axes.kernel_output
        factors.append(Factor(node.dims[axes.output_feature], operands, (axes.output_feature,)))
    return factors


def _scatter(node: Node) -> list[Factor]:
    """Its batching axes, and windows that span an axis. Where updates are added, their other axes are reduced."""
    attrs, count = node.attrs, len(node.operands) // 2
    x, indices, updates = node.operands[0], node.operands[count], node.operands[-1]

    def factor(size: int, in_x: int | None, in_indices: int | None, in_updates: int) -> Factor:
        return Factor(size, (*[in_x] * count, in_indices, *[in_updates] * count), (in_x,) * count)

    spanned = other_axes(x.shape.rank, attrs["inserted_window_dims"], attrs["input_batching_dims"])
    factors = [
        factor(x.dims[d], d, None, window)
        for d, window in zip(spanned, attrs["update_window_dims"])
        if x.dims[d] == updates.dims[window] and d not in attrs["scatter_dims_to_operand_dims"]
    ]
    batching = dict(zip(attrs["scatter_indices_batching_dims"], attrs["input_batching_dims"]))
    batch = other_axes(indices.shape.rank, [attrs["index_vector_dim"]])
    for d, in_updates in zip(batch, other_axes(updates.shape.rank, attrs["update_window_dims"])):
        if d in batching or sole_op(attrs["to_apply"]) is Op.ADD:
            factors.append(factor(indices.dims[d], batching.get(d), d, in_updates))
    return factors


_RULES: dict[Op, Callable[[Node], list[Factor]]] = {
    **{op: _elementwise for op in Op if op.elementwise},
    **dict.fromkeys([Op.MAP, Op.IOTA], _elementwise),
    **dict.fromkeys(maps.MOVES | maps.CHOICES | maps.REDUCTIONS, _from_indexing_map),
    **dict.fromkeys([Op.SORT, Op.CUMULATIVE, Op.REDUCE_SCATTER, *_ACROSS], _all_but_dimensions),
    Op.DOT: _dot,
    Op.CONVOLUTION: _convolution,
    Op.SCATTER: _scatter,
    Op.TOPK: lambda node: _along(node, range(_rank(node) - 1)),
    Op.FFT: lambda node: _along(node, range(_rank(node) - len(node.attrs["fft_length"]))),
    **dict.fromkeys([Op.CHOLESKY, Op.TRIANGULAR_SOLVE], lambda node: _along(node, range(_rank(node) - 2))),
    Op.SELECT_AND_SCATTER: lambda node: _along(
        node, [d for d, axis in enumerate(node.attrs["window"]) if axis == WindowAxis()]
    ),
    Op.CUSTOM_CALL: lambda node: _along(node, range(node.attrs["num_batch_dims"])),
}
