"""How far a device's results may lie from the interpreter's, by the rules of docs/numerics.md.

This is Monte Carlo arithmetic. The interpreter runs the program again and again, each time with errors as large as
the rules allow, in just the ops that they allow them in. An element that no such error reaches must have the very
same bits. Any other may be off by a few times the most that it moved; or by anything, if it jumped.
"""

import math

import numpy as np

from hlow.analysis.matmuls import MatMul
from hlow.analysis.reducers import monoid_ops
from hlow.errors import ExecutionError
from hlow.indexing import maps
from hlow.interpreter import evaluator
from hlow.ir import DType, Op, Shape
from hlow.ir.trees import flatten
from hlow.passes.trap_nans import trap_nans
from hlow.runtime.host import Host

_MOST_RUNS = 100
_EXTREME_RUNS = 20  # later ones err by any amount, since an index that is made from a float can jump to anywhere
_MARGIN = 3  # times the most that an element moved, since no sample has every error at its worst
_ULPS = 4  # of a function: a device's 3, and the interpreter's own rounding
_PRODUCTS = {Op.DOT, Op.CONVOLUTION}
_FOLDS = {Op.REDUCE, Op.REDUCE_WINDOW, Op.CUMULATIVE, Op.SCATTER, Op.SELECT_AND_SCATTER}
REORDERING_SUMS = _FOLDS | _PRODUCTS
_SUMS = {Op.ADD, Op.SUBTRACT, Op.LOOP, Op.SWITCH, *REORDERING_SUMS}
_KEEP_BITS = {Op.CONSTANT, Op.SELECT, Op.BITCAST_CONVERT, Op.GET_TUPLE_ELEMENT, *maps.MOVES, *maps.CHOICES}
_EXACT_ON_COMPLEX = {Op.ADD, Op.SUBTRACT, Op.NEGATE, Op.CONVERT, Op.REAL, Op.IMAG, Op.COMPLEX}


