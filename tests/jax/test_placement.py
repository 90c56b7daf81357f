"""`hlow.jit` takes what `jax.jit` takes, and runs it on hlow."""

import numpy as np
import pytest
from support.processes import run_script

import hlow

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import checkify  # noqa: E402

# XLA flushes a subnormal result to zero, so half of this shows who computed it.
TINY = np.float32([2e-38, 2e-38])
HALF = (TINY / 2).tolist()
X = np.float32([1, 2])
WIDE = [[2**40 + 1, -3], [1 + 2**-40, 1e300], [1e300j, 1], np.uint64([2**63 + 1, 2])]


def halve(x):
    return x * 0.5


def on_cpu(x):
    return jax.device_put(x, jax.devices("cpu")[0])


def on_hlow(x):
    return jax.device_put(x, jax.devices("hlow")[0])


def sharding_on(platform):
    return jax.device_put(0, jax.devices(platform)[0]).sharding


anywhere = pytest.mark.parametrize("put", [np.asarray, jnp.asarray, on_cpu, on_hlow])


def test_the_sign_that_these_tests_go_by():
    assert jax.jit(halve)(TINY).tolist() == [0, 0] != HALF


USES = {
    "call": lambda f, x: f(x),
    "keyword": lambda f, x: f(x=x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,))[1],
    "vjp": lambda f, x: jax.vjp(f, x)[1](x)[0],
    "linearize": lambda f, x: jax.linearize(f, x)[1](x),
    "transpose": lambda f, x: jax.linear_transpose(f, x)(x)[0],
    "checkpoint": lambda f, x: jax.vjp(jax.checkpoint(f), x)[1](x)[0],
    "scan": lambda f, x: lax.scan(lambda c, y: (c, f(y)), 0, x)[1],
    "while": lambda f, x: lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, f(c[1])), (0, x))[1],
    "cond": lambda f, x: lax.cond(True, f, lambda x: x, x),
    "jax.jit": lambda f, x: jax.jit(lambda x: jax.jit(f)(x))(x),
    "hlow.jit": lambda f, x: hlow.jit(lambda x: f(x))(x),
    "jaxpr": lambda f, x: jax.core.eval_jaxpr(jax.make_jaxpr(f)(x).jaxpr, [], x)[0],
    "checkify": lambda f, x: checkify.checkify(f, errors=checkify.nan_checks)(x)[1],
    "ahead of time": lambda f, x: f.lower(x).compile()(x),
    "from a shape": lambda f, x: f.trace(jax.ShapeDtypeStruct(x.shape, x.dtype)).lower().compile()(x),
    "disabled vmap": lambda f, x: jax.disable_jit()(lambda: jax.vmap(f)(x))(),
    "disabled": lambda f, x: jax.disable_jit()(lambda: f(x))(),
}


@anywhere
@pytest.mark.parametrize("use", USES)
def test_every_use_runs_on_hlow(use, put):
    f = hlow.jit(lambda x: jnp.multiply(x, 0.5))
    for _ in range(2):  # the second call takes jaxlib's quick path
        y = USES[use](f, put(TINY))
        assert y.tolist() == HALF and y.device.platform == "hlow"


def test_jax_jit_of_the_same_function_stays_on_xla():
    for _ in range(2):
        for transform in (lambda f: f), jax.vmap:
            assert transform(hlow.jit(halve))(TINY).tolist() == HALF
            assert transform(jax.jit(halve))(TINY).tolist() == [0, 0]


@anywhere
def test_a_gradient_passes_through_ops_on_either_side(put):
    def loss(f, x):
        return (f(jnp.sin(x)) * x).sum()

    expected = jax.grad(loss, 1)(jnp.square, X)
    np.testing.assert_allclose(jax.grad(loss, 1)(hlow.jit(jnp.square), put(X)), expected, rtol=1e-6)


def test_two_of_hlows_devices_do_not_share_a_computation():
    with pytest.raises(ValueError, match="cpu and interpreter"):
        hlow.jit(lambda x: hlow.jit(halve, device="interpreter")(x), device="cpu")(X)
    with pytest.raises(ValueError, match="incompatible devices"):
        hlow.jit(halve, device="interpreter")(X) + on_hlow(X)


@pytest.mark.parametrize("values", WIDE)
@pytest.mark.parametrize("use", ["call", "vmap", "jax.jit", "ahead of time"])
def test_64_bits_stay_whole_when_x64_is_off(use, values):
    with jax.enable_x64():
        x = jnp.array([values])
    f = hlow.jit(lambda x: lax.rev(x, (x.ndim - 1,)))
    for y in x, x, on_cpu(x), on_cpu(x):
        result = USES[use](f, y)
        assert result.dtype == x.dtype and result.tolist() == [list(values)[::-1]]


