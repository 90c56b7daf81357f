"""From a place in the text of JAX's module, to the lines of Python that made it.

Locations are slow to print and to parse, so a program is compiled without them and they are printed only for an error.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from hlow.errors import Span
from hlow.frontends.mlir.attributes import unescaped

_PLACE = re.compile(r'"([^"\n]+)":(\d+):\d+')
_FUNCTION = re.compile(r' *func\.func \w+ (@"[^"]*"|@[^(]*)\(')


def source_lines(located_text: Callable[[], str], span: Span) -> list[str]:
    """`located_text` gives the span's text, line for line, with locations."""
    return list(dict.fromkeys(_places(located_text().split("\n"), span.line - 1, set())))


def _places(lines: list[str], number: int, seen: set[str]) -> Iterator[str]:
    """An op in a library's jitted function has no line of the user's, so it gets those of the function's calls."""
    opens_region = lines[number].endswith("{")  # then its location follows the region
    indent = lines[number].removesuffix(lines[number].lstrip())
    last = next((line for line in lines[number:] if line.startswith(indent + "}") and " loc(" in line), "")
    if place := _PLACE.search(last if opens_region or " loc(" not in lines[number] else lines[number]):
        yield f"{unescaped(place[1])}:{place[2]}"
        return
    function = next(filter(None, map(_FUNCTION.match, lines[number::-1])), None)
    if function and function[1] not in seen:
        seen.add(function[1])
        for caller, line in enumerate(lines):
            if f"call {function[1]}(" in line:
                yield from _places(lines, caller, seen)
