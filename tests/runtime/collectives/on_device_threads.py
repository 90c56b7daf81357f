"""How JAX's calls on several CPU devices are launched. They need a process of their own, as JAX counts devices once."""

import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

from hlow.jax.pjrt.executables import LoadedExecutable
from hlow.jax.pjrt.work_queue import QUEUE
from hlow.jax.watching import Watcher, watching

jax.config.update("jax_num_cpu_devices", 9)


@pytest.fixture(params=[2, 9])
def mesh(request):
    return Mesh(jax.devices()[: request.param], "i")


def mapped(function, mesh, **options):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False), **options)


def sharded(x, mesh):
    return jax.device_put(np.asarray(x, np.float32), NamedSharding(mesh, P("i")))


def addresses(x):
    return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]


def test_a_call_needs_no_python_from_any_thread(mesh, monkeypatch):
    monkeypatch.delattr(LoadedExecutable, "run_code")
    total, n = mapped(lambda x: lax.psum(x, "i") + lax.axis_index("i"), mesh), mesh.size
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda i: total(sharded([i] * n, mesh)), range(30)))
    assert_array_equal(results, np.arange(30)[:, None] * n + np.arange(n))


@pytest.mark.parametrize("calls_back", [False, True])
def test_results_take_over_donated_memory(mesh, calls_back):
    def step(x):
        one = jax.pure_callback(np.ones_like, x[0], x[0]) if calls_back else 1
        return x + lax.psum(x[1] * 0 + one, "i")

    step = mapped(step, mesh, donate_argnums=0)
    x = step(sharded(np.zeros(mesh.size * 5000), mesh))
    before, y = addresses(x), step(x)
    assert x.is_deleted() and addresses(y) == before
    assert_array_equal(y, 2 * mesh.size)


def test_long_calls_are_queued_in_order(mesh):
    long, short = mapped(lambda x: lax.pmean(x @ x, "i") / 512 + 1, mesh), mapped(jnp.negative, mesh, donate_argnums=0)
    x, before = sharded(np.zeros((mesh.size * 512, 512)), mesh), QUEUE.submitted
    y = long(long(x))
    x.delete()
    assert QUEUE.submitted == before + 2
    np.testing.assert_allclose(short(y), -2, rtol=1e-6)


def test_devices_that_part_ways_raise_from_the_call(mesh):
    def sum_if_positive(x):
        return lax.cond(x[0, 0] > 0, lambda: lax.psum(x @ x, "i"), lambda: x)

    run, x = mapped(sum_if_positive, mesh), np.ones((mesh.size * 512, 512))
    assert_array_equal(run(sharded(x, mesh)), 512 * mesh.size)
    x[512] = 0
    with pytest.raises(
        (ValueError, jax.errors.JaxRuntimeError), match=r"replica 0: .* needs replica 1, which has ended"
    ):
        run(sharded(x, mesh))


@pytest.mark.parametrize("endless", [0, 1], ids=["the caller's device", "another"])
@pytest.mark.parametrize("then", [lambda x: lax.psum(x, "i"), lambda x: x], ids=["meets", "ends"])
def test_ctrl_c_stops_every_device(mesh, endless, then):
    run = mapped(lambda x: then(lax.while_loop(lambda x: x[0] > 0, jnp.cos, x)), mesh)
    run(zeros := sharded(np.zeros(mesh.size), mesh))
    x, before = sharded(np.arange(mesh.size) == endless, mesh), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        run(x).block_until_ready()
    signal.signal(signal.SIGINT, before)
    assert_array_equal(run(zeros), 0)


def test_a_callback_may_call_on_several_devices_itself(mesh):
    total = mapped(lambda x: lax.psum(x, "i"), mesh)
    total(sharded([0] * mesh.size, mesh))

    def inner(x):
        return np.asarray(total(sharded([x[0]] * mesh.size, mesh)))[:1]

    outer = mapped(lambda x: lax.pmax(jax.pure_callback(inner, x, x), "i"), mesh)
    assert_array_equal(outer(sharded(range(mesh.size), mesh)), mesh.size * (mesh.size - 1))


def test_a_watcher_sees_each_device(mesh):
    class Seer(Watcher):
        sees_calls = times_kernels = True

        def around(self, program, call):
            seen.append((call.is_first_device, call.arguments()[0].item()))
            return super().around(program, call)

    total, x, seen = mapped(lambda x: lax.psum(x, "i"), mesh), sharded(range(mesh.size), mesh), []
    with watching(Seer()):
        y = total(x)
    assert_array_equal(y, total(x))
    assert sum(is_first for is_first, _ in seen) == 1 and sorted(value for _, value in seen) == list(range(mesh.size))


def test_a_forked_child_starts_threads_of_its_own(mesh):
    total, x = mapped(lambda x: lax.psum(x, "i"), mesh), sharded([1] * mesh.size, mesh)
    total(x)
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            os._exit(int(np.asarray(total(x))[0]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == mesh.size