@pytest.mark.parametrize("values", WIDE)
@pytest.mark.parametrize("may_alias", [None, False])
def test_64_bits_stay_whole_through_device_put(may_alias, values):
    with jax.enable_x64():
        x = jnp.array(values)
    cpu, ours = jax.devices("cpu")[0], jax.devices("hlow")[0]
    interpreter = hlow.jit(abs, device="interpreter")(1).device
    for place in ours, cpu, sharding_on("hlow"), interpreter, ours, sharding_on("cpu"):
        x = jax.device_put(x, place, may_alias=may_alias)
        assert x.tolist() == list(values)
    assert on_hlow(np.int64([3])).dtype == np.int32


@pytest.mark.parametrize("dtype", ["bool", "int4", "bfloat16", "float4_e2m1fn", "complex64"])
def test_every_type_comes_from_xla_under_a_transformation(dtype):
    values = np.array([[0, 1, 1], [1, 0, 0]]).astype(getattr(jnp, dtype))
    f = jax.vmap(hlow.jit(lambda x: x[::-1]))
    for _ in range(2):
        assert f(on_cpu(values)).tolist() == values[:, ::-1].tolist()


@pytest.mark.parametrize("put", [jnp.asarray, on_cpu])
def test_weak_types_and_keys_keep_their_meaning(put):
    def f(key, scale):
        return jax.random.split(key)[1], scale * jax.random.bits(key, (3,), np.uint8)

    for impl in "threefry2x32", "rbg":
        key = jax.random.key(5, impl=impl)
        arguments = (key if put is jnp.asarray else put(key)), put(2)
        (new, bits), (expected_key, expected_bits) = hlow.jit(f)(*arguments), jax.jit(f)(*arguments)
        assert new.dtype == key.dtype and bits.dtype == np.uint8 and bits.tolist() == expected_bits.tolist()
        assert jax.random.key_data(new).tolist() == jax.random.key_data(expected_key).tolist()


def test_a_token_goes_in_and_out():
    f, token = hlow.jit(lambda token, x: (lax.after_all(token), halve(x))), lax.create_token()
    for _ in range(2):
        token, y = f(token, TINY)
        assert y.tolist() == HALF


def test_static_arguments_arrive_as_themselves():
    seen, first, last = [], (1, (2,)), ("a", None)
    f = hlow.jit(lambda a, x, b, *, y: seen.extend([a, b]) or x + y, static_argnums=(0, -1))
    assert f(first, on_cpu(X), last, y=on_cpu(X)).tolist() == [2, 4]
    assert seen[0] is first and seen[1] is last


@anywhere
def test_a_call_with_no_results_runs_on_hlow_after_one_with(put):
    seen = []

    def f(x, returns):
        jax.debug.callback(lambda x: seen.append(x.tolist()), halve(x))
        return x if returns else None

    for returns in True, False:
        hlow.jit(f, static_argnums=1)(put(TINY), returns)
    hlow.jit(lambda: f(lax.optimization_barrier(jnp.asarray(TINY)), False))()
    assert seen == [HALF] * 3


@anywhere
@pytest.mark.parametrize("platform", ["cpu", "hlow"])
def test_shardings_say_where_arrays_are_and_not_who_computes(platform, put):
    given = sharding_on(platform)
    f = hlow.jit(lambda x: (halve(x), halve(x)), in_shardings=given, out_shardings=(given, None))
    for call in f, f, jax.vmap(f), f.lower(TINY).compile():
        first, second = call(put(TINY))
        assert first.tolist() == second.tolist() == HALF
        assert (first.device.platform, second.device.platform) == (platform, "hlow")


def test_a_constraint_or_inlining_does_not_take_a_call_away():
    there = sharding_on("cpu")
    assert hlow.jit(lambda x: lax.with_sharding_constraint(halve(x), there))(TINY).tolist() == HALF
    assert jax.jit(lambda x: hlow.jit(halve, inline=True)(x))(TINY).tolist() == HALF


@anywhere
@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_ref_is_updated_by_either_back_end(device, put):
    def add(ref, x):
        ref[...] += x

    ref = jax.new_ref(put(np.float32([0, 0])))
    closures = [jit(lambda x: add(ref, x)) for jit in (jax.jit, hlow.jit(device=device))]
    for _ in range(2):
        for step in closures:
            step(X)
        hlow.jit(add, device=device)(ref, on_cpu(X))
        jax.jit(add)(ref, on_cpu(X))
        ref[0] += 1
    assert ref[...].tolist() == [10, 16]


