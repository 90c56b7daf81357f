"""Replica groups: which devices a collective joins. In XLA: GetParticipatingDevicesGroups.

Device `replica * partitions + partition` runs that partition of that replica.
"""

from __future__ import annotations

from hlow.errors import ArgumentError, ShapeError, counted
from hlow.ir import Dims, Node, Op, Partitioning

Groups = tuple[Dims, ...]


def partitioning_over(count: int, declared: Partitioning) -> Partitioning:
    """How a program lies on `count` devices. One that does not say how many replicas it has may have any number."""
    partitions = 1 if declared.is_automatic and count == 1 else declared.partitions
    if count % partitions or declared.replicas not in (1, count // partitions):
        raise ArgumentError(f"the program is written for {declared.devices} devices, so it cannot run on {count}")
    return Partitioning(count // partitions, partitions)


def device_groups(node: Node, partitioning: Partitioning) -> Groups:
    """A collective's groups, or a permute's pairs, by device number."""
    is_permute = node.op is Op.COLLECTIVE_PERMUTE
    written: Groups = node.attrs["source_target_pairs" if is_permute else "replica_groups"]
    noun, views = _numbering(node, partitioning, written)
    count = len(views[0])
    named = {number for group in written for number in group}
    if max(named, default=0) >= count:
        message = f"this {node.op} names {noun} {max(named)}, but the program runs with {counted(count, noun)}"
        raise ShapeError(message, node.span)
    if not is_permute:
        written = tuple(filter(None, written)) or (tuple(range(count)),)
        if 0 < len(named) < count and node.op is not Op.COLLECTIVE_BROADCAST:  # which gives the others zeros
            missed = min(set(range(count)) - named)
            raise ShapeError(f"the groups of this {node.op} miss {noun} {missed} of {count}", node.span)
    if noun == "replica" and node.attrs["channel_id"] > 0:  # each group takes in all of its replicas' partitions
        return tuple(tuple(view[number] for view in views for number in group) for group in written)
    return tuple(tuple(view[number] for number in group) for view in views for group in written)


def _numbering(node: Node, partitioning: Partitioning, written: Groups) -> tuple[str, list[range]]:
    """What a collective's numbers count, and the devices that they stand for in each place where they apply."""
    devices, step = range(partitioning.devices), partitioning.partitions
    if node.attrs.get("use_global_device_ids"):
        return "device", [devices]
    # With no partitions to speak of, numbers above 0 can only mean replicas.
    is_across_partitions = node.attrs["channel_id"] > 0 and "use_global_device_ids" not in node.attrs
    if is_across_partitions and (step > 1 or not any(map(any, written))):
        return "partition", [devices[first : first + step] for first in devices[::step]]
    return "replica", [devices[partition::step] for partition in range(step)]


def chains_of(pairs: Groups) -> tuple[Groups, Groups]:
    """A permute's pairs as open chains and as rings. In both, each device sends to the next."""
    following = {pair[0]: pair[1] for pair in pairs}

    def walk(device: int) -> Dims:
        visited = [device]
        while visited[-1] in following:
            visited.append(following.pop(visited[-1]))
        return tuple(visited)

    chains = tuple(map(walk, sorted(following.keys() - following.values())))
    return chains, tuple(walk(device)[:-1] for device in sorted(following) if device in following)
