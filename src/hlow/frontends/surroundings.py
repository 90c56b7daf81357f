"""What a program picks up on its way through terminals, logs and chats. Removing it keeps each line's number."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hlow.errors import Source
from hlow.frontends.lexer import COMMENT
from hlow.frontends.patterns import regex

_INVISIBLE = regex(r"\x1b\[[0-9;]*+[mK]|[\ufeff\u200b]")  # a terminal's colours, and characters of no width
_NOT_A_CHARACTER = regex(r"[\ud800-\udc7f\udd00-\udfff]")  # the surrogates that stand for no byte
# XLA logs a module a line at a time, each behind a prefix such as "I0102 03:04:05.678 9 dump.cc:10] ".
_LOG_PREFIX = regex(r"^(?:[IWEF][0-9]{4} |[0-9]{4}-[0-9-]{5} )[^\]\n]{1,200}\.(?:cc|py):[0-9]+\] ", re.MULTILINE)
_FENCE = regex(r"^[ \t]*+(?:```|~~~).*\n?", re.MULTILINE)
_BLANK = regex(rf"(?:\s++|{COMMENT})*+")

# The patterns below are matched at the first token of a line.
_MODULE = r"(?:builtin\.)?module\s*+(?:@[^\s{]{1,500}+\s*+)?(?:\{|attributes\b)"
_FUNCTION = r"func(?:\.func)?\s++(?:\w++\s++)?@"
MLIR_START = rf'{_MODULE}|{_FUNCTION}|func\.func\b|sdy\.mesh\b|"(?:builtin\.module|func\.func)"|[#!][\w.$-]++[ \t]*+='
_LINE_ENDS = r"[ \t]*+(?:\n|\Z|//|/\*)"
_ASSIGNMENT = r"(?:ROOT[ \t]++)?%?[\w.-]++[ \t]*+=[ \t]*+"
_COMPUTATION = rf"%?[\w.-]++[ \t]*+(?:\(.*)?\{{(?:{_LINE_ENDS}|[ \t]*+{_ASSIGNMENT})"

_HEADER = regex(rf"HloModule\b|{MLIR_START}")
_HEADLESS = regex(
    rf"ENTRY\s|FileNames{_LINE_ENDS}|{_COMPUTATION}|{_ASSIGNMENT}(?:\(*+\w++\[|.*\b(?:parameter|constant|after-all)\()"
)
# A logger's prefix, or the opening quotes of a string, on the header's own line.
_PREFIX = regex(
    rf".{{0,300}}?(?:\s(?=HloModule\s++[\w.%-]++,\s*+\w++=|(?=module\s++@){_MODULE})"
    rf"""|[]:"'][ \t]?(?=HloModule\s++[\w.%-]++(?:,|{_LINE_ENDS})|{_MODULE}|{_FUNCTION}|#loc[0-9]*+\s*+=))"""
)
_CODE = regex(
    rf"(?:.{{0,300}}?(?:\*/|\{{))??[ \t]*+"
    rf"(?:%\w|return %|(?:ROOT|ENTRY|HloModule)\b|{MLIR_START}|{_COMPUTATION}"
    rf"|{_ASSIGNMENT}(?:\(*+\w++\[|[a-z][\w-]*+\())"
)


def find_program(text: str, path: str) -> tuple[Source, int]:
    """The text up to the end of the program's Markdown block, if it is in one, and where the program starts."""
    text = normalised(text)
    start, end = _block_with_program(text) if "```" in text or "~~~" in text else (0, len(text))
    found = _start_of_program(text, start, end)
    return Source(path, text[:end]), start if found is None else found


def normalised(text: str) -> str:
    text = text.rstrip("\x1a\0")
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    if "\x1b" in text or not text.isascii():
        text = _NOT_A_CHARACTER.sub("\ufffd", _INVISIBLE.sub("", text)).replace("\xa0", " ")
    if ".cc:" in text:
        text = _LOG_PREFIX.sub(lambda found: " " * len(found[0]), text)
    return text


def end_of_code(text: str, start: int) -> int:
    """The end of the last line that looks like code. Any text past it that a definition does not need is a log."""
    line_end = len(text)
    while (line_start := text.rfind("\n", start, line_end) + 1) and not _CODE.match(text, line_start, line_end):
        line_end = line_start - 1
    return line_end


def _block_with_program(text: str) -> tuple[int, int]:
    """The first with a header, else the first with anything like a program, else the whole text."""
    fences = list(_FENCE.finditer(text))
    closings = [fence.start() for fence in fences[1::2]] + [len(text)]
    blocks = list(zip([fence.end() for fence in fences[::2]], closings))
    starts = {block: start for block in blocks if (start := _start_of_program(text, *block)) is not None}
    with_header = [block for block, start in starts.items() if _HEADER.match(text, start)]
    return [*with_header, *starts, (0, len(text))][0]


def _start_of_program(text: str, start: int, end: int) -> int | None:
    lines, previous = _lines(text, start, end), None
    for line in lines:
        if _HEADER.match(text, line, end):
            return line
        if _HEADLESS.match(text, line, end):
            # A line that opens a brace just before the code is a misspelled header, which must be reported.
            first = previous if previous is not None and text[previous:line].rstrip().endswith("{") else line
            # Whatever comes before a header is a log, even if it looks like code.
            return next((later for later in lines if _HEADER.match(text, later, end)), first)
        if prefix := _PREFIX.match(text, line, end):
            return prefix.end()
        previous = line
    return None


def _lines(text: str, start: int, end: int) -> Iterator[int]:
    """Where each line's first token is, past any comments."""
    while (start := _BLANK.match(text, start, end).end()) < end:  # type: ignore[union-attr]
        yield start
        start = text.find("\n", start, end) + 1 or end