def _wide(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _bits(x):
    return x.view(f"u{x.itemsize}")


def _parts(x):
    return np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x


def differs(got, wanted):
    """Where the bits differ, apart from a NaN's sign and payload. A complex number is a pair."""
    got, wanted = _parts(got), _parts(wanted)
    with np.errstate(all="ignore"):
        if not DType.of(got.dtype).is_float:
            return np.asarray(got != wanted)
        return np.asarray((_bits(got) != _bits(wanted)) & ((got == got) | (wanted == wanted)))


def _distance(x, y):
    """Infinite between integers that differ, or from a number to an infinity or a NaN."""
    apart = np.nan_to_num(abs(_wide(_parts(x)) - _wide(_parts(y))), nan=np.inf, posinf=np.inf)
    return np.where(differs(x, y), apart if DType.of(x.dtype).real.is_float else np.inf, 0)


def _are_whole(arrays):
    return all(np.array_equal(x, np.round(x), equal_nan=True) for x in map(_wide, arrays))


def _terms_of(node):
    """How many terms one element of a sum has; for a scatter, on average."""
    if node.op in _PRODUCTS:
        return MatMul.of(node).depth
    if node.op in maps.REDUCTIONS:
        return math.prod(maps.reduced_sizes(node))
    if node.op is Op.CUMULATIVE:
        return node.dims[node.attrs["dimensions"][0]]
    return node.operands[-1].shape.size / node.shape.size


def _as_tf32(x):
    parts = np.ascontiguousarray(_parts(x))
    if parts.dtype != np.float32:
        return x
    rounded = ((_bits(parts) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(parts == parts, rounded, parts).view(x.dtype).reshape(x.shape)


class _Erring(evaluator._Evaluator):
    """An interpreter that makes the errors that a device may. Run 0 errs upwards, run 1 down, the rest at random."""

    def __init__(self, entry, number, flushes, tf32):
        super().__init__(Host(), None)
        self.unobserved = evaluator._Evaluator(self.host, None)  # a reducer's errors count as its reduction's
        self.number, self.rng, self.flushes, self.tf32 = number, np.random.default_rng(number), flushes, tf32
        self.unsummed = set()  # values that no sum comes after, so that a product among them rounds
        for node in reversed(entry.nodes):
            if all(user in self.unsummed and user.op not in _SUMS for user in entry.users[node]):
                self.unsummed.add(node)

    def coins(self, shape):
        return np.full(shape, self.number == 0) if self.number < 2 else self.rng.random(shape) < 0.5

    def function_of(self, node):
        function = super().function_of(node)
        if node.op is Op.SELECT and node.dtype.is_float:  # LLVM may make it a maximum, which flushes
            return lambda *operands: self.flushed(function(*operands))
        if node.op in _KEEP_BITS or node.op in (Op.LOOP, Op.SWITCH, Op.TUPLE, Op.OPT_BARRIER):
            return function

        def erring(*operands):
            operands = [self.flushed(x) for x in operands]
            result = function(*operands)
            if not isinstance(node.type, Shape) or not node.dtype.real.is_float or not result.size:
                return result
            return self.flushed(self.any_nan(self.changed(node, function, operands, np.asarray(result))))

        return erring

    def flushed(self, x):
        dtype = DType.of(x.dtype).real
        if not self.flushes or not dtype.is_float or not self.coins(()):
            return x
        parts = _parts(x)
        parts = np.where(abs(_wide(parts)) < float(dtype.finfo.tiny), np.copysign(0, _wide(parts)), parts)
        return np.ascontiguousarray(parts, dtype.numpy).view(x.dtype).reshape(x.shape)

    def any_nan(self, x):
        if x.dtype.kind == "c" or (x == x).all():
            return x
        return np.where(x == x, x, np.where(self.coins(x.shape), np.nan, -np.nan).astype(x.dtype))

    def changed(self, node, function, operands, result):
        op, info = node.op, node.dtype.real.finfo
        eps, is_narrow = float(info.eps), info.bits < 32
        reducer = monoid_ops(node.attrs.get("to_apply") or node.attrs["scatter"]) if op in _FOLDS else None
        if op in _PRODUCTS or (reducer and Op.ADD in reducer):
            return self.summed(node, function, operands, result)
        if reducer and Op.MULTIPLY in reducer:
            sizes = [np.where(np.isfinite(x) & (x != 0), abs(x), 1) for x in operands]
            most, least = (function(*[f(x, 1).astype(x.dtype) for x in sizes]) for f in (np.maximum, np.minimum))
            steps = math.prod(maps.reduced_sizes(node))
            return self.moved(result, steps * eps * abs(_wide(result)), np.isinf(most) | (least < info.tiny))
        if op is Op.FFT:
            size = abs(_wide(operands[0])).sum(axis=-1, keepdims=True)
            return self.moved(result, _ULPS * eps * size + self.underflow(info), ~(4 * size < float(info.max)))
        if not op.elementwise:
            return result
        is_ordinary = np.all([np.isfinite(x) & (x != 0) for x in map(_wide, operands)], axis=0)
        size = abs(_wide(result))
        if operands[0].dtype.kind == "c" and op not in _EXACT_ON_COMPLEX:
            return self.moved(result, _ULPS * eps * size + self.underflow(info) * is_ordinary, ~(size < info.max))
        if not op.row.exact:
            return self.moved(result, (1 if is_narrow else _ULPS) * (eps * size + self.underflow(info)) * is_ordinary)
        if op in (Op.MULTIPLY, Op.DIVIDE) and not is_narrow and node not in self.unsummed:
            # It may join a sum unrounded; so may a quotient by a power of two, which is a product.
            rounds = is_ordinary & ~(_are_whole(operands) & (size < 1 / eps))
            rounds &= op is Op.MULTIPLY or (size < info.tiny) | np.isinf(size)
            overflows = rounds & np.isinf(size)
            if self.number % 2:  # unrounded, it stays finite
                result, overflows = np.where(overflows, np.copysign(info.max, result), result), False
                rounds &= np.isfinite(size)
            return self.moved(result, (eps * size + self.underflow(info)) * rounds, overflows)
        return result

    def underflow(self, info):
        return float(info.tiny if self.flushes else info.smallest_subnormal)

    def summed(self, node, function, operands, result):
        """In any order, a sum is within some roundings of the sum of its terms' sizes, unless that overflows."""
        info = node.dtype.real.finfo
        inner = np.finfo(np.float64 if info.bits == 64 else np.float32)
        if self.tf32 and node.op in _PRODUCTS and node.dtype.real is DType.F32 and self.coins(()):
            result = function(*map(_as_tf32, operands))
        terms = [x for x in operands if DType.of(x.dtype).real.is_float]
        sizes = [
            np.where(np.isfinite(x), abs(x), 0).astype(x.dtype) if DType.of(x.dtype).real.is_float else x
            for x in operands
        ]
        if node.op is Op.SELECT_AND_SCATTER:
            sizes[0] = operands[0]  # it only chooses
        size = abs(_wide(np.asarray(function(*sizes))))
        is_wild = ~(size < float(info.max) / 2)
        if node.dtype.is_complex:
            is_wild |= ~np.isfinite(result)
        roundings = _ULPS + math.sqrt(_terms_of(node))  # they add up as a random walk does
        error = roundings * float(inner.eps) * size + float(info.eps) * abs(_wide(result))
        error += self.underflow(info) * (_terms_of(node) if node.op in _PRODUCTS else 1)
        if node.op is Op.SCATTER:  # it rounds after each update, in any order
            error += float(info.eps) * size
        is_exact = _are_whole(terms) & (size <= 1 / float(info.eps))
        return self.moved(result, np.where(is_exact | ((size == 0) & (node.op not in _PRODUCTS)), 0, error), is_wild)

    def moved(self, x, error, is_wild=False):
        """Each finite element up or down by `error`, and each wild one to a number of any kind."""
        dtype = DType.of(x.dtype).real
        parts, largest = _parts(x), float(dtype.finfo.max)
        error, is_wild = (np.asarray(y)[..., None] if x.dtype.kind == "c" else y for y in (error, is_wild))
        if self.number >= _EXTREME_RUNS:
            error = error * self.rng.random(parts.shape)
        changed = _wide(parts) + np.where(self.coins(parts.shape), error, -error)
        if self.number % 4 == 3:  # towards a round number, which a test of equality may be looking for
            step = np.exp2(np.ceil(np.log2(error)))
            changed = np.where(self.rng.random(parts.shape) < 0.8, np.round(_wide(parts) / step) * step, changed)
        changed = np.where(np.isfinite(_wide(parts)) & (error > 0), changed, _wide(parts))
        if np.any(is_wild) and self.number % 8 != 1:  # one run in eight has what fused products alone do
            wild = self.rng.choice([np.nan, np.inf, -np.inf, largest, -largest, 0, 1], parts.shape)
            if self.number % 8 == 2:  # or else, among thousands of elements, some would never draw it
                wild[...] = np.nan
            changed = np.where(is_wild, wild, changed)
        return np.ascontiguousarray(changed.astype(dtype.numpy)).view(x.dtype).reshape(x.shape)


def results_or_trap(run, *arguments):
    """A program's arrays, or None if `trap_nans` stopped it."""
    try:
        with np.errstate(all="ignore"):
            return [np.asarray(x) for x in flatten(tuple(run(*arguments)))]
    except ExecutionError as error:
        if "made a NaN" not in str(error):
            raise
        return None


@np.errstate(all="ignore")
def excess(got, wanted, entry, arguments, flushes=False, tf32=False):
    """How `got` differs from `wanted` by more than the numerics allow, or None. `entry` is the program, normalised."""
    if got is None or wanted is None:
        entry = trap_nans(entry)
        runs = (results_or_trap(_Erring(entry, i, flushes, tf32).run, entry, *arguments) for i in range(_MOST_RUNS))
        is_possible = got is wanted or any((run is None) == (got is None) for run in runs)
        return None if is_possible else f"only the {'device' if got is None else 'interpreter'} trapped a NaN"
    if (types := [(x.dtype, x.shape) for x in got]) != [(x.dtype, x.shape) for x in wanted]:
        return f"the results are {types}"
    wrong, centre = [differs(x, y) for x, y in zip(got, wanted)], None
    for number in range(_MOST_RUNS):
        if not any(x.any() for x in wrong):
            return None
        # Moves are measured within the normalised program, so that a fault in normalising excuses nothing.
        centre = centre or results_or_trap(evaluator._Evaluator(Host(), None).run, entry, *arguments)
        for i, sample in enumerate(results_or_trap(_Erring(entry, number, flushes, tf32).run, entry, *arguments)):
            is_near = _distance(got[i], wanted[i]) <= _MARGIN * _distance(sample, centre[i])
            wrong[i] = wrong[i] & ~(differs(sample, centre[i]) & is_near)
    for i, mask in enumerate(wrong):
        if mask.any():
            at = tuple(np.argwhere(mask)[0].tolist())
            values = f"got {_parts(got[i])[at]!s}, not {_parts(wanted[i])[at]!s}"
            return f"result {i}: {mask.sum()} of {mask.size} differ; at {list(at)} {values}"
    return None
