"""Reduce and reduce-window inside an element: a sequential loop, fully unrolled if it is short.

Each lane reduces for itself. A back end that splits one reduction among lanes or threads uses `Reducer` to do so.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from hlow.analysis.heroes import SHORT_REDUCTION
from hlow.analysis.reducers import monoid_ops, sole_op
from hlow.codegen.arrays import Buffer
from hlow.codegen.convert import convert
from hlow.codegen.elementwise import apply, ordered_bits
from hlow.codegen.indices import between, holds, lane_indices, lanes_of, loop_nest, scope_of
from hlow.codegen.protocol import ElementGenerator
from hlow.indexing import Index, MultiIndex, delinearize, maps
from hlow.ir import DType, Node, Op, TupleShape, build
from hlow.ir.graph import post_order
from hlow.llvm.builder import Variables
from hlow.llvm.values import Value

_MOST_UNROLLED_ITERATIONS = 16
_MOST_UNROLLED_COST = 160
_MOST_UNKEYED = 4  # elements of a maximum; the latency of a longer chain is worth making keys for
LONGEST_CHAIN = 4096  # elements that one accumulator takes: rounding error grows with this


class Reducer:
    """The arithmetic of one reduce or reduce-window, on accumulators of any number of lanes.

    An accumulator may differ in type from its input. Narrow floats are summed in f32. With `keyed`, a float maximum
    or minimum is kept as an integer, which x86 compares in one instruction and IEEE floats in five. `any` and `all`
    are kept in `truths`: LLVM packs and unpacks a vector of preds on every iteration.
    """

    def __init__(self, e: ElementGenerator, node: Node, *, keyed: bool = False, truths: DType = DType.PRED) -> None:
        count = len(node.operands) // 2
        self.e, self.node = e, node
        self.inputs, self.initial = node.operands[:count], node.operands[count:]
        self.ops = monoid_ops(node.attrs["to_apply"])
        self.dtypes = [x.dtype for x in self.inputs]
        for i, op in enumerate(self.ops or ()):
            if op is Op.ADD:
                self.dtypes[i] = self.dtypes[i].accumulator
            elif op in (Op.AND, Op.OR, Op.MAXIMUM, Op.MINIMUM) and self.dtypes[i] is DType.PRED:
                self.dtypes[i] = truths
            elif keyed and op is not Op.MULTIPLY and self.dtypes[i].is_float:
                self.dtypes[i] = DType.integer(self.dtypes[i].bits, signed=True)

    def _read(self, i: int, x: Node, at: MultiIndex) -> Value:
        """An element, in the type of accumulator `i`."""
        value, dtype = self.e(x, at), self.dtypes[i]
        if value.dtype.is_float and dtype.is_integer:
            return ordered_bits(value.bitcast(dtype)) + self._nan_shift(i)
        return convert(value, dtype)

    def _nan_shift(self, i: int) -> int:
        """What to add to keys so that the NaNs at their losing end wrap round to the winning one."""
        nans = (1 << int(self.inputs[i].dtype.finfo.nmant)) - 1
        return -nans if self.ops and self.ops[i] is Op.MAXIMUM else nans

    def _initial(self) -> list[Value]:
        return [self._read(i, x, ()) for i, x in enumerate(self.initial)]

    def start(self) -> list[Value]:
        """What each partial result starts from. For an unknown reducer that is the initial value, as HLO allows."""
        if self.ops is None:
            return self._initial()
        return [self.e.k.constant(build.identity_of(op, dtype), dtype) for op, dtype in zip(self.ops, self.dtypes)]

    def combine(self, left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        if self.ops is None:
            return self.e.call(self.node.attrs["to_apply"], [*left, *right])
        return list(map(_combined, self.ops, left, right))

    def take(self, partial: Sequence[Value], at: MultiIndex, step: MultiIndex) -> list[Value]:
        """Partial results, with the elements at one more index, `step`, of the reduced axes."""
        choice = maps.reduced(self.node, at, step)
        if choice is None:
            return self.combine(partial, self._initial())
        if self.ops and not choice.bounds:
            return [self._accumulate(i, op, partial[i], choice.at) for i, op in enumerate(self.ops)]
        values = [self._read(i, x, choice.at) for i, x in enumerate(self.inputs)]
        if choice.bounds:
            inside = holds(self.e.k, choice.bounds)
            values = [self.e.k.select(inside, value, padding) for value, padding in zip(values, self._initial())]
        return self.combine(partial, values)

    def _accumulate(self, i: int, op: Op, total: Value, at: MultiIndex) -> Value:
        e, x = self.e, self.inputs[i]
        is_multiply = x.op is Op.MULTIPLY and x.dtype in (DType.F32, DType.F64) and x not in e.sources
        if op is Op.ADD and is_multiply and not _is_identity(op, total):
            return e.k.multiply_add(e(x.operands[0], at), e(x.operands[1], at), total)
        return _combined(op, total, self._read(i, x, at))

    def finish(self, total: Sequence[Value]) -> list[Value]:
        values = self.combine(self._initial(), total) if self.ops else total
        return [self._result(i, value) for i, value in enumerate(values)]

    def _result(self, i: int, total: Value) -> Value:
        """Accumulator `i`, in the type of its input: the inverse of `_read`."""
        dtype = self.inputs[i].dtype
        if dtype.is_float and total.dtype.is_integer:
            return ordered_bits(total - self._nan_shift(i)).bitcast(dtype)
        return convert(total, dtype)


def _combined(op: Op, x: Value, y: Value) -> Value:
    if _is_identity(op, y):
        return x
    return y if _is_identity(op, x) else apply(op, x, y)


def _is_identity(op: Op, value: Value) -> bool:
    if value.constant is None:
        return False
    identity = build.identity_of(op, value.dtype)
    return bool(value.constant == identity) and math.copysign(1, value.constant) == math.copysign(1, identity)


def _unrolled_loops(node: Node) -> int:
    """How many of a reduction's innermost loops are unrolled, which lets their loads be hoisted."""
    cost = sum(x.op.row.cost or 1 for x in post_order(node.operands) if x.op is Op.PARAMETER or x.op.row.cost)
    sizes, count = maps.reduced_sizes(node), 0
    while count < len(sizes):
        iterations = math.prod(sizes[-count - 1 :])
        if iterations > 1 and (iterations > _MOST_UNROLLED_ITERATIONS or iterations * cost > _MOST_UNROLLED_COST):
            break
        count += 1
    return count


