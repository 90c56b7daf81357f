"""The compilation cache's entries for machine code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from hlow.backends.cpu.backend import Image
from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.ir import Computation
from hlow.llvm.linker import check_runs_here
from hlow.llvm.processors import host_target
from hlow.options import Options
from hlow.runtime.cache import keys
from hlow.runtime.cache.interfaces import shapes_as_json, shapes_from_json
from hlow.system import fingerprint, store

_NOT_IN_JSON = ("text", "constants", "requests")


def key_for(digest: str, options: Options, donated: frozenset[int]) -> str:
    target = host_target(options.cpu)
    check_runs_here(target)  # machines may share a cache
    return fingerprint.key_of("image", digest, target.key, options, sorted(donated))


def save(key: str, image: Image, entry: Computation) -> None:
    fits = sum(constant.nbytes for constant in image.program.constants) <= store.largest_entry()
    if fits and (found := as_entry(image, lambda: entry)):
        store.write(key, found)


def lookup(key: str, entry: Callable[[], Computation]) -> Image | None:
    return from_entry(store.read(key), entry)


def as_entry(image: Image, entry: Callable[[], Computation]) -> store.CacheEntry | None:
    """A host call is kept as its index among the computations, so it is always served as today's text says."""
    program = image.program
    indices = {id(each): i for i, each in enumerate(entry().call_graph() if program.requests else ())}
    if any(id(request) not in indices for request in program.requests):
        return None
    plain = {each.name: getattr(program, each.name) for each in dataclasses.fields(program)}
    header = {
        "program": {name: value for name, value in plain.items() if name not in _NOT_IN_JSON},
        "requests": [indices[id(request)] for request in program.requests],
        "donations": list(image.donations.items()),
        "objects": len(image.objects),
        "inputs": shapes_as_json(image.inputs),
        "outputs": shapes_as_json(image.outputs),
    }
    return store.CacheEntry(header, [*image.objects, *map(keys.bytes_of, program.constants)])


def from_entry(found: store.CacheEntry | None, entry: Callable[[], Computation]) -> Image | None:
    if found is None:
        return None
    header, parts = found
    computations = entry().call_graph() if header["requests"] else []
    program = CpuProgram(
        text="",
        constants=tuple(np.frombuffer(part, np.uint8).copy() for part in parts[header["objects"] :]),
        requests=tuple(computations[index] for index in header["requests"]),
        **header["program"],
    )
    objects = list(map(bytes, parts[: header["objects"]]))
    inputs, outputs = shapes_from_json(header["inputs"]), shapes_from_json(header["outputs"])
    return Image(program, objects, inputs, outputs, dict(header["donations"]))
