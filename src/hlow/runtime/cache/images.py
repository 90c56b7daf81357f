"""The compilation cache's entries for machine code."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hlow.backends.cpu.backend import Image
from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.ir import Computation
from hlow.ir.digests import bytes_of
from hlow.llvm.linker import check_runs_here
from hlow.llvm.processors import host_target
from hlow.options import Options
from hlow.runtime.cache.encoding import decoded, encoded
from hlow.system import fingerprint, store

_NOT_IN_JSON = ("text", "constants", "requests")


def key_for(program: object, options: Options) -> str:
    """`program` says all else that the code depends on."""
    target = host_target(options.cpu)
    if options.cpu:
        check_runs_here(target)  # machines may share a cache
    return fingerprint.key_of("image", program, target.key, options.key)


def fits(image: Image) -> bool:
    return sum(constant.nbytes for constant in image.program.constants) <= store.largest_entry()


def save(key: str, image: Image, entry: Computation) -> None:
    """A host call is kept as its index among the computations, so its errors point into today's text."""
    requests = image.program.requests
    indices = {id(each): i for i, each in enumerate(entry.call_graph() if requests else ())}
    if fits(image) and all(id(request) in indices for request in requests):
        store.write(key, as_entry(image, requests=[indices[id(request)] for request in requests]))


def lookup(key: str, entry: Callable[[], Computation]) -> Image | None:
    if (found := store.read(key)) is None:
        return None
    computations = entry().call_graph() if found.header["requests"] else []
    return from_entry(found, [computations[index] for index in found.header["requests"]])


def as_entry(image: Image, **notes: Any) -> store.CacheEntry:
    """The `notes` go into its header, and must tell the caller how to find the requests again."""
    program = image.program
    plain = {each.name: getattr(program, each.name) for each in dataclasses.fields(program)}
    header = {
        "program": {name: value for name, value in plain.items() if name not in _NOT_IN_JSON},
        "donations": list(image.donations.items()),
        "objects": len(image.objects),
        "signature": encoded((tuple(image.inputs), tuple(image.outputs))),
    }
    return store.CacheEntry(header | notes, [*image.objects, *map(bytes_of, program.constants)])


def from_entry(found: store.CacheEntry, requests: Sequence[Computation]) -> Image:
    header, parts = found
    constants = tuple(np.frombuffer(part, np.uint8).copy() for part in parts[header["objects"] :])
    program = CpuProgram(text="", constants=constants, requests=tuple(requests), **header["program"])
    inputs, outputs = decoded(header["signature"])
    return Image(program, list(map(bytes, parts[: header["objects"]])), inputs, outputs, dict(header["donations"]))
