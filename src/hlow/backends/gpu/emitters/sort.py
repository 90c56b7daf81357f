"""The sort and top-k emitters: what their records and keys are, and which algorithm orders them."""

from __future__ import annotations

from hlow.analysis.sort_keys import Key, sort_keys
from hlow.backends.gpu.emitters import bitonic, radix, top_k
from hlow.backends.gpu.emitters.orderings import LONGEST, Ordering, key_type
from hlow.backends.gpu.emitters.strategy import Frame, Job, Strategy
from hlow.codegen.arrays import store_all
from hlow.codegen.associative import Values
from hlow.codegen.indices import value_of
from hlow.codegen.sorting import sortable, sortable_bits
from hlow.errors import UnsupportedError
from hlow.indexing import Index
from hlow.indexing.lines import Lines
from hlow.ir import Computation, Node, Op
from hlow.ir.dtypes import S32
from hlow.llvm.values import Value


def strategy(job: Job, hero: Node) -> Strategy:
    if hero.op is Op.TOPK:
        return ordered(job, _TopKOrdering(hero))
    keys = sort_keys(hero.attrs["to_apply"]) or []
    return ordered(job, _ByKey(hero, keys[0]) if len(keys) == 1 else _ByComparator(hero))


def ordered(job: Job, ordering: Ordering) -> Strategy:
    if ordering.length > LONGEST:
        message = f"a GPU can sort at most {LONGEST:,} elements in a line, not {ordering.length:,}"
        raise UnsupportedError(message, job.fusion.results[0].span)
    if top_k.suits(job, ordering):
        return top_k.strategy(job, ordering)
    return radix.strategy(job, ordering) if radix.suits(job, ordering) else bitonic.strategy(job, ordering)


class _Operands(Ordering):
    """The lines along one axis of an instruction's operands. A record has an element of each result."""

    def __init__(self, hero: Node, axis: int) -> None:
        self.hero, self.along = hero, Lines(hero.operands[0].dims, axis)
        self.lines, self.length, self.kept = self.along.count, self.along.length, next(hero.type.leaves()).dims[axis]
        self.dtypes = [shape.dtype for shape in hero.type.leaves()]

    def read(self, frame: Frame, line: Index, i: Index) -> Values:
        return [frame.element(x, self.along.index(line, i)) for x in self.hero.operands]

    def write(self, frame: Frame, line: Index, rank: Index, record: Values) -> None:
        store_all(frame.outputs, self.along.index(line, rank), record)


class _ByComparator(_Operands):
    """Its keys are the operands that the comparator reads."""

    def __init__(self, hero: Node) -> None:
        super().__init__(hero, *hero.attrs["dimensions"])
        self.comparator: Computation = hero.attrs["to_apply"]
        is_read = [bool(self.comparator.users[x]) or x is self.comparator.root for x in self.comparator.parameters]
        self.compared = [i for i in range(len(hero.operands)) if is_read[2 * i] or is_read[2 * i + 1]]
        self.key_dtypes = [self.dtypes[i] for i in self.compared]

    def keys(self, frame: Frame, record: Values) -> Values:
        return [record[i] for i in self.compared]

    def precedes(self, frame: Frame, x: Values, y: Values) -> Value:
        arguments = [frame.k.poison(parameter.dtype) for parameter in self.comparator.parameters]
        for i, left, right in zip(self.compared, x, y):
            arguments[2 * i : 2 * i + 2] = left, right
        return frame.element.call(self.comparator, arguments)[0]


class _ByKey(_Operands):
    def __init__(self, hero: Node, key: Key) -> None:
        super().__init__(hero, *hero.attrs["dimensions"])
        self.key, self.key_bits = key, sortable_bits(key.function.root.dtype)
        self.key_dtypes = [key_type(self.key_bits)]

    def keys(self, frame: Frame, record: Values) -> Values:
        (key,) = frame.element.call(self.key.function, record)
        return [sortable(key, self.key.is_descending).cast(self.key_dtypes[0])]


class _TopKOrdering(_Operands):
    def __init__(self, hero: Node) -> None:
        super().__init__(hero, len(hero.operands[0].dims) - 1)
        self.key_bits = sortable_bits(self.dtypes[0])
        self.key_dtypes = [key_type(self.key_bits)]

    def read(self, frame: Frame, line: Index, i: Index) -> Values:
        return [*super().read(frame, line, i), value_of(frame.k, i, S32)]

    def keys(self, frame: Frame, record: Values) -> Values:
        return [sortable(record[0], self.hero.attrs["largest"]).cast(self.key_dtypes[0])]
