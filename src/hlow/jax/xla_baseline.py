"""Time a program on XLA, as the baseline for `hlow profile --against xla`."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.errors import UnsupportedError
from hlow.ir import Dims, Module, Node, Op, build, make
from hlow.ir.dtypes import S32
from hlow.ir.rewrite import Rules, rewrite
from hlow.ir.shapes import other_axes
from hlow.ir.trees import Array, shape_of
from hlow.jax.internals import check_support
from hlow.tools.inspection.roofline import quickest

_RULES = Rules()


def seconds_on_xla(module: Module, arguments: Sequence[Array]) -> float:
    """The quickest call on XLA's CPU back end, with the arguments already there."""
    try:
        import jax  # noqa: F401
    except ImportError as error:
        raise UnsupportedError('a race against XLA needs JAX: pip install ".[jax]" in hlow\'s folder') from error
    check_support()
    from hlow.jax.internals.backends import mlir_of_hlo
    from hlow.jax.internals.xla_cpu import XlaProgram

    if module.entry.effects:
        raise UnsupportedError("a program with side effects cannot be raced, since that takes many calls")
    try:
        program = XlaProgram(mlir_of_hlo(str(for_xla(module))), list(map(shape_of, arguments)), ())
        return quickest(lambda: program.run(arguments)[1])
    except RuntimeError as error:
        raise UnsupportedError(f"XLA cannot run this program: {error}") from None


def for_xla(module: Module) -> Module:
    """In ops that XLA:CPU can run; and without its aliases, since XLA would use up the arguments."""
    return Module(module.name, rewrite(module.entry, _RULES))


@_RULES.on(Op.RAGGED_DOT)
def _dense_dot(node: Node) -> Node:
    """What JAX gives XLA:CPU: one dot, on a copy of the ragged operand for each group, zero outside that group."""
    x, y, sizes = node.operands
    attrs = {name: value for name, value in node.attrs.items() if name in Op.DOT.row.attrs}
    (ragged,), batch, summed = (node.attrs[f"lhs_{role}_dims"] for role in ("ragged", "batch", "contracting"))
    if ragged in batch:
        return make(Op.DOT, x, y, shape=node.shape, **attrs)
    axes = batch + (summed if ragged in summed else other_axes(x.shape.rank, batch, summed))
    count = axes.index(ragged) + 1
    x = _by_group(x, axes[:count], sizes)
    attrs.update(lhs_batch_dims=_shifted(batch), lhs_contracting_dims=_shifted(summed))
    if ragged in summed:
        y = _by_group(y, (attrs["rhs_batch_dims"] + attrs["rhs_contracting_dims"])[:count], sizes)
        attrs.update({name: _shifted(attrs[name]) for name in ("rhs_batch_dims", "rhs_contracting_dims")})
        attrs.update({name: (0, *attrs[name]) for name in ("lhs_batch_dims", "rhs_batch_dims")})
    else:
        attrs["lhs_contracting_dims"] += (0,)
        attrs["rhs_contracting_dims"] += node.attrs["rhs_group_dims"]
    return make(Op.DOT, x, y, shape=node.shape, **attrs)


def _shifted(axes: Dims) -> Dims:
    return tuple(axis + 1 for axis in axes)


def _by_group(x: Node, axes: Dims, sizes: Node) -> Node:
    """With a new first axis, of groups. `axes` are those that the sizes may vary along, and then the ragged one."""
    sizes, rank, groups = build.convert(sizes, S32), sizes.shape.rank, sizes.dims[-1]
    square = (*sizes.dims, groups)
    is_earlier = build.iota(square, rank - 1) < build.iota(square, rank)
    begins = build.reduce(Op.ADD, build.select(is_earlier, build.broadcast(sizes, square, range(rank)), 0), [rank - 1])
    dims = (groups, *x.dims)
    begin, end = (build.broadcast(each, dims, (*_shifted(axes[: rank - 1]), 0)) for each in (begins, begins + sizes))
    at = build.iota(dims, axes[-1] + 1)
    return build.select((at >= begin) & (at < end), build.broadcast(x, dims, range(1, len(dims))), 0)