def _vote(e: ElementGenerator, node: Node) -> Value | None:
    """`any` or `all` of a whole short array, as the condition of a vmapped loop is: vectors, and a test of a mask."""
    source, op = node.operands[0], sole_op(node.attrs["to_apply"])
    if node.op is not Op.REDUCE or op not in (Op.OR, Op.AND) or source.dtype is not DType.PRED or e.k.target.is_gpu:
        return None
    if node.dims or not 4 <= source.shape.size <= SHORT_REDUCTION or source.shape.size % 4:
        return None
    # A register's worth at a time: the lanes of a longer mask would be packed together first.
    widest = max(x.dtype.itemsize for x in post_order([source]) if not isinstance(x.type, TupleShape))
    lanes = math.gcd(source.shape.size, e.k.target.vector_bytes // widest)
    starts, (lane,) = range(0, source.shape.size, lanes), lane_indices(lanes)
    masks = [e(source, delinearize(lane + start, source.dims)) for start in starts]
    mask, initial = functools.reduce(functools.partial(apply, op), masks), e(node.operands[1], ())
    return _combined(op, initial, e.k.any(mask) if op is Op.OR else ~e.k.any(~mask))


def emit_reduction(e: ElementGenerator, node: Node, at: MultiIndex) -> list[Value]:
    k, sizes = e.k, maps.reduced_sizes(node)
    if (vote := _vote(e, node)) is not None:
        return [vote]
    looped = len(sizes) - _unrolled_loops(node)
    reducer = Reducer(e, node, keyed=k.target.is_x86 and node.op is Op.REDUCE and math.prod(sizes) > _MOST_UNKEYED)

    def take_unrolled(partial: list[Value], outer: MultiIndex) -> list[Value]:
        for inner in itertools.product(*map(range, sizes[looped:])):
            partial = reducer.take(partial, at, (*outer, *map(Index.of, inner)))
        return partial

    if not looped and reducer.ops and set(reducer.ops) <= {Op.MAXIMUM, Op.MINIMUM} and math.prod(sizes) > _MOST_UNKEYED:
        steps = itertools.product(*map(range, sizes))  # in any order the result is the same, and a tree's comes soonest
        partials = [reducer.take(reducer.start(), at, tuple(map(Index.of, step))) for step in steps]
        while len(partials) > 1:
            partials = [*partials[2:], reducer.combine(*partials[:2])]
        return reducer.finish(partials[0])
    if not looped:
        return reducer.finish(take_unrolled(reducer.start(), ()))
    # The whole loop is invariant code, and can be hoisted, if all that it reads is at hand from the kernel's start.
    can_hoist = all(isinstance(x, Buffer) and x.pointer.scope is k.root for x in e.sources.values())
    with k.hoisted(scope_of(k, *at) if can_hoist else k.scope):
        totals, count = Variables(k, reducer.start(), lanes_of(*at)), math.prod(sizes[:looped])
        if reducer.ops and math.prod(sizes) > LONGEST_CHAIN:  # blocked summation
            with k.loop(0, count, LONGEST_CHAIN) as first:
                block = Variables(k, reducer.start(), lanes_of(*at))
                with between(k, first, k.min(first + LONGEST_CHAIN, count), count) as i:
                    block.set(take_unrolled(block.get(), delinearize(i, sizes[:looped])))
                totals.set(reducer.combine(totals.get(), block.get()))
        else:
            with loop_nest(k, sizes[:looped]) as outer:
                totals.set(take_unrolled(totals.get(), outer))
        return reducer.finish(totals.get())
