"""Module splitting: some of a unit's functions as a module of their own, to be linked. In LLVM: SplitModule.

A function that is *placed* is compiled in one submodule, and declared in the others that call it. Whatever else it
uses, such as a table or a function that it inlines, is copied beside it.
"""

from __future__ import annotations

import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from hlow.llvm.builder import COLD

_ENTITY = re.compile(r"\n(?=define |declare |@)")
_SYMBOL = re.compile(r"@[\w.$]+")
_CONSTANT = re.compile(r"@[\w.]+ = (private constant|external global) ")
_FUNCTION_COST = 10  # in lines, which each take LLVM some 50 microseconds
_LEAST_PART = 60  # lines; a part costs as much as 25 by itself
_COLD_COST = 0.28  # of a line that is not optimised


class Function(NamedTuple):
    symbol: str
    copied: set[str]
    called: set[str]  # the placed functions that it needs
    is_cold: bool
    cost: float


def entities_of(text: str) -> tuple[str, dict[str, str]] | None:
    """A module's first lines, and the text of each of its symbols. None if it has variables, which cannot be copied."""
    head, *items = _ENTITY.split(text)
    if any(item.startswith("@") and not _CONSTANT.match(item) for item in items):
        return None
    return head, {_SYMBOL.findall(item, 0, 200)[0]: item for item in items}


def inlined_in(text: str) -> set[str]:
    """The internal functions that are marked for inlining, or are called with that mark."""
    lines = (text[text.rfind("\n", 0, mark.start()) + 1 : mark.start()] for mark in re.finditer("alwaysinline", text))
    return {symbol for line in lines for symbol in _SYMBOL.findall(line)[:1]}


def survey(symbol: str, entities: Mapping[str, str], placed: Container[str]) -> Function:
    """Find what a function uses, by itself or through what is copied beside it."""
    copied, called, pending, lines = set[str](), set[str](), [symbol], 0
    while pending:
        text = entities[pending.pop()]
        lines += text.count("\n")
        inlined = inlined_in(text) if "alwaysinline" in text else ()
        for used in set(_SYMBOL.findall(text)) - copied - {symbol}:
            if used in placed and used not in inlined:
                called.add(used)
            elif used in entities:
                copied.add(used)
                pending.append(used)
    is_cold = COLD in _heading(entities[symbol])
    return Function(symbol, copied, called, is_cold, (_FUNCTION_COST + lines) * (_COLD_COST if is_cold else 1))


def submodule(head: str, functions: Sequence[Function], entities: Mapping[str, str], *, is_weak: bool) -> str:
    """A weak one may be linked for just some of its functions: the rest may be defined twice, or lack their callees."""
    texts = {symbol: declaration(entities[symbol], is_weak=is_weak) for x in functions for symbol in x.called}
    texts |= {symbol: entities[symbol] for x in functions for symbol in x.copied}
    for function in functions:
        definition = entities[function.symbol].removeprefix("define").removeprefix(" internal")
        texts[function.symbol] = f"define{' weak_odr' * is_weak}{definition}"
    return "\n".join([head, *(texts[symbol] for symbol in sorted(texts))])


def declaration(entity: str, *, is_weak: bool) -> str:
    """With no promise that the function is near: each part is mapped by itself, perhaps gigabytes away."""
    if entity.startswith("declare"):
        return entity
    signature = _heading(entity).removeprefix("define").removeprefix(" internal").removeprefix(" dso_local")
    return f"declare{' extern_weak' * is_weak}{signature}"


def _heading(definition: str) -> str:
    return definition[: definition.index(" {\n")]


def cost_of(functions: Sequence[Function]) -> float:
    return sum(function.cost for function in functions)


def balanced(functions: Sequence[Function], most: int) -> list[list[Function]]:
    """At most `most` parts of like cost. Costliest first, each function joins the part that has the least so far."""
    count = max(1, min(most, len(functions), int(cost_of(functions) // _LEAST_PART)))
    parts: list[list[Function]] = [[] for _ in range(count)]
    totals = [0.0] * count
    for function in sorted(functions, key=lambda function: -function.cost):
        lightest = totals.index(min(totals))
        parts[lightest].append(function)
        totals[lightest] += function.cost
    is_even = count == 1 or min(totals) >= _LEAST_PART / 2
    return [part for part in parts if part] if is_even else balanced(functions, count - 1)
