"""What an MLIR location says of the code that made an op."""

from __future__ import annotations

from hlow.frontends.lexer import DIGITS, QUOTED
from hlow.frontends.mlir.attributes import unescaped
from hlow.frontends.patterns import regex
from hlow.ir.records import NamedTuple

_PART = regex(rf"({QUOTED})(?::({DIGITS}))?|(#[\w.$-]+)")


class Place(NamedTuple):
    name: str = ""
    file: str = ""
    line: int = 0


class Locations(dict[str, Place]):
    """For a location's text: its outermost name, and the first file and line in it (the innermost call's)."""

    def __init__(self, aliases: dict[str, str]) -> None:
        super().__init__({"": Place()})
        self.aliases = aliases

    def __missing__(self, location: str) -> Place:
        # Aliases chain as deep as the Python stack that was traced, so follow them in a loop.
        chain: list[tuple[str, Place]] = []
        text = location
        while text not in self:
            self[text] = Place()  # ends a cycle
            place, alias = _first_parts(self.aliases.get(text, "") if text.startswith("#") else text)
            chain.append((text, place))
            text = alias
        inner = self[text]
        for text, place in reversed(chain):
            inner = self[text] = Place(place.name or inner.name, place.file or inner.file, place.line or inner.line)
        return inner


def _first_parts(text: str) -> tuple[Place, str]:
    """What the text itself says, and the alias that says the rest."""
    name = ""
    for quoted, line, alias in _PART.findall(text):
        if alias:
            return Place(name), alias
        if line:
            return Place(name, unescaped(quoted[1:-1]), int(line)), ""
        name = name or unescaped(quoted[1:-1])
    return Place(name), ""
