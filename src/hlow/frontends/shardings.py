"""Shardings as HLO spells them, which StableHLO also used before Shardy; and the custom calls that carry them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from hlow.errors import ParseError, ShapeError, Span
from hlow.frontends.patterns import regex
from hlow.frontends.replica_groups import transposed_iota
from hlow.ir import AnyShape, Node, Op, Shape, TupleShape, build, make
from hlow.ir.sharding import CONSTRAINT, FULL_TO_SHARD, SHARD_TO_FULL, WHOLE, MeshAxis, Sharding, joined

GLOBAL_TO_LOCAL = "xla.sdy.GlobalToLocalShape"
SHARDY_EDGES = GLOBAL_TO_LOCAL, "xla.sdy.LocalToGlobalShape"  # of a manual computation, in HLO

_LIST = r"([0-9]{1,9}+(?:,[0-9]{1,9}+)*+)"
_TILES = regex(rf"devices=\[{_LIST}\](?:<=\[{_LIST}\](?:T\({_LIST}\))?|{_LIST})")
_KIND = regex(rf"(?:^|[{{,])\{{(replicated|manual|unreduced|unknown|maximaldevice=(\d{{1,9}})|{_TILES.pattern})")
_LAST_TILES = regex(r"last_tile_dim_(replicate)|last_tile_dims=\{([a-z,]*+)\}")


def read_shardings(text: str, shapes: Sequence[Shape], partitions: int, span: Span) -> list[Sharding | None]:
    """A sharding for each array, from one for all or a tuple of them. None is one that is left to the compiler."""
    text = "".join(text.split())
    found = list(_KIND.finditer(text))
    if len(found) == 1:
        found *= len(shapes)
    if len(found) != len(shapes):
        raise ParseError(f"expected a sharding for each of {list(shapes)}", span)
    return [_sharding(each, shape.rank, partitions, span) for each, shape in zip(found, shapes)]


def only_device(text: str) -> Sharding | None:
    """The sharding of a custom call that one partition makes alone, if the text says that it is one."""
    found = _KIND.search("".join(text.split()))
    return Sharding(device=int(found[2])) if found and found[2] else None


def declared_partitions(text: str) -> int:
    """As many as the first tiled sharding in a text has."""
    found = _TILES.search(text)
    return math.prod(_numbers(found[1])) if found else 1


def _sharding(found: re.Match[str], rank: int, partitions: int, span: Span) -> Sharding | None:
    whole = Sharding.replicated(rank)
    if found[1] == "unknown":
        return None
    if found[1] in ("manual", "unreduced"):
        every = MeshAxis(range(partitions))
        return whole._replace(manual=every) if found[1] == "manual" else whole._replace(unreduced=every)
    if not found[3]:
        return whole
    sizes, grid, order, listed = map(_numbers, found.groups()[2:])
    devices = listed or transposed_iota(grid, order or range(len(grid)), span)
    last = _LAST_TILES.match(found.string, found.end())
    kinds = (last[1] or last[2]).split(",") if last else []
    if math.prod(sizes) != partitions or sorted(devices) != list(range(partitions)):
        raise ShapeError(f"a sharding must name each of the program's {partitions} partitions once", span)
    if len(sizes) != rank + len(kinds):
        raise ShapeError(f"this sharding is for an array of rank {len(sizes) - len(kinds)}, not {rank}", span)
    axes = [MeshAxis(each.tolist()) for each in np.unravel_index(np.argsort(devices), sizes)]
    named = dict(zip(kinds, axes[rank:]))
    return Sharding(tuple(axes[:rank]), named.get("unreduced", WHOLE), joined(named.get("manual", WHOLE)))


def _numbers(text: str | None) -> list[int]:
    return list(map(int, text.split(","))) if text else []


def constrained(x: Node, sharding: Sharding, open_dims: Sequence[int] = (), *, is_kept: bool = False) -> Node:
    """`x`, laid out so. The open axes may be split further. One that `is_kept` stays even if nothing uses it."""
    config = f"unspecified_dims=[{','.join(map(str, open_dims))}]" if open_dims else ""
    return marked(CONSTRAINT, x, x.shape, sharding, backend_config=config, custom_call_has_side_effect=is_kept)


def marked(target: str, x: Node, shape: Shape, sharding: Sharding, **attrs: object) -> Node:
    origin = x.origin and x.origin._replace(name="sharding")
    return make(Op.CUSTOM_CALL, x, shape=shape, origin=origin, custom_call_target=target, sharding=sharding, **attrs)


def all_constrained(x: Node, shardings: Iterable[Sharding | None], *, is_kept: bool = False) -> Node:
    """As `constrained`, for each array or token of a value that may be a tuple."""
    remaining = iter(shardings)
    if isinstance(x.type, TupleShape):
        return build.tuple_of(all_constrained(each, remaining, is_kept=is_kept) for each in build.elements(x))
    sharding = next(remaining)
    return constrained(x, sharding, is_kept=is_kept) if sharding and says_something(x.shape, sharding) else x


def says_something(shape: Shape, sharding: Sharding) -> bool:
    """A scalar can be laid out in only one way, unless it is a partial sum."""
    return bool(shape.rank or sharding.unreduced) and not shape.holds_token


def parts_of(shape: AnyShape) -> list[Shape]:
    """Its arrays and tokens."""
    return [shape] if isinstance(shape, Shape) else [part for each in shape.elements for part in parts_of(each)]


def has_manual_edges(text: str) -> bool:
    return any(target in text for target in (FULL_TO_SHARD, SHARD_TO_FULL, *SHARDY_EDGES))


def is_unpartitioned(text: str) -> bool:
    """XLA leaves shardings on a program that it has partitioned, but then there are channels between the parts."""
    if has_manual_edges(text):
        return True
    return ("{devices=" in text or "xla.sdy." in text) and not re.search(
        r"channel_(id|handle)\b|partition[-_]id\b", text
    )
