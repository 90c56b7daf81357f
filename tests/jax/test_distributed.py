"""Unchanged JAX scripts that call `jax.distributed.initialize()`, under mpiexec."""

import re

import pytest
from support.ranks import launch, launch_on_two_hosts, needs_mpi

import hlow
from hlow.jax.platforms import local_devices
from hlow.runtime.devices import backend_of

pytestmark = needs_mpi

IMPORTS = """
import os, sys, jax, jax.numpy as jnp, numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

rank = int(os.environ["PMI_RANK"])

def on(devices, f, whole):
    mesh = Mesh(devices, "x")
    x = jax.make_array_from_callback(whole.shape, NamedSharding(mesh, P("x")), whole.__getitem__, whole.dtype)
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=P("x"), out_specs=P("x")))(x)

def check(x, whole):
    assert {shard.device for shard in x.addressable_shards} == x.sharding.device_set & set(jax.local_devices())
    for shard in x.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])

def total(x):
    return jax.lax.psum(x, "x") + 0 * x
"""
START = IMPORTS + "jax.distributed.initialize()\ndevices = jax.devices()\n"

UNEVEN = """
jax.config.update("jax_platforms", "hlow")
jax.config.update("jax_num_cpu_devices", [1, 2, 2][rank])
jax.distributed.initialize()
devices = jax.devices()
assert (jax.process_index(), jax.process_count()) == (rank, 3)
assert [(device.id, device.process_index) for device in devices] == [(0, 0), (1, 1), (2, 1), (3, 2), (4, 2)]
assert jax.local_devices() == [device for device in devices if device.process_index == rank]

if rank == 1:  # with no other rank, and before they compile anything
    assert jnp.arange(3).sum() == 3
    check(on(jax.local_devices(), total, np.float32([1, 2])), np.float32([3, 3]))

def mixed(x):
    n = jax.lax.axis_size("x")
    shifted = jax.lax.ppermute(x, "x", [(i, (i + 1) % n) for i in range(n)])
    return total(x) + 100 * shifted + jax.lax.all_to_all(x, "x", 1, 1, tiled=True) * jax.lax.axis_index("x")

for ids in [0, 1, 2, 3, 4], [3, 1, 0, 4, 2], [4, 0], [2, 3, 1], [3, 4], [1]:
    n = len(ids)
    a = np.arange(n * n, dtype=np.float32).reshape(n, n)
    check(on([devices[i] for i in ids], mixed, a), a.sum(0) + 100 * np.roll(a, 1, 0) + a.T * np.arange(n)[:, None])

# From some processes to others: rank 1 keeps one shard and sends one, and rank 0 has none at first.
a = np.arange(6, dtype=np.int32).reshape(2, 3)
x = on(devices[1:3], jnp.negative, a)
for ids in [0, 1], [4, 3], [1, 0]:
    x = jax.device_put(x, NamedSharding(Mesh([devices[i] for i in ids], "x"), P("x")))
    check(x, -a)
for a in np.bool_(True), np.ones((0, 2), np.float32), np.array([1.5, 3], jnp.bfloat16):
    check(jax.device_put(jax.device_put(a, devices[0]), devices[4]), np.asarray(a))

if rank:  # a program with no collective waits for nobody
    check(on(devices[:4], jnp.negative, np.arange(4, dtype=np.int32)), -np.arange(4))

# A program may hold its rank's own constants, and its groups may go their own ways.
mesh = Mesh(np.reshape([devices[i] for i in (1, 3, 4, 2)], (2, 2)), ("y", "x"))
def diverging(x):
    return jax.lax.fori_loop(0, 1 + 2 * jax.lax.axis_index("y"), lambda _, x: total(x), x + rank)
tiles = P("y", "x")
x = jax.device_put(np.zeros((2, 2), np.int32), NamedSharding(mesh, tiles))
check(jax.jit(jax.shard_map(diverging, mesh=mesh, in_specs=tiles, out_specs=tiles))(x), np.int32([[3, 3], [12, 12]]))
print("checked;")
"""

