"""The shardings on a module's ops, in Shardy's spelling or the one before it, as the shardings of HLO."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hlow.errors import Span
from hlow.frontends import shardings
from hlow.frontends.mlir.tree import Tree
from hlow.frontends.patterns import regex
from hlow.frontends.shardy import ShardyReader, Written, devices_of
from hlow.ir import Node, Shape
from hlow.ir.sharding import Partitioning, Sharding, checked_partitioning

_SHARDY = regex(r"\bsdy\.(?!mesh\b)")

Attrs = Mapping[str, Any]


class Meshes(ShardyReader):
    def __init__(self, tree: Tree) -> None:
        replicas, partitions = (tree.attrs.get(f"mhlo.num_{name}") for name in ("replicas", "partitions"))
        replicas, partitions = (n if type(n) is int else 1 for n in (replicas, partitions))
        super().__init__(tree.meshes, max(tree.partitions, partitions, devices_of(tree.meshes)))
        has_shardings = tree.partitions > 1 or (self.count > 1 and _has_shardings(tree.source.text))
        self._has_partial_sums = has_shardings and "unreduced" in tree.source.text  # which even a scalar may be
        self.partitioning: Partitioning = checked_partitioning(replicas, self.count, has_shardings)

    @property
    def has_free_axes(self) -> bool:
        return self.partitioning.is_automatic and self.manual.size < self.count

    def constrained(self, values: Sequence[Node], attrs: Attrs, span: Span, *, is_kept: bool = False) -> list[Node]:
        """The values, with any sharding that their op's, argument's or result's attributes give them."""
        if "sdy.sharding" in attrs and all(isinstance(x.type, Shape) for x in values):
            if self.only_device(attrs, span):
                return list(values)
            written = self.read_for(attrs["sdy.sharding"], values, span)
            return [self.constraint(x, each, is_kept=is_kept) for x, each in zip(values, written)]
        if "mhlo.sharding" in attrs:
            parts = [part for x in values for part in shardings.parts_of(x.type)]
            given = iter(shardings.read_shardings(str(attrs["mhlo.sharding"]), parts, self.count, span))
            return [shardings.all_constrained(x, given, is_kept=is_kept) for x in values]
        return list(values)

    def constraint(self, x: Node, written: Written, *, is_kept: bool = False) -> Node:
        sharding = written.sharding(self.manual)
        matters = shardings.says_something(x.shape, sharding) or (self._has_partial_sums and not x.shape.holds_token)
        if written.device is not None or not matters:
            return x
        return shardings.constrained(x, sharding, written.open_dims, is_kept=is_kept)

    def only_device(self, attrs: Attrs, span: Span) -> Sharding | None:
        """The sharding of a custom call that one partition makes alone."""
        if "mhlo.sharding" in attrs:
            return shardings.only_device(str(attrs["mhlo.sharding"]))
        devices = [each.device for each in self.read(attrs.get("sdy.sharding", ""), span) if each.device is not None]
        return Sharding(device=devices[0]) if devices else None


def _has_shardings(text: str) -> bool:
    """A mesh alone is not enough: the collectives of a partitioned program name its axes."""
    return bool(_SHARDY.search(text)) or ("mhlo.sharding" in text and shardings.is_unpartitioned(text))
