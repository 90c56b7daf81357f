"""The lexer of both parsers: a cursor that always rests on the start of a token. In XLA: HloLexer."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from hlow.errors import ParseError, Source, Span
from hlow.frontends.patterns import regex
from hlow.ir.limits import MAX_NESTING, too_deep

T = TypeVar("T")

BLANK = r"\s*+(?:/(?:/[^\n]*+|\*(?s:.*?)\*/)\s*+)*+"
# These two are searched for, so neither may fail after a long scan and then start again inside what it scanned.
COMMENT = r"//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
QUOTED = r'(?<!\\)"(?:[^"\\\n]++|\\.)*+"'
DIGITS = r"[0-9]{1,20}+(?![0-9])"


def token(pattern: str) -> re.Pattern[str]:
    """A pattern that also takes the spaces and comments after it."""
    return regex(f"(?:{pattern}){BLANK}")


_BLANK = regex(BLANK)
_COMMENT = regex(COMMENT)
_INTEGER = token(rf"([-+]?{DIGITS})")
_WORD = token(r"([A-Za-z_][\w.$]*)")
_STRING = token(f"({QUOTED})")
_NEXT = regex(r"[%@#!^]?[\w.-]{1,40}|\S")
_BRACKET = regex(rf"{QUOTED}|{COMMENT}|->|<=|[][(){{}}<>]")


class Lexer:
    def __init__(self, source: Source, start: int = 0) -> None:
        self.source = source
        self.text = source.text
        self.depth = 0
        self.move_to(start)

    def move_to(self, position: int) -> None:
        self.pos: int = _BLANK.match(self.text, position).end()  # type: ignore[union-attr]

    @property
    def finished(self) -> bool:
        return self.pos >= len(self.text)

    def span(self, start: int, end: int | None = None) -> Span:
        """From `start` to `end`, or over the one token there."""
        if end is None:
            found = _NEXT.match(self.text, start)
            end = found.end() if found else start
        return Span(self.source, start, end)

    def expected(self, what: str) -> ParseError:
        if self.finished:
            return ParseError(f"expected {what}, but the text ends", self.span(len(self.text.rstrip())))
        span = self.span(self.pos)
        return ParseError(f"expected {what}, not {self.text[span.start : span.end]!r}", span)

    def at(self, literal: str | tuple[str, ...]) -> bool:
        return self.text.startswith(literal, self.pos)

    def accept(self, literal: str) -> bool:
        if not self.text.startswith(literal, self.pos):
            return False
        self.pos = _BLANK.match(self.text, self.pos + len(literal)).end()  # type: ignore[union-attr]
        return True

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            raise self.expected(repr(literal))

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.pos):
            self.pos = found.end()
        return found

    def take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := pattern.match(self.text, self.pos):
            self.pos = found.end()
            return found
        raise self.expected(what)

    def integer(self) -> int:
        return int(self.take(_INTEGER, "an integer")[1])

    def word(self) -> str:
        return self.take(_WORD, "a name")[1]

    def quoted(self) -> str:
        """The text between quotes, with its escapes as written."""
        return self.take(_STRING, "a string in quotes")[1][1:-1]

    def sequence(self, brackets: Sequence[str], item: Callable[[], T]) -> list[T]:
        """Items between the two `brackets`, with commas between them."""
        self.descend()
        self.expect(brackets[0])
        items = []
        while not self.accept(brackets[1]):
            items.append(item())
            if not self.accept(",") and not self.at(brackets[1]):
                raise self.expected(f"',' or {brackets[1]!r}")
        self.depth -= 1
        return items

    def descend(self) -> None:
        """Count a level of nesting, which the caller takes off `depth` again."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise too_deep(self.span(self.pos))

    def bracketed(self) -> str:
        """Pass over the bracket here and all up to its partner, and give that text."""
        start, depth = self.pos, 0
        if not self.at(("(", "[", "{", "<")):
            raise self.expected("an opening bracket")
        # Angle brackets need not pair up inside others.
        opening, closing = ("<", ">") if self.at("<") else ("([{", ")]}")
        for found in _BRACKET.finditer(self.text, start):
            depth += (found[0] in opening) - (found[0] in closing)
            if depth == 0:
                self.move_to(found.end())
                return self.text[start : found.end()]
        raise ParseError("this bracket is never closed", self.span(start))


def without_comments(text: str) -> str:
    """For text that holds no strings."""
    return _COMMENT.sub(" ", text) if "/" in text else text


def unescape(text: str, escape: re.Pattern[bytes], byte_of: Callable[[bytes], int]) -> str:
    """Both languages escape bytes, not characters."""
    if "\\" not in text:
        return text
    raw = escape.sub(lambda found: bytes([byte_of(found[1])]), text.encode(errors="surrogateescape"))
    return raw.decode(errors="surrogateescape")