EVEN = """
own = np.arange(4, dtype=np.float32) + 10 * rank
whole = np.float32([0, 1, 2, 3, 10, 11, 12, 13])
rows = NamedSharding(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), P("x"))
x = jax.make_array_from_process_local_data(rows, own)
assert x.shape == (8,) and not x.is_fully_addressable
check(x, whole)
assert jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(own[:2]).tolist() == [22, 22]

check(jax.jit(jax.shard_map(jnp.negative, mesh=rows.mesh, in_specs=P("x"), out_specs=P("x")))(x), -whole)

# An argument may still be in the queue when the ranks meet.
queued = jax.jit(lambda x: (x @ x)[0, :1])
parts = [queued(jax.device_put(np.ones((400, 400), np.float32), device)) for device in jax.local_devices()]
y = jax.make_array_from_single_device_arrays((4,), rows, parts)
summed = jax.shard_map(total, mesh=rows.mesh, in_specs=P("x"), out_specs=P("x"))
step = jax.jit(summed, donate_argnums=0).lower(y).compile()
check(step(y), np.full(4, 1600))
assert y.is_deleted()

from jax.experimental import serialize_executable
if rank == 0:
    assert "all-reduce" in step.as_text()
    step = serialize_executable.deserialize_and_load(*serialize_executable.serialize(step))
check(step(on(devices, total, whole[:4])), np.full(4, 24))

everything = multihost_utils.process_allgather(x, tiled=True)
assert everything.tolist() == whole.tolist()
assert multihost_utils.process_allgather(np.int32(rank)).tolist() == [0, 1]
assert multihost_utils.broadcast_one_to_all(own, is_source=rank == 1).tolist() == [10, 11, 12, 13]
multihost_utils.sync_global_devices("here")
assert x.max() == 13 and jax.jit(lambda x: x @ x)(x) == whole @ whole
check(jnp.cumsum(jax.device_put(whole, rows)[::-1]), np.cumsum(whole[::-1]))
check(jax.device_put(x, NamedSharding(Mesh(devices[::-1], "x"), P("x"))), whole)

# A program of hlow's own has a replica on each rank, in the same job.
import hlow
ranks = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
summed = jax.shard_map(total, mesh=ranks, in_specs=P("x"), out_specs=P("x"))
assert hlow.compile(hlow.lower(summed, whole))(own)[0].tolist() == [10, 12, 14, 16]
print("checked;")
"""

ON_A_MOCK_OF_NCCL = """
from hlow.runtime.collectives import nccl
from support import mock_nccl

sys.modules["nccl.bindings.nccl"], gpu = mock_nccl, nccl.gpu_behind
nccl.gpu_behind = lambda device: gpu(f"cuda:{rank}")
jax.distributed.initialize("127.0.0.1:" + nccl.mpi_transfers.MPI.COMM_WORLD.bcast(PORT), 3, (rank + 1) % 3)
devices = jax.devices()
assert jax.process_index() == (rank + 1) % 3
check(on(devices[::-2], total, np.float32([1, 2])), np.float32([3, 3]))
assert mock_nccl.USED == (set() if jax.process_index() == 1 else {"all_reduce"})
print("checked;")
"""
PORT = "import socket\nwith socket.create_server(('127.0.0.1', 0)) as probe: PORT = str(probe.getsockname()[1])\n"

ACROSS_HOSTS = """
import socket

def received():
    return next(int(line.split()[1]) for line in open("/proc/self/net/dev") if "wire:" in line)

assert socket.gethostname() == f"192.0.2.{rank + 1}"
before, whole = received(), np.arange(4 << 18, dtype=np.int32).reshape(4, -1)
check(on(devices[::-1], total, whole), np.tile(whole.sum(0), (4, 1)))
assert received() - before >= whole[0].nbytes
print("checked;")
"""


def assert_passes(job, count):
    assert (job.returncode, job.stderr, job.stdout.count("checked;")) == (0, "", count), job.stdout + job.stderr


