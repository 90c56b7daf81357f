"""Replica groups that are written as an iota or as axes of a mesh, not as a list."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlow.errors import ParseError, Span
from hlow.frontends.patterns import regex
from hlow.ir import Dims
from hlow.ir.limits import MAX_RANK
from hlow.ir.shapes import strides_of
from hlow.ir.sharding import MAX_DEVICES

_NAME = r"""['"]([^'"\n]{0,200}+)['"]"""
_NUMBER = r"([0-9]{1,9}+)"
# HLO has 'x'=2, Shardy "x"=2, and StableHLO name = "x", size = 2.
_MESH_AXIS = regex(rf"{_NAME}\s*+(?:,\s*+size\s*+)?=\s*+{_NUMBER}")
# A part of an axis is 'x':(2)4 in HLO, and name = "x", sub_axis_info = (2)4 in StableHLO.
_AXIS_PART = regex(rf"{_NAME}(?:\s*+(?::|,\s*+sub_axis_info\s*+=)\s*+\({_NUMBER}\){_NUMBER})?")


def transposed_iota(dims: Sequence[int], order: Sequence[int], span: Span) -> list[int]:
    """The devices in a grid of these sizes, with its axes put in `order`."""
    count = _device_count(dims, span)
    if sorted(order) != list(range(len(dims))):
        raise ParseError("expected T to name each axis of the devices once", span)
    return list(np.arange(count).reshape(dims).transpose(order).ravel().tolist())


def in_rows(devices: Sequence[int], sizes: Sequence[int], span: Span) -> tuple[Dims, ...]:
    if len(sizes) != 2 or _device_count(sizes, span) != len(devices):
        raise ParseError("expected groups such as [2,4]<=[4,2]T(1,0)", span)
    return tuple(tuple(devices[first : first + sizes[1]]) for first in range(0, len(devices), sizes[1]))


def along_mesh_axes(mesh: str, axes: str, devices: Sequence[int], span: Span) -> tuple[Dims, ...]:
    """The devices of a group differ only along `axes`. `devices` numbers the mesh's places, unless it is empty."""
    sizes = {name: int(size) for name, size in _MESH_AXIS.findall(mesh)}
    count = _device_count(list(sizes.values()), span)
    if devices and len(devices) != count:
        raise ParseError(f"expected {count} device ids for this mesh, not {len(devices)}", span)
    strides = dict(zip(sizes, strides_of(list(sizes.values()))))
    firsts, offsets = np.arange(count), np.zeros(1, np.int64)
    for name, before, part in _AXIS_PART.findall(axes):
        before, size = (int(before), int(part)) if part else (1, sizes.get(name, 0))
        if name not in sizes or before * size == 0 or sizes[name] % (before * size):
            raise ParseError(f"{name} is not an axis of the mesh, or cannot be split so", span)
        stride = strides[name] * sizes[name] // (before * size)
        firsts = firsts[firsts // stride % size == 0]
        if len(firsts) * len(offsets) * size != count:
            raise ParseError("the axes of replica groups must not overlap", span)
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return tuple(map(tuple, np.array(devices or range(count))[firsts[:, None] + offsets].tolist()))


def _device_count(sizes: Sequence[int], span: Span) -> int:
    if not 0 < len(sizes) <= MAX_RANK or min(sizes) < 1 or np.prod(sizes, dtype=object) > MAX_DEVICES:
        raise ParseError(f"expected a grid of 1 to {MAX_DEVICES:,} devices", span)
    return int(np.prod(sizes))
