import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import hlow

MESH, BOTH = AbstractMesh((2, 2), ("a", "b")), P(("a", "b"))
X = np.arange(32, dtype=np.float32).reshape(8, 4)


def mapped(function, taken=BOTH, given=BOTH):
    return jax.shard_map(function, mesh=MESH, in_specs=taken, out_specs=given)


def test_each_partition_takes_and_gives_its_shard():
    def body(x, w):
        return (
            lax.psum(x * w, "a") + lax.axis_index("b"),
            lax.all_gather(x, "b", axis=1, tiled=True),
            lax.psum_scatter(x, ("a", "b"), scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "a", 0, 1, tiled=True),
            lax.ppermute(x, "b", [(0, 1)]),
        )

    module = hlow.lower(mapped(body, (BOTH, P()), (P("b"), BOTH, BOTH, BOTH, BOTH)), X, X[1])
    shards = X.reshape(2, 2, 2, 4)
    results = hlow.compile(str(module)).run_replicas([[shards[a, b], X[1]] for a in (0, 1) for b in (0, 1)])
    for device, found in enumerate(results):
        a, b = divmod(device, 2)
        expected = (
            shards[:, b].sum(0) * X[1] + b,
            np.hstack(shards[a]),
            shards.sum((0, 1))[:, device : device + 1],
            shards[:, b, a].reshape(1, 8),
            shards[a, 0] * b,
        )
        for x, y in zip(found, expected, strict=True):
            np.testing.assert_array_equal(x, y)


def test_gradients_pass_between_manual_computations():
    loss = jax.jit(mapped(lambda w, x: lax.psum(jnp.sum((x @ w) ** 2), ("a", "b")), (P(), BOTH), P()))
    run = hlow.compile(hlow.lower(lambda w, x: w - jax.grad(loss)(w, x), X[0], X))
    for (w,) in run.run_replicas([[X[0], x] for x in np.split(X, 4)]):
        np.testing.assert_array_equal(w, X[0] - 2 * X.T @ X @ X[0])


def test_a_whole_value_is_cut_where_it_enters():
    run = hlow.compile(hlow.lower(lambda x: mapped(lambda y: y, P("b", "a"), P("b", "a"))(x + 1), X), "interpreter")
    found = [y for (y,) in run.run_replicas([[X]] * 4)]
    np.testing.assert_array_equal(np.block([found[::2], found[1::2]]), X + 1)


def test_work_on_shards_outside_shard_map_is_partitioned():
    run = hlow.compile(hlow.lower(lambda x: mapped(lambda y: y + 1)(x).sum(0), X))
    for (total,) in run.run_replicas([[x] for x in np.split(X, 4)]):
        np.testing.assert_array_equal(total, (X + 1).sum(0))


def test_a_program_with_only_shardings_runs_whole_or_in_shards():
    text = """module attributes {mhlo.num_partitions = 2 : i32} {
      sdy.mesh @mesh = <["a"=2]>
      func.func @main(%x: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"a"}, {}]>}) -> tensor<8x4xf32> {
        return %x : tensor<8x4xf32>
    } }"""
    np.testing.assert_array_equal(hlow.compile(text)(X)[0], X)
    halves = hlow.compile(text, replicas=2).run_replicas([[x] for x in np.split(X, 2)])
    np.testing.assert_array_equal(np.concatenate([x for (x,) in halves]), X)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_the_plug_in_offers_several_devices(device):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("on_four_devices.py")]
    environment = {**os.environ, "JAX_PLATFORMS": "hlow", "HLOW_DEVICE": device}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
