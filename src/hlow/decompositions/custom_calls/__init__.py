"""Libraries' custom calls as ordinary ops, so that a program lowered for one device runs on any.

Importing each family of calls files its recipes.
"""

from __future__ import annotations

from hlow.decompositions.custom_calls import convolutions, factorisations, gemms, random_bits, selections, sweeps  # noqa: F401
from hlow.decompositions.custom_calls.call import Call, recipe_for
from hlow.errors import HlowError
from hlow.ir import Node


def decompose(node: Node) -> Node | None:
    """A CUSTOM_CALL as ordinary ops of the same type, or None if its target is not a known library's."""
    target = node.attrs["custom_call_target"]
    if (recipe := recipe_for(target)) is None:
        return None
    try:
        return Call(node).expand(recipe)
    except HlowError as error:
        raise type(error)(f"{target}: {error.message}", node.span) from None
