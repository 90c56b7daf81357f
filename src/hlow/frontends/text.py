"""Text in either language, told apart by how it starts."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hlow.errors import ArgumentError, ParseError, Source
from hlow.frontends.lexer import BLANK, Lexer
from hlow.frontends.literals import StandIns
from hlow.frontends.mlir.parser import parse_tree
from hlow.frontends.patterns import regex
from hlow.frontends.stablehlo.entry import EntryFunction, public_functions
from hlow.frontends.surroundings import MLIR_START, find_program, normalised
from hlow.ir import Module

_MLIR = regex(rf"{BLANK}(?:{MLIR_START}|module\b)")
_SPLIT = regex(r"^[ \t]*// -----.*$|\Z", re.MULTILINE)


def parse(
    text: str,
    path: str = "<text>",
    *,
    seed: int | None = None,
    platform: int = 0,
    resources: Mapping[str, Any] | None = None,
    partitions: int = 1,
) -> Module:
    """The module in HLO or StableHLO text. `path` is what errors call the text.

    Given a `seed`, constants that were elided get random values. `platform` picks among those of a JAX export.
    `resources` holds the raw bytes of any `dense_resource<name>` that the text does not. `partitions` is how many
    devices it is meant for, if it does not say.
    """
    if not isinstance(text, str):
        raise ArgumentError(f"expected a program's text, not {type(text).__name__}; hlow.load reads a file")
    source, start = find_program(text, path)
    stand_ins = StandIns(seed)
    if not _MLIR.match(source.text, start):
        from hlow.frontends.hlo.parser import parse_hlo  # JAX's programs never need it

        if (lexer := Lexer(source, start)).finished:
            raise lexer.expected("an HLO or StableHLO program")
        return parse_hlo(source, start, stand_ins)
    return parse_mlir(source, start, stand_ins, platform=platform, resources=resources, partitions=partitions)


def parse_mlir(
    source: Source,
    start: int = 0,
    stand_ins: StandIns | None = None,
    *,
    platform: int = 0,
    resources: Mapping[str, Any] | None = None,
    partitions: int = 1,
) -> Module:
    """As `parse`, for text that is known to be StableHLO from `start` on."""
    tree = parse_tree(source, start, stand_ins, resources)
    tree.partitions = partitions
    names = public_functions(tree)
    if len(names) != 1:
        found = ", ".join(f"@{name}" for name in names[:5]) or "none"
        message = f"expected a function @main, or only one public function; found {found}"
        raise ParseError(message, Lexer(source).span(Lexer(source, start).pos))
    return EntryFunction(tree, names[0], platform).module()


def split_tests(text: str, path: str) -> Iterator[tuple[Source, int]]:
    """Each part of a file with `// -----` lines: the text up to its end, and where it starts."""
    text, start = normalised(text), 0
    for split in _SPLIT.finditer(text):
        yield Source(path, text[: split.start()]), start
        start = split.end()


def parse_tests(source: Source, start: int) -> list[Module]:
    """The programs in one part of a StableHLO test file: @main, or else each public function with no arguments."""
    tree = parse_tree(source, start)
    entries = [EntryFunction(tree, name) for name in public_functions(tree)]
    return [entry.module() for entry in entries if not entry.types or len(entries) == 1]
