"""The types of values: arrays, and tuples of them. In XLA: Shape and ShapeUtil."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from hlow.ir.cached import cached
from hlow.ir.dtypes import DType
from hlow.ir.records import dataclass

Dims = tuple[int, ...]
UNKNOWN = -1  # a symbolic size: only in a type as written, and in the signature of a module yet to be specialised


class Shape:
    """An array's element type and sizes.

    `layout` (minor to major, or None for row-major) and `dynamic` (the axes whose size is only a
    bound) are kept for printing and for the passes that remove them. Equality ignores both.
    """

    __slots__ = ("dims", "dtype", "dynamic", "layout", "rank", "size")

    def __init__(self, dtype: DType, dims: Iterable[int] = (), layout: Dims | None = None, dynamic: Dims = ()) -> None:
        self.dtype = dtype
        self.dims: Dims = tuple(dims)
        self.rank = len(self.dims)
        self.size = math.prod(self.dims)
        self.layout = None if layout is None or layout == tuple(reversed(range(self.rank))) else layout
        self.dynamic = dynamic

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self.dtype is other.dtype and self.dims == other.dims

    def __hash__(self) -> int:
        return hash((self.dtype, self.dims))

    def __repr__(self) -> str:
        sizes = ",".join(f"<={n}" if d in self.dynamic else str(n) for d, n in enumerate(self.dims))
        sizes = sizes.replace(str(UNKNOWN), "?")
        layout = "" if self.layout is None else "{" + ",".join(map(str, self.layout)) + "}"
        return f"{self.dtype}[{sizes}]{layout}"

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def holds_token(self) -> bool:
        return self.dtype is DType.TOKEN

    @property
    def major_to_minor(self) -> Dims:
        """Its axes in the order that they have in memory."""
        return tuple(range(self.rank)) if self.layout is None else self.layout[::-1]

    def with_dtype(self, dtype: DType) -> Shape:
        return self if dtype is self.dtype and self.layout is None else Shape(dtype, self.dims, None, self.dynamic)

    def with_dims(self, dims: Iterable[int]) -> Shape:
        return Shape(self.dtype, dims)

    def admits(self, other: AnyShape) -> bool:
        """Whether `other` is this shape, but for any sizes that are unknown here."""
        if not isinstance(other, Shape) or other.dtype is not self.dtype or other.rank != self.rank:
            return False
        return all(ours in (theirs, UNKNOWN) for ours, theirs in zip(self.dims, other.dims))

    def has_room_for(self, dims: Dims) -> bool:
        """Whether an argument may have these sizes: any along a symbolic axis, up to the bound along a dynamic one."""
        return len(dims) == self.rank and all(
            size in (n, UNKNOWN) or (d in self.dynamic and n < size) for d, (n, size) in enumerate(zip(dims, self.dims))
        )

    def leaves(self) -> Iterator[Shape]:
        """The arrays in this value, depth first. A token is not one."""
        if self.dtype is not DType.TOKEN:
            yield self


@dataclass(frozen=True)
class TupleShape:
    elements: tuple[AnyShape, ...]

    def __repr__(self) -> str:
        return f"({', '.join(map(repr, self.elements))})"

    @cached
    def extent(self) -> tuple[int, int]:
        """How deeply tuples nest here, and how many parts there are in all."""
        inner = [element.extent for element in self.elements if isinstance(element, TupleShape)]
        return 1 + max((depth for depth, _ in inner), default=0), len(self.elements) + sum(n for _, n in inner)

    @property
    def holds_token(self) -> bool:
        return any(element.holds_token for element in self.elements)

    def admits(self, other: AnyShape) -> bool:
        if not isinstance(other, TupleShape) or len(other.elements) != len(self.elements):
            return False
        return all(ours.admits(theirs) for ours, theirs in zip(self.elements, other.elements))

    def leaves(self) -> Iterator[Shape]:
        for element in self.elements:
            yield from element.leaves()


AnyShape = Shape | TupleShape
TOKEN = Shape(DType.TOKEN)


def tuple_unless_one(shapes: Sequence[AnyShape]) -> AnyShape:
    """The result of a variadic op: an array for one input, a tuple for several."""
    return shapes[0] if len(shapes) == 1 else TupleShape(tuple(shapes))


def strides_of(dims: Sequence[int]) -> Dims:
    """Row-major strides, in elements."""
    strides = [1] * len(dims)
    for d in range(len(dims) - 1, 0, -1):
        strides[d - 1] = strides[d] * dims[d]
    return tuple(strides)


def other_axes(rank: int, *taken: Sequence[int]) -> Dims:
    """The axes, in order, that none of `taken` names."""
    named = [d for axes in taken for d in axes]
    return tuple([d for d in range(rank) if d not in named])


def inverse_permutation(permutation: Sequence[int]) -> Dims:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def leaf_names(labels: Iterable[object], types: Iterable[AnyShape]) -> tuple[str, ...]:
    """A name for each array of some arguments or results. A label names an array, and only if no other array has it."""
    names = [
        label if isinstance(label, str) and isinstance(shape, Shape) else ""
        for label, shape in zip(labels, types)
        for _ in shape.leaves()
    ]
    counts = Counter(names)
    names = [name if counts[name] == 1 else "" for name in names]
    return tuple(names) if any(names) else ()


def matching_axes(dims: Dims, new_dims: Dims) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements in both shapes. Axes of size 1 are in none."""
    axes, new_axes = (iter([d for d, n in enumerate(each) if n != 1]) for each in (dims, new_dims))
    for first in axes:
        run, new_run = [first], [next(new_axes)]
        while difference := math.prod(dims[d] for d in run) - math.prod(new_dims[d] for d in new_run):
            if difference < 0:
                run.append(next(axes))
            else:
                new_run.append(next(new_axes))
        yield run, new_run
