"""Module splitting, for parallel code generation: one module's text as several, to be linked. In LLVM: SplitModule.

Each function goes to one part, and is declared in the others that call it. Whatever is inlined, constant or only
declared is repeated in each part that needs it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from hlow.llvm.builder import COLD, OUTLINED

_ENTITY = re.compile(r"\n(?=define |declare |@)")
_SYMBOL = re.compile(r"@[\w.$]+")
_CONSTANT = re.compile(r"@[\w.]+ = (private constant|external global) ")
_FUNCTION_COST = 15  # in lines, which each take LLVM some 40 microseconds
_LEAST_PART = 80  # lines; a part costs as much as 30 by itself
_LEAST_COLD = 20  # less costs no more among optimised functions than a thread and a module of its own would
_COLD_COST = 0.25  # of a line that is not optimised


class Submodule(NamedTuple):
    text: str
    is_cold: bool = False
    is_outlined: bool = False
    cost: float = 0


def split(text: str, most: int) -> list[Submodule]:
    """A `Unit`'s text as at most `most` modules of like size, as many of cold code, and one per outlined kernel."""
    head, *items = _ENTITY.split(text)
    if any(item.startswith("@") and not _CONSTANT.match(item) for item in items):
        return [Submodule(text)]
    entities = {_SYMBOL.findall(item, 0, 200)[0]: item for item in items}
    inlined = _inlined(text)
    headings = {s: x[: x.index(" {\n")] for s, x in entities.items() if x.startswith("define") and s not in inlined}
    needs = {symbol: _needs(symbol, entities, headings) for symbol in headings}
    hot: dict[str, float] = {}
    cold: dict[str, float] = {}
    families: dict[str, dict[str, float]] = defaultdict(dict)
    for symbol, heading in headings.items():
        lines = sum(entities[x].count("\n") for x in {symbol} | (needs[symbol] - headings.keys()))
        if OUTLINED in heading:
            families[symbol.partition("$")[0]][symbol] = _FUNCTION_COST + lines
        elif COLD in heading:
            cold[symbol] = (_FUNCTION_COST + lines) * _COLD_COST
        else:
            hot[symbol] = _FUNCTION_COST + lines
    if hot and sum(cold.values()) < _LEAST_COLD:
        hot, cold = hot | cold, {}
    groups = [*_balanced(hot, most), *_balanced(cold, most), *families.values()]

    def spelled(symbol: str, own: Container[str]) -> str:
        if symbol not in headings:
            return entities[symbol]
        if symbol in own:
            return entities[symbol].replace("define internal", "define", 1)
        return _declaration(headings[symbol])

    def part(own: dict[str, float]) -> Submodule:
        symbols = sorted(set(own).union(*(needs[symbol] for symbol in own)))
        module = "\n".join([head, *(spelled(symbol, own) for symbol in symbols)])
        is_cold = own.keys() <= cold.keys()
        is_outlined = OUTLINED in headings[next(iter(own))]
        return Submodule(module, is_cold, is_outlined, sum(own.values()))

    return [part(own) for own in groups if own] or [Submodule(text)]


def _declaration(heading: str) -> str:
    """With no promise that the function is near: each part is mapped by itself, perhaps gigabytes away."""
    signature = heading.removeprefix("define").removeprefix(" internal").removeprefix(" dso_local")
    return "declare" + signature.replace(OUTLINED, "")


def _inlined(text: str) -> set[str]:
    """The internal functions that are marked for inlining, or are called somewhere with that mark."""
    lines = (text[text.rfind("\n", 0, mark.start()) : mark.start()] for mark in re.finditer("alwaysinline", text))
    return {symbol for line in lines for symbol in _SYMBOL.findall(line)[:1]}


def _needs(function: str, entities: dict[str, str], placed: Container[str]) -> set[str]:
    """The symbols that a function uses, by itself or through what is repeated beside it."""
    found, pending = set[str](), [function]
    while pending:
        for symbol in _SYMBOL.findall(entities[pending.pop()]):
            if symbol in entities and symbol not in found:
                found.add(symbol)
                if symbol not in placed:
                    pending.append(symbol)
    return found


def _balanced(costs: dict[str, float], most: int) -> list[dict[str, float]]:
    """Costliest first, each function joins the part that has the least so far."""
    count = max(1, min(most, int(sum(costs.values()) // _LEAST_PART)))
    parts: list[dict[str, float]] = [{} for _ in range(count)]
    totals = [0.0] * count
    for symbol in sorted(costs, key=costs.__getitem__, reverse=True):
        lightest = totals.index(min(totals))
        parts[lightest][symbol] = costs[symbol]
        totals[lightest] += costs[symbol]
    return parts if count == 1 or min(totals) >= _LEAST_PART / 2 else _balanced(costs, count - 1)
