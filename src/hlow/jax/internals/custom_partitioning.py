"""The custom calls by which JAX asks a partitioner to call back into Python while it compiles.

They come from `custom_partitioning`, `inspect_array_sharding` and callbacks with `partitioned=True`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax._src import custom_partitioning
from jax._src.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from hlow.errors import Source, Span
from hlow.frontends import parse
from hlow.frontends.shardings import read_shardings
from hlow.ir import Node, Shape, TupleShape
from hlow.ir.host_calls import opaque_of
from hlow.ir.sharding import WHOLE, Sharding
from hlow.jax.internals.inspectors import INSPECTORS
from hlow.passes.sharding.spmd.partitioner import Scope
from hlow.passes.sharding.spmd.shards import Shard

xla: Any = xla_client
jax_side: Any = custom_partitioning


def partition_call(
    scope: Scope, node: Node, operands: Sequence[Shard], wanted: Sequence[Sharding | None], *, is_first: bool
) -> Sequence[Shard] | None:
    """A program is read again for `explain`, but an inspector is told only if it `is_first` time."""
    target = node.attrs["custom_call_target"]
    if target == "InspectSharding":
        if is_first:
            sharding = operands[0].sharding
            INSPECTORS[opaque_of(node)](_for_xla(sharding._replace(manual=WHOLE) if sharding.is_split else sharding))
        return operands
    if target.startswith("partitioned_"):
        return scope.on_shards(node.with_attrs(custom_call_target=target.removeprefix("partitioned_")), operands)
    return _by_its_own_rule(scope, node, operands, wanted) if target == "CustomSPMDPartitioning" else None


def _by_its_own_rule(
    scope: Scope, node: Node, operands: Sequence[Shard], wanted: Sequence[Sharding | None]
) -> Sequence[Shard]:
    key, results = opaque_of(node), list(node.type.leaves())
    shapes, given = [_shape_for_xla(x.shape) for x in operands], [_for_xla(x.sharding) for x in operands]
    shape = xla.Shape.tuple_shape(list(map(_shape_for_xla, results)))
    can_infer = getattr(jax_side._sharding_callbacks[key], "infer_sharding_from_operands", None)  # not in newer JAX
    if can_infer and not any(wanted):
        proposed = jax_side._custom_partitioning_infer_sharding_from_operands(shapes, given, shape, key)
    else:
        proposed = xla.HloSharding.tuple_sharding(shape, [_for_xla(each or Sharding()) for each in wanted])
    code, taken, made = jax_side._custom_partitioning_partition(shapes, given, shape, proposed, key)
    with mlir.make_ir_context():
        body = parse(str(ir.Module.parse(code)), "<custom_partitioning>").entry

    def read(sharding: Any, shape: Shape) -> Sharding:
        text = str(sharding)
        (found,) = read_shardings(text, [shape], scope.partition.count, Span(Source("<sharding>", text), 0, len(text)))
        return found or Sharding.replicated(shape.rank)

    why = "as its custom partitioning asks"
    local = [scope.laid_out(x, read(each, x.shape), why) for x, each in zip(operands, taken)]
    found = scope.call(body, [Shard(x.local, x.local.shape, Sharding.replicated(x.shape.rank)) for x in local])
    arrays = found if isinstance(body.result_shape, TupleShape) else [found]
    manual = operands[0].sharding.manual if operands else WHOLE
    return [
        Shard(x.local, shape, read(each, shape)._replace(manual=manual))
        for x, shape, each in zip(arrays, results, made.tuple_elements())
    ]


def _for_xla(sharding: Sharding) -> Any:
    return xla.HloSharding.from_string(str(sharding))


def _shape_for_xla(shape: Shape) -> Any:
    return xla.Shape.array_shape(shape.dtype.numpy, shape.dims)
