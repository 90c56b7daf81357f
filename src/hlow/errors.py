"""The errors that a user can cause, and the place in their text that each points at."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_WIDEST_EXCERPT = 160


@dataclass(frozen=True, eq=False)
class Source:
    """A program's text, and the name to call it by."""

    path: str
    text: str = field(repr=False)
    made_at: Callable[[Span], list[str]] | None = None  # the lines of code that may have generated a part of the text

    def __reduce__(self) -> tuple[type[Source], tuple[str, str]]:
        return Source, (self.path, self.text)


class LazySource(Source):
    """One whose text is made only if an error needs it."""

    def __init__(self, path: str, make_text: Callable[[], str], made_at: Callable[[Span], list[str]]) -> None:
        vars(self).update(path=path, made_at=made_at, make_text=functools.cache(make_text))

    @property
    def text(self) -> str:
        text: str = vars(self)["make_text"]()
        return text


class Span(NamedTuple):
    """A stretch of a program's text. Lines are counted only when an error needs them."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    def render(self, message: str) -> str:
        text = self.source.text
        places = self.source.made_at(self) if self.source.made_at else []
        if places and not any(f"(from {place})" in message for place in places):
            message += f" (from {' or '.join(places)})"
        line_start = text.rfind("\n", 0, self.start) + 1
        line_end = text.find("\n", self.start)
        line_end = len(text) if line_end < 0 else line_end
        # A line may hold megabytes of constant, so show only the part around the fault.
        left = line_start if self.start - line_start < _WIDEST_EXCERPT else self.start - _WIDEST_EXCERPT // 2
        right = min(line_end, self.start + _WIDEST_EXCERPT)
        excerpt = "".join(c if c.isprintable() else " " for c in text[left:right]).rstrip()
        caret = " " * (self.start - left) + "^" * max(1, min(self.end, right) - self.start)
        return f"{self.source.path}:{self.line}:{self.start - line_start + 1}: error: {message}\n{excerpt}\n{caret}"


def counted(count: int, noun: str) -> str:
    """For a message: "1 operand", "2 operands"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


class HlowError(Exception):
    """The base of every error that hlow raises on purpose."""

    def __init__(self, message: str, span: Span | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.span = span

    def __str__(self) -> str:
        return self.span.render(self.message) if self.span else self.message


class ParseError(HlowError):
    """The text is not a program."""


class ShapeError(HlowError):
    """An instruction is ill-typed. `attr` names the attribute at fault, if one is."""

    def __init__(self, message: str, span: Span | None = None, *, attr: str | None = None) -> None:
        super().__init__(message, span)
        self.attr = attr


class UnsupportedError(HlowError):
    """The program is valid, but needs something that hlow lacks."""


class ArgumentError(HlowError):
    """An argument or an option is not what the program takes."""


class DeviceError(HlowError):
    """A device is unknown, missing or out of memory."""


class ExecutionError(HlowError):
    """A program failed while running."""
