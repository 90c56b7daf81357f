"""`jax.device_put` from some processes' devices to others'. jaxlib would need a transport of its own for it."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax._src import dispatch
from jaxlib import xla_client

from hlow.jax.internals import wrap
from hlow.jax.platforms import Platform


def install(platforms: Any) -> None:
    """`platforms` has hlow's, by their clients."""

    def crosses(source: Any, target: Any) -> bool:
        sources, targets = source._internal_device_list, target._internal_device_list
        is_ours = sources[0].client is targets[0].client and sources[0].client in platforms
        return is_ours and bool(sources.process_indices != targets.process_indices)

    def is_supported(original: Any, ndim: int, source: Any, target: Any) -> Any:
        if not crosses(source, target):
            return original(ndim, source, target)
        is_alike = source._to_xla_hlo_sharding(ndim) == target._to_xla_hlo_sharding(ndim)
        return is_alike and source.num_devices == target.num_devices

    def copy(original: Any, arrays: Any, devices: Any, shardings: Any, semantics: Any) -> Any:
        if not any(crosses(x.sharding, target) for x, target in zip(arrays, shardings)):
            return original(arrays, devices, shardings, semantics)
        return [
            _moved(x, target, platforms[where[0].client])
            if crosses(x.sharding, target)
            else original([x], [where], [target], [how])[0]
            for x, where, target, how in zip(arrays, devices, shardings, semantics)
        ]

    def put(original: Any, aval: Any, sharding: Any, shards: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
        x = shards[0] if len(shards) == sharding.num_devices == 1 else None
        if isinstance(x, jax.Array) and x.committed and x.sharding.num_devices == 1 and crosses(x.sharding, sharding):
            return _moved(x, sharding, platforms[devices[0].client])
        return original(aval, sharding, shards, devices, *args, **kwargs)

    wrap(xla_client, "batched_device_put", put)  # when the target is a device, and not a sharding
    wrap(dispatch, "_is_supported_cross_host_transfer", is_supported)
    wrap(xla_client, "batched_copy_array_to_devices_with_sharding", copy)


def _moved(x: Any, sharding: Any, platform: Platform) -> Any:
    """Each shard goes to the device in the same place. All processes take them in one order, so none waits in vain."""
    own, shards, devices = {shard.device: shard.data for shard in x.addressable_shards}, [], []
    for source, target in zip(x.sharding._device_assignment, sharding._device_assignment):
        is_target = target.process_index == target.client.process_index()
        if source in own or is_target:
            with jax.transfer_guard("allow"):
                shard = np.asarray(own[source]) if source in own else np.empty(sharding.shard_shape(x.shape), x.dtype)
            if source.process_index != target.process_index:
                shard = platform.send(shard, source.id, target.id)
            if is_target:
                shards.append(shard)
                devices.append(target)
    aval = x.aval.update(sharding=None)
    return xla_client.batched_device_put(aval, sharding, shards, devices, committed=True)
