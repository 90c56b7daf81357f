"""The compilation cache's entries for a program's names and shapes, so that a cache hit need not parse its text."""

from __future__ import annotations

from typing import Any

from hlow.ir import Computation, Module, Node, Op, build
from hlow.runtime.cache.encoding import decoded, encoded
from hlow.system import fingerprint, store


def save(digest: str, module: Module) -> None:
    store.write(fingerprint.key_of("interface", digest), store.CacheEntry(as_json(module), []))


def lookup(digest: str) -> Module | None:
    found = store.read(fingerprint.key_of("interface", digest))
    return from_json(found.header) if found else None


def as_json(module: Module) -> Any:
    shapes = module.entry.parameter_shapes, module.entry.result_shape
    return encoded((module.name, module.input_names, module.output_names, *shapes, module.partitioning))


def from_json(saved: Any) -> Module:
    """A module with the program's names, shapes and shardings, and no instructions."""
    name, input_names, output_names, inputs, output, partitioning = decoded(saved)
    parameters = [build.parameter(i, shape) for i, shape in enumerate(inputs)]
    entry = Computation(name, parameters, Node(Op.TUPLE, (), {}, output))
    return Module(name, entry, input_names, output_names, partitioning=partitioning)
