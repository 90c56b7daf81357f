"""Choosing the mesh axis for each of an op's factors, by the bytes that the choice would move.

In Shardy: InsertExplicitReshards. An operand is then resharded to suit, so an axis that is in no factor is gathered.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from hlow.analysis.factors import Factor, factors_of
from hlow.analysis.reducers import is_elementwise, monoid_ops, sole_op
from hlow.interpreter import evaluate
from hlow.ir import Node, Op
from hlow.ir.records import dataclass
from hlow.ir.sharding import WHOLE, MeshAxis, Sharding, are_independent, joined
from hlow.ir.trees import flatten
from hlow.passes.sharding.spmd.halos import Halo, Sliding, sliding_factors
from hlow.passes.sharding.spmd.lookups import lookup_factors
from hlow.passes.sharding.spmd.resharding import LATENCY, bytes_between, common_major, major_parts
from hlow.passes.sharding.spmd.shards import Partition, Shard

# How much arithmetic a partition should repeat to be spared the receipt of one byte. A core does about so many
# multiply-adds while it sums a byte of another's; at 64, each device did all of a small batch's weight gradient.
_STEPS_PER_BYTE = 8

# The operands in which an op is linear, taken together. Partial sums may pass through those.
_EVERY = slice(None)
_LINEAR = {
    **dict.fromkeys([Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.CONCATENATE, Op.PAD], _EVERY),
    **dict.fromkeys([Op.BROADCAST, Op.TRANSPOSE, Op.REVERSE, Op.SLICE], _EVERY),
    **dict.fromkeys([Op.DYNAMIC_SLICE, Op.GATHER, Op.DIVIDE], slice(1)),
    Op.DYNAMIC_UPDATE_SLICE: slice(2),
    Op.SELECT: slice(1, 3),
}

Axes = tuple[MeshAxis, ...]  # one for each factor
Offer = tuple[int, MeshAxis]  # a factor's number, and an axis for it


@dataclass
class Assignment:
    """How one instruction is split."""

    partition: Partition
    node: Node
    operands: Sequence[Shard]
    wanted: Sequence[Sharding | None]  # for each array of the result

    def __post_init__(self) -> None:
        node = self.node
        self.results = list(node.type.leaves())
        self.manual = joined(*{x.sharding.manual for x in self.operands})
        self.plain = [factor for factor in factors_of(node) if self._is_usable(factor)]
        arrays = [*(x.shape for x in self.operands), *self.results]
        is_regular = all(shape.size and not shape.dynamic for shape in arrays)
        taken = {factor.operands[0] for factor in self.plain if factor.operands}
        found = sliding_factors(node) if is_regular else ()
        self.sliding: dict[Factor, Sliding] = {f: each for f, each in found if f.operands[0] not in taken}
        self.lookups = [f for f in lookup_factors(node) if f.operands[0] not in taken] if is_regular else []
        self.factors = [*self.plain, *self.sliding, *self.lookups]
        self.passed, self.carriers = self._partial_sums()
        self.axes: Axes = min(dict.fromkeys(self._candidates()), key=self._cost)

    def operand_sharding(self, i: int, axes: Axes) -> Sharding:
        dims = self._dims(self.operands[i].shape.rank, [factor.operands[i] for factor in self.factors], axes)
        return Sharding(dims, self.passed if i in self.carriers else WHOLE, self.operands[i].sharding.manual)

    def result_sharding(self, i: int, axes: Axes) -> Sharding:
        dims = self._dims(self.results[i].rank, [factor.results[i] for factor in self.factors], axes)
        return Sharding(dims, self.passed * self.reduced(axes), self.manual)

    def reduced(self, axes: Axes) -> MeshAxis:
        """Along which the results are partial."""
        total = WHOLE
        for factor, axis in zip(self.factors, axes):
            total *= axis if factor.is_reduced else WHOLE
        return total

    def final_sharding(self, i: int, axes: Axes) -> Sharding:
        """What is wanted, if it can be had; or else what the op makes, summed."""
        made, wanted = self.result_sharding(i, axes), self.wanted[i]
        if wanted and are_independent(*wanted.dims, wanted.unreduced, made.manual):
            return wanted
        return made._replace(unreduced=WHOLE)

    def _dims(self, rank: int, places: Sequence[int | None], axes: Axes) -> Axes:
        by_place = dict(zip(places, axes))
        return tuple(by_place.get(d, WHOLE) for d in range(rank))

    def _is_usable(self, factor: Factor) -> bool:
        if self.node.op is Op.REDUCE and factor.is_reduced:
            return _has_neutral_value(self.node, [x.local for x in self.operands[len(self.results) :]])
        # A scatter's partial sums would each be rounded to a narrow type.
        return not (self.node.op is Op.SCATTER and factor.is_reduced and self.results[0].dtype.is_narrow_float)

    def _partial_sums(self) -> tuple[MeshAxis, Sequence[int]]:
        """The axis along which partial sums go through the op as they are, and the operands that carry them."""
        node, wanted = self.node, self.wanted[0] if len(self.wanted) == 1 else None
        held = [
            i
            for i, x in enumerate(self.operands)
            if wanted and x.sharding.unreduced and x.sharding.unreduced == wanted.unreduced
        ]
        if not held:
            return WHOLE, ()
        linear = _LINEAR.get(node.op, slice(0))
        if node.op in (Op.MULTIPLY, Op.DOT, Op.CONVOLUTION):
            linear = slice(held[0], held[0] + 1)
        elif (node.op is Op.REDUCE and sole_op(node.attrs["to_apply"]) is Op.ADD) or (
            node.op is Op.CONVERT and node.operands[0].dtype.is_float and node.dtype.is_float
        ):
            linear = _EVERY
        carriers = range(len(self.operands))[linear]
        axis = self.operands[held[0]].sharding.unreduced
        is_exact = node.op is not Op.DIVIDE or not node.dtype.is_integer
        return (
            (axis, carriers) if held[0] in carriers and is_exact and are_independent(axis, self.manual) else (WHOLE, ())
        )

    def _candidates(self) -> Iterator[Axes]:
        """Each is greedy: it takes the shardings of the result and the operands, in some order, while they fit."""
        order = sorted(range(len(self.operands)), key=lambda i: -self.operands[i].shape.nbytes)
        given = [self._offers(self.operands[i].sharding, [f.operands[i] for f in self.factors]) for i in order]
        given = [offers for offers in given if offers]
        wanted = [
            offer
            for i, sharding in enumerate(self.wanted)
            if sharding
            for offer in self._offers(sharding, [factor.results[i] for factor in self.plain])
        ]
        rest = [offer for offers in given for offer in offers]
        yield self._filled(wanted + rest)
        for offers in given[:3]:
            yield self._filled(offers + rest + wanted)
        is_local = [not factor.is_reduced and factor in self.plain for factor in self.factors]
        local = [(number, axis) for number, axis in wanted + rest if is_local[number]]
        yield self._filled(local)
        if stranded := self._stranded():  # an all-to-all to another axis may be cheaper than a gather
            free = [number for number, each in enumerate(is_local) if each]
            moved = [(n, axis) for axis in stranded for n in free if self.factors[n].size % axis.size == 0]
            yield self._filled(local + moved)

    def _offers(self, sharding: Sharding, places: Sequence[int | None]) -> list[Offer]:
        return [(number, sharding.dims[d]) for number, d in enumerate(places) if d is not None and sharding.dims[d]]

    def _stranded(self) -> list[MeshAxis]:
        """The axes that split an operand where the op has no plain factor."""
        return [
            axis
            for i, x in enumerate(self.operands)
            for d, axis in enumerate(x.sharding.dims)
            if axis and all(factor.operands[i] != d for factor in self.plain)
        ]

    def _filled(self, offers: Sequence[Offer]) -> Axes:
        axes = [WHOLE] * len(self.factors)
        for number, offered in offers:
            present, others = axes[number], [*axes[:number], *axes[number + 1 :], self.manual, self.passed]
            for axis in major_parts(offered):
                if axis.size <= present.size or common_major(self.factors[number].size, present, axis) != present:
                    break
                if are_independent(axis, *others) and self._may_split(self.factors[number], axis):
                    axes[number] = axis
                    break
        return tuple(axes)

    def _may_split(self, factor: Factor, axis: MeshAxis) -> bool:
        """Code that hlow did not write is never shown padding. A collective's members must hold the same range."""
        attrs = self.node.attrs
        if self.node.op is Op.CUSTOM_CALL:
            return factor.size % axis.size == 0
        if "channel_id" in attrs:
            groups = attrs.get("replica_groups") or attrs.get("source_target_pairs", ())
            by_partition = attrs["channel_id"] > 0 and attrs.get("use_global_device_ids", True) and groups
            count = len(axis.positions)
            return bool(by_partition) and all(len({axis.positions[p % count] for p in g}) == 1 for g in groups)
        return True

    def _cost(self, axes: Axes) -> float:
        cost = math.prod(-(-factor.size // axis.size) for factor, axis in zip(self.factors, axes)) / _STEPS_PER_BYTE
        for i, x in enumerate(self.operands):
            target = self.operand_sharding(i, axes)
            if not self.partition.has_begun(x, target):
                cost += bytes_between(x.shape, x.sharding, target)
        for i, shape in enumerate(self.results):
            cost += bytes_between(shape, self.result_sharding(i, axes), self.final_sharding(i, axes))
        for factor, axis in zip(self.factors, axes):
            if axis and factor in self.sliding:
                x, halo = self.operands[0], Halo(self.sliding[factor], factor.size, axis.size)
                row = math.prod(self.operand_sharding(0, axes).shard_dims(x.shape.dims)) // halo.held
                cost += sum(LATENCY + (b - a) * row * x.shape.dtype.itemsize for shift, a, b in halo.pieces() if shift)
        return cost


def _has_neutral_value(node: Node, initial: Sequence[Node]) -> bool:
    """For a reduction's shards to start from: a known identity, or an initial value that may count many times."""
    reducer = node.attrs["to_apply"]
    if sole_op(reducer) is Op.ADD or monoid_ops(reducer):
        return True
    if not is_elementwise(reducer) or any(x.op is not Op.CONSTANT for x in initial):
        return False
    once = [x.attrs["value"] for x in initial]
    return all(a == b for a, b in zip(once, flatten(evaluate(reducer, once * 2))))
