"""Ops on arrays whose StableHLO form is not quite HLO's. A `dynamic_` op is its static twin once its sizes fold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hlow.errors import ShapeError, UnsupportedError
from hlow.frontends.mlir.tree import Dense
from hlow.frontends.patterns import regex
from hlow.frontends.shardings import constrained
from hlow.frontends.stablehlo.importer import Handler, Site
from hlow.ir import Dims, Node, Op, Shape, TupleShape, build, make
from hlow.ir.attributes import ConvAxes, Padding, Range, WindowAxis
from hlow.ir.dtypes import S32
from hlow.ir.shapes import UNKNOWN, inverse_permutation
from hlow.ir.sharding import Sharding
from hlow.ir.slices import take_many

_FORMAT = regex(r"e([0-9]{1,9})m([0-9]{1,9})")


def constant_of(site: Site) -> Node:
    shape, values = site.get("value", Dense)
    values.flags.writeable = False  # other programs may share it
    node = Node(Op.CONSTANT, (), {"value": values}, shape if values.ndim == shape.rank else Shape(shape.dtype))
    return node if values.ndim == shape.rank else site.emit(Op.BROADCAST, node, shape=shape, dimensions=())


def _per_axis(**lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    if len({len(values) for values in lists.values()}) > 1:
        raise ShapeError(f"{', '.join(lists)} must have one entry for each axis", attr=next(iter(lists)))
    return list(zip(*lists.values()))


def _sized_by(site: Site, sizes: Node) -> Shape:
    """The result's type, whose sizes an operand gives. As in XLA, that need not be known if they are written too."""
    if UNKNOWN not in site.shape.dims and not site.shape.dynamic and site.importer.fold(sizes) is None:
        return site.shape
    return site.sized(site.shape, site.known(sizes, "the sizes"))


def broadcast_to(x: Node, shape: Shape, axes: Dims) -> Node:
    """Unlike HLO's broadcast, this one also stretches axes of size 1."""
    if 1 in x.dims and len(axes) == len(x.dims) and all(0 <= d < shape.rank for d in axes):
        kept = [i for i, d in enumerate(axes) if x.dims[i] != 1 or shape.dims[d] == 1]
        x, axes = build.reshape(x, [x.dims[i] for i in kept]), tuple(axes[i] for i in kept)
    if len(axes) > 1 and len(axes) == len(x.dims):
        x, axes = build.transpose(x, inverse_permutation(axes)), tuple(sorted(axes))
    return make(Op.BROADCAST, x, shape=shape, dimensions=axes)


def _broadcast(site: Site) -> Node:
    (x,), leading = site.arrays(1), site.ints("sizes", None) or site.ints("broadcast_sizes", ())
    shape = site.sized(site.shape, leading + x.dims)
    return broadcast_to(x, shape, tuple(range(len(leading), shape.rank)))


def _dynamic_broadcast(site: Site) -> Node:
    x, sizes = site.arrays(2)
    return broadcast_to(x, _sized_by(site, sizes), site.ints("dimensions"))


def _dynamic_iota(site: Site) -> Node:
    return site.translate(Op.IOTA, shape=_sized_by(site, site.arrays(1)[0]))


def _dynamic_reshape(site: Site) -> Node:
    x, sizes = site.arrays(2)
    if site.shape.dynamic and sizes.dims == (site.shape.rank,):
        return site.translate(Op.DYNAMIC_RESHAPE, x, *build.scalars(build.convert(sizes, S32)))
    return site.emit(Op.RESHAPE, x, shape=_sized_by(site, sizes))


def _get_dimension_size(site: Site) -> Node:
    node = site.translate(Op.GET_DIMENSION_SIZE, *site.operands)
    (x,), (axis,) = node.operands, node.attrs["dimensions"]
    if axis in x.shape.dynamic or not site.importer.specializing:
        return node
    return build.constant(x.dims[axis], S32)


