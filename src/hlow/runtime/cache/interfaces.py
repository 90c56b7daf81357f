"""The compilation cache's entries for a program's names and shapes, so that a cache hit need not parse its text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hlow.ir import Computation, DType, Module, Node, Op, Shape, TupleShape, build
from hlow.system import fingerprint, store


def save(digest: str, module: Module) -> None:
    entry = module.entry
    inputs, outputs = TupleShape(entry.parameter_shapes).leaves(), entry.result_shape.leaves()
    header = [module.name, module.input_names, module.output_names, shapes_as_json(inputs), shapes_as_json(outputs)]
    store.write(fingerprint.key_of("interface", digest), store.CacheEntry(header, []))


def lookup(digest: str) -> Module | None:
    """A module with the program's names and shapes, and no instructions."""
    if (found := store.read(fingerprint.key_of("interface", digest))) is None:
        return None
    name, input_names, output_names, inputs, outputs = found.header
    parameters = [build.parameter(i, shape) for i, shape in enumerate(shapes_from_json(inputs))]
    root = Node(Op.TUPLE, (), {}, TupleShape(shapes_from_json(outputs)))
    return Module(name, Computation(name, parameters, root), tuple(input_names), tuple(output_names))


def shapes_as_json(shapes: Iterable[Shape]) -> list[Any]:
    return [(shape.dtype.name, shape.dims) for shape in shapes]


def shapes_from_json(shapes: list[Any]) -> tuple[Shape, ...]:
    return tuple(Shape(DType[dtype], dims) for dtype, dims in shapes)
