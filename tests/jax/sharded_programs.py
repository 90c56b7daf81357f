"""Automatic partitioning, as JAX's users ask for it. This needs a process of its own, with eight of hlow's devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import hlow

jax.config.update("jax_num_cpu_devices", 8)
MESH = Mesh(np.array(jax.devices()).reshape(4, 2), ("a", "b"))
EXPLICIT = jax.make_mesh((4, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
X = np.random.default_rng(0).standard_normal((16, 8), np.float32)


def placed(x, *spec):
    return jax.device_put(x, NamedSharding(MESH, P(*spec)))


def run(function, *arguments):
    """The results and the kinds of collective, after a comparison with one device."""
    compiled = jax.jit(function).lower(*arguments).compile()
    results = compiled(*arguments)
    expected = jax.jit(function)(*map(np.asarray, arguments))
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-5, atol=1e-5), results, expected)
    return results, set(re.findall(r" (all-\w[\w-]*|reduce-scatter|collective-\w+)\(", compiled.as_text()))


def test_a_data_parallel_gradient_only_sums():
    slope, kinds = run(jax.grad(lambda w, x: jnp.square(jnp.tanh(x @ w)).mean()), placed(X[:8]), placed(X, "a"))
    assert kinds == {"all-reduce"}
    assert slope.sharding.is_fully_replicated


def test_batched_work_moves_nothing_and_stays_sharded():
    def work(x):
        matrices = x[:, :, None] * x[:, None, :] + 8 * jnp.eye(8)
        noise = jax.random.normal(jax.random.key(0), x.shape)
        solved = jnp.linalg.solve(matrices, x[..., None])[..., 0]
        scanned = lax.scan(lambda total, column: (total + column,) * 2, x[:, 0], x.T)[1].T
        ordered = jnp.sort(x), lax.top_k(x, 3)[0], jnp.cumsum(x, 1)
        return solved, jnp.linalg.eigvalsh(matrices), noise + x, scanned, abs(jnp.fft.fft(x)), *ordered

    results, kinds = run(work, placed(X, ("a", "b")))
    assert kinds == set()
    assert {x.sharding.spec[0] for x in results} == {("a", "b")}


def test_a_stencil_and_a_convolution_exchange_only_halos():
    def work(x):
        image = lax.conv(x[None, None], jnp.ones((1, 1, 3, 3)), (1, 1), "SAME")[0, 0]
        return jnp.roll(x, 1, 0) + jnp.roll(x, -1, 1) + image + jnp.pad(x[2:] - x[:-2], [(1, 1), (0, 0)])

    assert run(work, placed(np.tile(X, (8, 16)), "a", "b"))[1] == {"collective-permute"}


def test_uneven_shards_pass_into_and_out_of_a_function_as_they_are():
    inner = jax.jit(lambda x: x[1:] * 2)
    assert "all-gather" not in run(lambda x: inner(x[2:]).sum(0), placed(np.tile(X, (8, 16)), "a", "b"))[1]


def test_reductions_of_uneven_shards():
    run(lambda x: (x[:13].max(0), x[:13].argmin(0), x[1:, :7].mean(), x[:5].prod()), placed(X, "a", "b"))


def test_a_shard_map_that_is_manual_along_one_axis():
    @functools.partial(jax.shard_map, mesh=MESH, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    def work(x):
        return lax.psum(x * x.sum(1, keepdims=True), "a") + lax.axis_index("a") + x

    blocks = X.reshape(4, 4, 8)
    expected = (blocks * blocks.sum(2, keepdims=True)).sum(0) + np.arange(4)[:, None, None] + blocks
    found = jax.jit(work)(placed(X, "a", "b"))
    assert found.sharding.spec == P("a", "b")
    assert_allclose(found, expected.reshape(X.shape), rtol=1e-5, atol=1e-5)


def test_explicit_axes_keep_partial_sums_until_they_are_asked_for():
    @jax.jit
    def partial_sums(x):
        product = jnp.einsum("ij,ik->jk", x, x, out_sharding=P(unreduced={"a"}))
        return product + product

    with jax.set_mesh(EXPLICIT):
        x = jax.device_put(X, P("a"))
        assert "all-reduce" not in partial_sums.lower(x).compile().as_text()
        sums = partial_sums(x)
        assert_allclose(sums.addressable_shards[0].data, 2 * X[:4].T @ X[:4], rtol=1e-5, atol=1e-5)
        assert_allclose(jax.reshard(sums, P("a")), 2 * X.T @ X, rtol=1e-5, atol=1e-5)


def test_gradients_accumulate_through_scans_with_one_all_reduce():
    def loss(weights, x):
        return lax.scan(lambda x, w: (x @ w, None), x, weights)[0].sum()

    @jax.jit
    def total(weights, batches):
        zeros = jax.reshard(jnp.zeros_like(weights), P(unreduced={"a"}))
        return jax.reshard(lax.scan(lambda y, x: (y + jax.grad(loss)(weights, x), None), zeros, batches)[0], P())

    expected = jax.grad(loss)(X.reshape(2, 8, 8), X)
    with jax.set_mesh(EXPLICIT):
        arguments = jax.device_put((X.reshape(2, 8, 8),) * 2, (P(reduced={"a"}), P(None, "a")))
        assert total.lower(*arguments).compile().as_text().count(" all-reduce(") == 1
        assert_allclose(total(*arguments), expected, rtol=1e-4, atol=1e-4)


def test_a_scalar_may_be_a_partial_sum_and_shards_become_one_in_place():
    with jax.set_mesh(EXPLICIT):
        x = jax.device_put(np.float32([1, 2, 3, 4]), P("a"))
        total = jax.jit(lambda x: lax.reduce_sum(x, (0,), out_sharding=P(unreduced={"a"})))(x)
        assert [np.asarray(each.data) for each in jax.reshard(total, P()).addressable_shards] == [10] * 8
        whole = jax.device_put(np.ones(4, np.float32), P(reduced={"a"}))
        slope = jax.jit(jax.grad(lambda y, x: (jax.reshard(y, P("a")) * x).sum()))(whole, x)
        assert_array_equal([each.data for each in slope.addressable_shards[::2]], np.diag([1, 2, 3, 4]))


def test_a_callback_sees_the_whole_array_once_or_each_shard_if_it_asks():
    whole, shards = [], []

    def doubled(x):
        whole.append(np.array(x))
        return 2 * x

    @jax.jit
    def work(x):
        jax.debug.callback(lambda x: shards.append(x.shape), x, partitioned=True)
        return io_callback(doubled, x, x) + x

    assert_array_equal(work(placed(X, "a")), 3 * X)
    jax.effects_barrier()
    assert_array_equal(whole, [X])
    assert shards == [(4, 8)] * 8


def test_custom_partitioning_and_an_inspector_are_called_while_compiling():
    @custom_partitioning
    def column_sums(x):
        return x.sum(0)

    def partition(mesh, arguments, result):
        taken = arguments[0].sharding
        return mesh, lambda x: lax.psum(x.sum(0), "a"), NamedSharding(mesh, P(taken.spec[1])), (taken,)

    column_sums.def_partition(partition=partition, sharding_rule="i j -> j")
    seen = []

    @jax.jit
    def work(x):
        jax.debug.inspect_array_sharding(x + 1, callback=seen.append)
        return column_sums(x)

    x = placed(X, "a", "b")
    assert_allclose(work(x), X.sum(0), rtol=1e-5, atol=1e-5)
    assert [each.is_equivalent_to(x.sharding, 2) for each in seen] == [True]


def test_meshes_of_other_shapes_in_one_program():
    other = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 4), ("c", "d")), P("d", "c"))
    found = jax.jit(lambda x: x + 1, out_shardings=other)(placed(X, "a", "b"))
    assert found.sharding == other
    assert_array_equal(found, X + 1)


def test_a_donated_array_that_no_result_could_use_is_kept():
    x, y = placed(X, "a"), placed(X + 1, "a")
    jax.jit(lambda x: x.sum(0), donate_argnums=0)(x)
    jax.jit(lambda x: x + 1, donate_argnums=0)(y)
    assert (x.is_deleted(), y.is_deleted()) == (False, True)


@pytest.mark.parametrize("manual", [{"a"}, {"a", "b"}])
def test_a_shard_map_is_read_from_hlo(manual):
    def part(x, y):
        return lax.psum(x, "a"), y * y[0]

    mapped = jax.shard_map(part, mesh=MESH, in_specs=P("a"), out_specs=(P(), P("a")), axis_names=manual)
    whole = NamedSharding(MESH, P())
    text = jax.jit(lambda x: mapped(x, x + 1), out_shardings=whole).lower(placed(X, "a")).as_text("hlo")
    for total, scaled in hlow.compile(text).run_replicas([[X[p // 2 * 4 :][:4]] for p in range(8)]):
        assert_allclose(total, X.reshape(4, 4, 8).sum(0), rtol=1e-5, atol=1e-5)
        assert_array_equal(scaled, (X + 1) * np.repeat(X[::4] + 1, 4, 0))


def test_a_shard_map_inside_another_is_refused_in_hlo():
    inner = jax.shard_map(lambda x: lax.psum(x, "b"), in_specs=P(None, "b"), out_specs=P(), axis_names={"b"})
    outer = jax.shard_map(inner, mesh=MESH, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    with pytest.raises(hlow.UnsupportedError, match="inside another"):
        hlow.parse(jax.jit(outer).lower(placed(X, "a")).as_text("hlo"))


def test_the_nan_trap_does_not_see_the_padding_of_uneven_shards():
    x = placed(abs(X) + 1, "a")
    work = jax.jit(lambda x: (x[:13] / x[:13]).sum(), compiler_options={"trap_nans": True})
    assert work(x) == 13 * 8
    with pytest.raises(Exception, match="NaN"):
        work(placed(np.zeros_like(X), "a")).block_until_ready()


def test_shardings_as_jax_wrote_them_before_shardy():
    if "jax_use_shardy_partitioner" not in jax.config.values:
        pytest.skip("this JAX has only Shardy")
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        doubled = jax.shard_map(lambda x: 2 * x, mesh=MESH, in_specs=P("a", "b"), out_specs=P("a", "b"))
        assert_allclose(jax.jit(lambda x: doubled(x).sum(0))(placed(X, "a", "b")), 2 * X.sum(0), rtol=1e-5, atol=1e-5)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
