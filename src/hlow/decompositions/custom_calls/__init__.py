"""Libraries' custom calls as ordinary ops, so that a program lowered for one device runs on any.

Importing each family of calls registers its decompositions. Most programs have no custom call, and import none.
"""

from __future__ import annotations

from hlow.errors import HlowError
from hlow.ir import Node


def decompose(node: Node) -> Node | None:
    """A CUSTOM_CALL as ordinary ops of the same type, or None if its target is not a known library's."""
    from hlow.decompositions.custom_calls import cublas, cudnn, jax_kernels, lapack, top_k  # noqa: F401
    from hlow.decompositions.custom_calls.layouts import expand_on_raw_memory
    from hlow.decompositions.custom_calls.registry import decomposition_for

    target = node.attrs["custom_call_target"]
    if (decomposition := decomposition_for(target)) is None:
        return None
    try:
        return expand_on_raw_memory(node, decomposition)
    except HlowError as error:
        raise type(error)(f"{target}: {error.message}", node.span) from None