@anywhere
def test_a_ref_is_updated_on_hlow_when_jit_is_disabled(put):
    def step(ref):
        ref[...] = halve(ref[...])

    ref = jax.new_ref(put(TINY))
    with jax.disable_jit():
        hlow.jit(step)(ref)
    assert ref[...].tolist() == HALF


def test_a_ref_is_updated_on_hlow_and_in_place():
    def step(ref):
        ref[...] = halve(ref[...])

    x = jnp.asarray(TINY * 2)
    ref, f = jax.new_ref(x), hlow.jit(step)
    f(ref)
    before, address = ref[...], ref.unsafe_buffer_pointer()
    f.lower(ref).compile()(ref)
    assert ref.unsafe_buffer_pointer() == address
    assert [each.tolist() for each in (x, before, ref[...])] == [(TINY * 2).tolist(), TINY.tolist(), HALF]


@pytest.mark.parametrize("put", [jnp.array, on_cpu, on_hlow])
def test_only_a_donated_array_is_deleted_wherever_it_was(put):
    f = hlow.jit(lambda x, y: x + y, donate_argnames="y")
    for _ in range(3):
        x, y = put(X), put(X)
        assert f(x, y).tolist() == [2, 4] and (x.is_deleted(), y.is_deleted()) == (False, True)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        f(x, y)


@pytest.mark.parametrize("view", [np.asarray, jax.device_get])
@pytest.mark.parametrize("put", [jnp.array, on_cpu, on_hlow])
def test_a_donated_array_that_numpy_is_viewing_stays_valid(put, view):
    x = put(X) + 0
    viewed = view(x)
    assert hlow.jit(jnp.negative, donate_argnums=0)(x).tolist() == [-1, -2]
    assert viewed.tolist() == [1, 2]

    twin = put(X) + 0  # whether the array itself is spared is for its own back end to say
    twins_view = view(twin)
    jax.jit(jnp.negative, donate_argnums=0)(twin)
    assert x.is_deleted() == twin.is_deleted() and twins_view.tolist() == [1, 2]
    if put is on_hlow or not x.is_deleted():
        assert x.tolist() == [1, 2]


def test_a_donated_infinity_is_no_result_for_debug_infs():
    x = jnp.array([-np.inf, 1])
    with jax.debug_infs():
        assert hlow.jit(jax.nn.relu, donate_argnums=0)(x).tolist() == [0, 1] and x.is_deleted()


def test_clearing_its_cache_traces_it_again():
    traces = []
    f = hlow.jit(lambda x: traces.append(1) or x)
    for _ in range(2):
        f(X), f(on_cpu(X)), f(X), f(on_cpu(X))
        f.clear_cache()
    assert len(traces) == 2


def test_a_cache_can_be_cleared_through_a_function_that_nothing_keeps():
    traces = []

    def f(x):
        return traces.append(1) or x

    for _ in range(2):
        hlow.jit(f)(X)
        hlow.jit(f).clear_cache()
    assert len(traces) == 2


def test_an_escaped_tracer_gets_jaxs_error():
    escaped = []
    hlow.jit(escaped.append)(X)
    with pytest.raises(jax.errors.UnexpectedTracerError):
        hlow.jit(halve)(*escaped)


def test_it_can_be_exported():
    assert jax.export.export(hlow.jit(halve))(X).call(X).tolist() == [0.5, 1]


def test_meshes_of_xlas_devices():
    script = """
        import jax, numpy as np, hlow
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

        halve = hlow.jit(lambda x: x * 0.5)
        jax.config.update("jax_num_cpu_devices", 2)  # decorating has started no back end
        tiny = np.full(4, 2e-38, np.float32)

        def show(y):
            print(y.tolist() == (tiny / 2).tolist(), *sorted(device.platform for device in y.devices()))

        for kind in AxisType.Auto, AxisType.Explicit:
            mesh = jax.make_mesh((2,), ("i",), (kind,))
            rows = NamedSharding(mesh, P("i"))
            x = jax.device_put(tiny, rows)
            mapped = jax.shard_map(lambda x: x * 0.5, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
            show(halve(x))
            show(hlow.jit(lambda x: x * 0.5, out_shardings=rows)(x))
            show(hlow.jit(mapped)(x))
            with jax.set_mesh(mesh):
                show(hlow.jit(mapped)(x))
        show(halve(jax.device_put(tiny, jax.devices("hlow")[1])))
    """
    expected = ["True hlow", "True cpu cpu", "True hlow hlow", "True cpu cpu"] * 2 + ["True hlow"]
    assert run_script(script).splitlines() == expected