def test_meshes_of_any_of_the_devices_in_any_order():
    assert_passes(launch(3, "-c", IMPORTS + UNEVEN, JAX_PLATFORMS=""), 3)


def test_global_arrays():
    assert_passes(launch(2, "-c", START + EVEN, JAX_PLATFORMS="hlow", JAX_NUM_CPU_DEVICES="2"), 2)


def test_nccl_joins_some_of_the_processes_as_the_script_numbers_them():
    script = IMPORTS + PORT + ON_A_MOCK_OF_NCCL
    assert_passes(launch(3, "-c", script, JAX_PLATFORMS="hlow", HLOW_DEVICE="cuda-sim"), 3)


def test_on_two_hosts():
    assert_passes(launch_on_two_hosts("-c", START + ACROSS_HOSTS, JAX_PLATFORMS="hlow", JAX_NUM_CPU_DEVICES="2"), 2)


@pytest.mark.parametrize(
    ("mishap", "message"),
    [("os.kill(os.getpid(), 9)", "BAD TERMINATION"), ("sys.exit(0)", "rank 1 has exited, and rank 0 still needs it")],
    ids=["killed", "exits"],
)
def test_the_job_ends_when_the_other_hosts_rank_goes(mishap, message):
    script = f"x = np.ones(4)\non(devices, total, x)\nif rank: {mishap}\non(devices, total, x)\nprint('went on')"
    job = launch_on_two_hosts("-c", START + script, JAX_PLATFORMS="hlow", JAX_NUM_CPU_DEVICES="2")
    assert job.returncode != 0 and message in job.stdout + job.stderr, job
    assert "went on" not in job.stdout and "TIMED OUT" not in job.stdout


def test_an_error_on_one_device_stops_every_other():
    script = """
def fussy(x):
    assert x != 3, "not three"
    return x

try:
    on(devices, lambda x: total(jax.pure_callback(fussy, x, x) + x), np.arange(4))
except Exception as error:
    os.write(1, f"rank {rank} heard: {' '.join(str(error).splitlines())}\\n".encode())  # whole, or ranks' lines mix
    sys.modules["mpi4py.MPI"].COMM_WORLD.Barrier()  # the first rank to exit ends the job
    raise
"""
    job = launch(2, "-c", START + script, JAX_PLATFORMS="hlow", JAX_NUM_CPU_DEVICES="2")
    assert job.returncode != 0 and "TIMED OUT" not in job.stdout
    assert re.search("rank 0 heard: .*rank 1 failed: .*not three", job.stdout), job
    assert re.search("rank 1 heard: .*replica 3: .*not three", job.stdout), job


def test_nothing_joins_unless_hlow_is_asked_for_and_then_the_count_must_be_the_launchers():
    script = """
import sys
assert "hlow" not in sys.modules
import jax
from jax._src.clusters import ClusterEnv
assert not next(each for each in ClusterEnv._cluster_types if each.name == "hlow").is_env_present()
assert "mpi4py" not in sys.modules

from hlow.runtime.collectives.joining import DeviceError, devices_of_job
try:
    devices_of_job(["cpu"], 0, 2)
except DeviceError as error:
    assert "given 2 processes, but mpiexec started 1" in str(error)
    print("checked;")
"""
    assert_passes(launch(1, "-c", script, JAX_PLATFORMS="cpu"), 1)


def test_a_process_has_the_gpus_that_jax_gives_it(monkeypatch):
    monkeypatch.setattr(backend_of("cuda"), "devices", lambda: ["cuda:0", "cuda:1", "cuda-sim"])
    assert local_devices("cuda:0", 4, "all") == ["cuda:0", "cuda:1"]
    assert local_devices("cuda:0", 4, "1") == local_devices("cuda:1", 4, "all") == ["cuda:1"]
    with pytest.raises(hlow.DeviceError, match="gives this process cuda:2, but it sees only cuda:0, cuda:1"):
        local_devices("cuda:0", 1, "2")
