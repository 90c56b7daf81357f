"""Envelopes: how jaxlib serialises its own part of an executable. In IFRT: SerializedXlaExecutableMetadata.

jaxlib opens one in a tenth of the time that it takes over even a stub. So the cache keeps them, and hlow writes the
plainest itself. The format is private, so it does that only once this process has seen jaxlib write the like.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jax.errors import JaxRuntimeError
from jaxlib import xla_client

from hlow.ir import Shape
from hlow.jax.modules import Lowered
from hlow.jax.pjrt.c_api import MARK
from hlow.jax.pjrt.protobuf import Message, delimited

_PRIMITIVE_TYPES = {name.lower(): x.value for name, x in xla_client.PrimitiveType.__members__.items()}


class Envelopes:
    def __init__(self) -> None:
        self._seen: set[object] = set()
        self._lists_arguments = False  # as later releases do

    def written_for(self, lowered: Lowered, device_ids: Sequence[int]) -> bytes:
        """Empty if jaxlib must be given a stub."""
        traits = _traits(lowered, device_ids)
        return _written(lowered, self._lists_arguments) if traits and traits <= self._seen else b""

    def taken_from(self, executable: Any, lowered: Lowered, device_ids: Sequence[int]) -> bytes:
        """jaxlib's own, which ends with the plug-in's part. It is empty if this jaxlib cannot make such a one."""
        if any(shape.holds_token for shape in (*lowered.arguments, *lowered.results)):
            return b""  # on several devices, jaxlib crashes as it serialises their layouts
        envelope = b""
        with suppress(JaxRuntimeError):
            envelope = bytes(executable.serialize())
        if traits := _traits(lowered, device_ids):
            for lists_arguments in self._lists_arguments, not self._lists_arguments:
                if envelope == _written(lowered, lists_arguments):
                    self._lists_arguments = lists_arguments
                    self._seen |= traits
                    break
        return envelope if envelope.endswith(MARK.encode()) else b""


def _traits(lowered: Lowered, device_ids: Sequence[int]) -> set[object]:
    """All that its envelope depends on, but for sizes and its name. Empty if it is not of the plainest kind."""
    shapes = *lowered.arguments, *lowered.results
    if len(device_ids) > 1 or not lowered.has_plain_signature:
        return set()
    if any(x.dynamic or x.holds_token or x.dtype.text not in _PRIMITIVE_TYPES for x in shapes):
        return set()
    return {device_ids[0], *(("in", x.dtype) for x in lowered.arguments), *(("out", x.dtype) for x in lowered.results)}


def _written(lowered: Lowered, lists_arguments: bool) -> bytes:
    results = [{1: (sizes := _sizes(x)), 2: _type(x), 4: "device", 6: sizes} for x in lowered.results]
    arguments = [{4: _sizes(x), 5: _type(x)} for x in lowered.arguments if lists_arguments]
    return delimited({1: 3, 2: "pjrt_ifrt", 5: results, 6: arguments, 7: lowered.interface.name, 9: ""}) + MARK.encode()


def _sizes(shape: Shape) -> Message:
    return {1: shape.dims} if shape.dims else {}


def _type(shape: Shape) -> Message:
    return {1: _PRIMITIVE_TYPES[shape.dtype.text]}
