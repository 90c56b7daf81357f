"""JAX programs on four of the plug-in's devices. They need a process of their own, since JAX counts devices once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

jax.config.update("jax_num_cpu_devices", 4)
DEVICES, BOTH = jax.devices(), P(("a", "b"))
X = np.arange(32, dtype=np.float32).reshape(8, 4)


def mesh_of(devices):
    return Mesh(np.array(devices)[[2, 0, 3, 1]].reshape(2, 2), ("a", "b"))


def collectives(x, w):
    return (
        lax.psum(x * w, "a") + lax.axis_index("b"),
        lax.pmax(x, ("a", "b")),
        lax.all_gather(x, "b", axis=1, tiled=True),
        lax.psum_scatter(x, ("a", "b"), scatter_dimension=1, tiled=True),
        lax.all_to_all(x, "a", 0, 1, tiled=True),
        lax.ppermute(x, "b", [(0, 1)]),
    )


def test_arrays_live_on_each_device():
    assert [(device.platform, device.id) for device in DEVICES] == [("cpu", i) for i in range(4)]
    y = jax.device_put(X, DEVICES[2]) + 1
    moved = jax.device_put(y, DEVICES[3])
    assert (y.devices(), moved.devices()) == ({DEVICES[2]}, {DEVICES[3]})
    assert_array_equal(moved, X + 1)


def test_shard_map_agrees_with_xla():
    specs = {"in_specs": (BOTH, P()), "out_specs": (P("b"), P(), P("a", "b"), P(None, ("b", "a")), BOTH, BOTH)}
    meshes = mesh_of(DEVICES), mesh_of(jax.devices("cpu"))
    ours, theirs = (jax.jit(jax.shard_map(collectives, mesh=mesh, **specs)) for mesh in meshes)
    for x in X, jax.device_put(X, NamedSharding(meshes[0], BOTH)), X:
        for found, expected in zip(ours(x, X[1]), theirs(X, X[1]), strict=True):
            assert found.devices() == set(DEVICES)
            assert found.sharding.spec == expected.sharding.spec
            assert_array_equal(found, expected)


def test_shard_map_needs_no_jit():
    mesh = jax.make_mesh((4,), ("i",))
    with jax.set_mesh(mesh):
        y = jax.shard_map(lambda x: lax.psum(x, "i") - x, in_specs=P("i"), out_specs=P("i"))(jax.device_put(X, P("i")))
    assert_array_equal(y, np.tile(sum(np.split(X, 4)), (4, 1)) - X)
    assert_array_equal(y.addressable_shards[1].data * 2, 2 * np.asarray(y)[2:4])


def test_pmap():
    share = jax.pmap(lambda x: x / lax.psum(x, "i") + lax.axis_index("i"), "i")
    once = X[:4] / X[:4].sum(0) + np.arange(4)[:, None]
    assert_allclose(share(share(X[:4])), once / once.sum(0) + np.arange(4)[:, None], rtol=1e-6)


def test_training_donates_its_replicated_weights():
    mesh = mesh_of(DEVICES)
    loss = jax.shard_map(
        lambda w, x: lax.pmean(jnp.mean((x @ w) ** 2), ("a", "b")), mesh=mesh, in_specs=(P(), BOTH), out_specs=P()
    )
    step = jax.jit(lambda w, x: w - 1e-4 * jax.grad(loss)(w, x), donate_argnums=0)
    w, expected = jnp.ones(4), np.ones(4)
    for _ in range(3):
        w, expected = step(w, X), expected - 1e-4 * X.T @ X @ expected / 4
    assert_allclose(w * 2, expected * 2, rtol=1e-5)


def test_a_sharded_array_is_summed():
    assert jax.device_put(X, NamedSharding(mesh_of(DEVICES), BOTH)).sum() == X.sum()


def test_a_failure_on_one_device_reaches_the_caller():
    def checked(x):
        return lax.psum(jax.pure_callback(lambda x: np.float32(1 / int(x)), x, x), "i")

    assert_array_equal(jax.pmap(checked, "i")(np.ones(4, np.float32)), [4] * 4)
    with pytest.raises(Exception, match=r"replica 0.*ZeroDivisionError"):
        jax.pmap(checked, "i")(X[0])