def _slice(site: Site) -> Node:
    lists = {name: site.ints(name) for name in ("start_indices", "limit_indices", "strides")}
    return site.translate(Op.SLICE, *site.operands, slice=[Range(*each) for each in _per_axis(**lists)])


def _real_dynamic_slice(site: Site) -> Node:
    x, starts, limits, strides = site.arrays(4)
    rank, steps = x.shape.rank, site.known(strides, "the strides", x.shape.rank)
    if site.importer.fold(starts) is not None:
        bounds = zip(site.known(starts, "the starts", rank), site.known(limits, "the limits", rank), steps)
        return site.translate(Op.SLICE, x, slice=[Range(*each) for each in bounds])
    # JAX spells a dynamic slice of symbolic size with `limits = starts + sizes`.
    if limits.op is Op.ADD and starts in limits.operands:
        first, second = limits.operands
        sizes = site.known(second if first is starts else first, "the sizes", rank)
    else:
        sizes = site.shape.dims if UNKNOWN not in site.shape.dims else site.known(starts, "the starts")
    if set(steps) - {1} or starts.dims != (rank,):
        raise UnsupportedError(f"{site.op.name}: starts that vary need strides of 1", site.span)
    return site.translate(Op.DYNAMIC_SLICE, x, *build.scalars(starts), dynamic_slice_sizes=sizes)


def _pad(site: Site) -> Node:
    lists = {name: site.ints(name) for name in ("edge_padding_low", "edge_padding_high", "interior_padding")}
    return site.translate(Op.PAD, *site.operands, padding=[Padding(*each) for each in _per_axis(**lists)])


def _dynamic_pad(site: Site) -> Node:
    x, value, *amounts = site.arrays(5)
    lists = [site.known(each, "the padding", x.shape.rank) for each in amounts]
    return site.translate(Op.PAD, x, value, padding=[Padding(*each) for each in zip(*lists)])


def _dynamic_gather(site: Site) -> Node:
    x, indices, sizes = site.arrays(3)
    return site.translate(Op.GATHER, x, indices, slice_sizes=site.known(sizes, "the slice sizes"))


def _torch_index_select(site: Site) -> Node:
    x, indices = site.arrays(2)
    axis, batch = site.get("dim", int), site.get("batch_dims", int)
    axis = axis + x.shape.rank if axis < 0 else axis
    batch = batch + indices.shape.rank if batch < 0 else batch
    if not 0 <= batch <= axis < x.shape.rank:
        raise ShapeError(f"dim must be an axis of {x.type} after the batch axes", attr="dim")
    return take_many(x, axis, indices, batch)


def window_of(site: Site, sizes: Dims, padding: Sequence[Dims] | None = None) -> list[WindowAxis]:
    ones = (1,) * len(sizes)
    padding = padding or site.rows("padding", ()) or [(0, 0)] * len(sizes)
    if any(len(pair) != 2 for pair in padding):
        raise ShapeError("padding must be a low and a high amount for each axis", attr="padding")
    lists = {name: site.ints(name, ()) or ones for name in ("window_strides", "lhs_dilation", "rhs_dilation")}
    reversal = site.ints("window_reversal", ()) or (False,) * len(sizes)
    rows = _per_axis(window=sizes, padding=padding, **lists, window_reversal=reversal)
    return [WindowAxis(n, stride, low, high, lhs, rhs, bool(flip)) for n, (low, high), stride, lhs, rhs, flip in rows]


def precision_of(site: Site) -> tuple[str, ...]:
    words = tuple(str(word).lower() for word in site.get("operand_precision", list, ()))
    if not set(words) <= {"default", "high", "highest"}:
        raise ShapeError("a precision must be DEFAULT, HIGH or HIGHEST", attr="operand_precision")
    return () if set(words) <= {"default"} else (words * 2)[:2]


