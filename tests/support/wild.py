"""Programs whose gathers, scatters and dynamic slices get indices far out of bounds."""

from hlow.ir import Computation, Op, build
from hlow.ir.dtypes import S8, S16, S32, S64, U8, U32, U64
from hlow.ir.rewrite import map_callees

_INDEX_TYPES = [S32, S32, S64, S64, U32, U64, S16, S8, U8]


def wild_numbers(dtype):
    """A type's ends, and numbers that look harmless once cut to 32 bits, or multiplied by a stride or an item size."""
    powers = [1 << bits for bits in (7, 15, 28, 29, 30, 31, 32, 60, 61, 62, 63)]
    numbers = {sign * power + step for power in powers for sign in (1, -1) for step in (-1, 0, 1)}
    ends = [dtype.min, dtype.max, dtype.max - 1]
    return ends, sorted(n for n in {-1, *numbers} if dtype.min <= n <= dtype.max)


def with_wild_indices(computation, random):
    """A normalised computation in which about half of the indices are wild. Any promise about them is then broken."""
    new = {x: x for x in computation.parameters}
    for old in computation.nodes[len(new) :]:
        node = map_callees(old, lambda callee: with_wild_indices(callee, random))
        operands = [new[x] for x in old.operands]
        if places := _index_places(node):
            dtype = random.choice(_INDEX_TYPES)
            operands = [_wild(x, dtype, random) if i in places else x for i, x in enumerate(operands)]
        new[old] = node.with_operands(operands)
    effects = [new[x] for x in computation.effects]
    return Computation(computation.name, computation.parameters, new[computation.root], effects)


def has_indices(computation):
    return any(_index_places(x) or any(map(has_indices, x.callees)) for x in computation.nodes)


def _index_places(node):
    count = len(node.operands)
    places = {Op.GATHER: [1], Op.SCATTER: [count // 2], Op.DYNAMIC_SLICE: range(1, count)}
    return range(2, count) if node.op is Op.DYNAMIC_UPDATE_SLICE else places.get(node.op, ())


def _wild(index, dtype, random):
    """Which number stands in for an index depends on that index, so it is known no sooner."""
    ends, others = wild_numbers(dtype)
    lot = build.convert(index, U32) + random.randrange(100)
    for axis in range(len(index.dims)):
        lot = lot + build.iota(index.dims, axis, U32) * random.choice([1, 3, 7])
    lot, result = lot.apply(Op.REMAINDER, 11), build.convert(index, dtype)
    for i, number in enumerate([*ends, *random.choices(others, k=3)]):
        result = build.select(lot.eq(i), number, result)
    return result
