"""What the sorts put in order: lines of records. An ordering says where they come from and where they go."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from hlow.backends.gpu.emitters.strategy import Frame
from hlow.codegen.associative import Values
from hlow.codegen.indices import as_index, value_of
from hlow.indexing import Index
from hlow.ir.dtypes import S32, U32, U64, DType
from hlow.llvm.values import Value

LONGEST = 1 << 30  # indices in a line are s32


class Ordering(ABC):
    """Each line is to be sorted stably by its records' keys."""

    lines: int
    length: int
    kept: int  # how many of the first records are written
    dtypes: Sequence[DType]  # of a record
    key_dtypes: Sequence[DType]
    key_bits: int = 0  # if not 0, there is one key, unsigned, of so many bits, and the least comes first

    @abstractmethod
    def read(self, frame: Frame, line: Index, i: Index) -> Values: ...

    @abstractmethod
    def write(self, frame: Frame, line: Index, rank: Index, record: Values) -> None: ...

    def keys(self, frame: Frame, record: Values) -> Values:
        return record[: len(self.key_dtypes)]

    def precedes(self, frame: Frame, x: Values, y: Values) -> Value:
        """Whether keys `x` come before keys `y`. By default the first that differ decide."""
        less = x[-1] < y[-1]
        for a, b in zip(x[-2::-1], y[-2::-1]):
            less = frame.k.select(a.eq(b), less, a < b)
        return less


def key_type(bits: int) -> DType:
    return U32 if bits <= 32 else U64


class ByOrigin(Ordering):
    """Another ordering, of which only the keys move, with their original index. The rest is read last."""

    def __init__(self, whole: Ordering) -> None:
        self.whole, self.lines, self.length, self.kept = whole, whole.lines, whole.length, whole.kept
        self.key_dtypes, self.key_bits, self.dtypes = whole.key_dtypes, whole.key_bits, [*whole.key_dtypes, S32]

    def read(self, frame: Frame, line: Index, i: Index) -> Values:
        return [*self.whole.keys(frame, self.whole.read(frame, line, i)), value_of(frame.k, i, S32)]

    def write(self, frame: Frame, line: Index, rank: Index, record: Values) -> None:
        self.whole.write(frame, line, rank, self.whole.read(frame, line, as_index(record[-1], 0, self.length - 1)))

    def comes_first(self, frame: Frame, x: Values, y: Values) -> Value:
        """An order of whole records that has no ties, and is the stable one."""
        # As in a merge sort, the record that came later goes first only if the comparator says so.
        k, is_later = frame.k, y[-1] < x[-1]
        later, earlier = ([k.select(is_later, a, b) for a, b in zip(*each)][:-1] for each in ((x, y), (y, x)))
        return self.whole.precedes(frame, later, earlier).eq(is_later)


class Packed(ByOrigin):
    """The same for a key of up to 32 bits: it and its origin are one number, which is quick to move and compare."""

    def __init__(self, whole: Ordering) -> None:
        super().__init__(whole)
        self.dtypes = [U64]

    def read(self, frame: Frame, line: Index, i: Index) -> Values:
        key, origin = super().read(frame, line, i)
        return [key.cast(U64) << 32 | origin.cast(U64)]

    def write(self, frame: Frame, line: Index, rank: Index, record: Values) -> None:
        super().write(frame, line, rank, [record[0].cast(S32)])

    def comes_first(self, frame: Frame, x: Values, y: Values) -> Value:
        return x[0] < y[0]