def _convolution(site: Site, x: Node, kernel: Node, padding: Sequence[Dims] | None = None) -> Node:
    axes = site.get("dim_labels", ConvAxes)
    if sorted([axes.kernel_input, axes.kernel_output, *axes.kernel_spatial]) != list(range(kernel.shape.rank)):
        raise ShapeError(f"the labels must cover each axis of {kernel.type}", attr="dim_labels")
    window = window_of(site, tuple(kernel.dims[d] for d in axes.kernel_spatial), padding)
    return site.translate(
        Op.CONVOLUTION, x, kernel, window=window, dim_labels=axes, operand_precision=precision_of(site)
    )


def _dynamic_conv(site: Site) -> Node:
    x, kernel, amounts = site.arrays(3)
    flat = site.known(amounts, "the padding", 2 * (x.shape.rank - 2))
    return _convolution(site, x, kernel, list(zip(flat[::2], flat[1::2])))


def _compare(site: Site) -> Node:
    kind = site.unnamed(1, "compare_type", str, "")
    direction = site.unnamed(0, "direction", str)
    return site.translate(Op.COMPARE, *site.operands, direction=direction, type=kind if kind == "TOTALORDER" else "")


def _reduce_precision(site: Site) -> Node:
    if "format" not in site.attrs:
        return site.translate(Op.REDUCE_PRECISION, *site.operands)
    if not (bits := _FORMAT.fullmatch(site.get("format", str))):
        raise ShapeError("expected a format such as e5m10", attr="format")
    return site.translate(Op.REDUCE_PRECISION, *site.operands, exponent_bits=int(bits[1]), mantissa_bits=int(bits[2]))


def _rng(site: Site) -> Node:
    a, b, sizes = site.arrays(3)
    distribution = "rng_" + site.get("rng_distribution", str).lower()
    if manual := site.importer.meshes.manual:  # these devices draw numbers of their own
        a = constrained(a, Sharding(manual=manual))
    return site.emit(Op.RNG, a, b, shape=_sized_by(site, sizes), distribution=distribution)


def rng_bits(site: Site, state: Node, dims: Dims | None = None) -> Node:
    shape = site.type
    if dims is not None and isinstance(shape, TupleShape) and len(bits := list(shape.leaves())) == 2:
        shape = TupleShape((state.type, site.sized(bits[1], dims)))
    algorithm = "rng_" + site.get("rng_algorithm", str).lower()
    return site.emit(Op.RNG_BIT_GENERATOR, state, shape=shape, algorithm=algorithm)


HANDLERS: dict[str, Handler] = {
    "stablehlo.constant": constant_of,
    "stablehlo.broadcast": _broadcast,
    "stablehlo.broadcast_in_dim": lambda site: broadcast_to(site.arrays(1)[0], site.shape, site.ints("dimensions")),
    "stablehlo.dynamic_broadcast_in_dim": _dynamic_broadcast,
    "stablehlo.dynamic_iota": _dynamic_iota,
    "stablehlo.dynamic_reshape": _dynamic_reshape,
    "stablehlo.get_dimension_size": _get_dimension_size,
    "stablehlo.slice": _slice,
    "stablehlo.real_dynamic_slice": _real_dynamic_slice,
    "stablehlo.pad": _pad,
    "stablehlo.dynamic_pad": _dynamic_pad,
    "stablehlo.dynamic_gather": _dynamic_gather,
    "stablehlo.torch_index_select": _torch_index_select,
    "stablehlo.convolution": lambda site: _convolution(site, site.arrays(2)[0], site.operands[1]),
    "stablehlo.dynamic_conv": _dynamic_conv,
    "stablehlo.compare": _compare,
    "stablehlo.reduce_precision": _reduce_precision,
    "stablehlo.rng": _rng,
    "stablehlo.rng_bit_generator": lambda site: rng_bits(site, site.arrays(1)[0]),
    "arith.constant": constant_of,
    "chlo.constant": constant_of,
    "sdy.constant": constant_of,
}
