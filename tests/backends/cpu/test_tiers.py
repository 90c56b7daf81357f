import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, cpu_code
from support.targets import for_each_target

import hlow
from hlow.backends.cpu.emitters.tiers import cold_functions
from hlow.buffers.thunks import For, Launch, While, walk
from hlow.llvm import compile_queue
from hlow.llvm.builder import COLD

LARGE, SMALL = np.ones((512, 1024), np.float32), np.ones(3000, np.float32)


def cold_parts(target, function, *arguments):
    """The size of the first result of each cold kernel, and "loop" for each cold loop."""
    code = cpu_code(hlow.lower(function, *arguments), target=target)
    kernels, thunks = code.kernels, code.plan.thunks
    cold = cold_functions(thunks, kernels.strategy, 2)
    kept = [x for x in walk(thunks) if isinstance(x, Launch) and kernels.strategy(x.node).phases[0] in cold]
    loops = {"loop" for x in walk(thunks) if isinstance(x, For | While) and x in cold}
    return {next(x.node.type.leaves()).size for x in kept} | loops


@for_each_target
def test_only_a_small_share_of_the_time_is_cold(target):
    assert cold_parts(target, lambda x, y: (jnp.sin(x), y + 1), LARGE, SMALL) == {SMALL.size}
    assert cold_parts(target, lambda y: y + 1, SMALL) == set()
    assert cold_parts(target, lambda y: y + 1, SMALL[:4]) == {4}


@for_each_target
def test_a_gemm_is_cold_since_its_time_is_in_the_microkernel(target):
    assert cold_parts(target, lambda x: x @ x.T, np.ones((2048, 2048), np.float32)) == {2048 * 2048}
    assert 2048 * 2048 not in cold_parts(target, lambda x: jnp.sin(x @ x.T), np.ones((2048, 32), np.float32))


@for_each_target
def test_trips_count(target):
    def stepped(trips):
        return lambda x, y: (jnp.sin(x), lax.fori_loop(0, trips, lambda _, y: y[::-1] + 1, y))

    assert SMALL.size in cold_parts(target, stepped(3), LARGE, SMALL)
    assert SMALL.size not in cold_parts(target, stepped(1000), LARGE, SMALL)


@for_each_target
def test_a_loop_of_unknown_length_is_judged_by_itself(target):
    def function(x, y):
        return jnp.sin(x), lax.while_loop(lambda y: y[0] < 9, lambda y: y[::-1] + 1, y)

    assert SMALL.size not in cold_parts(target, function, LARGE, SMALL)


def reversing(x):
    return lax.fori_loop(0, 99, lambda i, x: x[::-1] + i, x)


@pytest.mark.parametrize(("x", "is_cold"), [(LARGE, True), (SMALL[:9], False)])
@for_each_target
def test_a_loop_around_long_kernels_is_cold(x, is_cold, target):
    assert ("loop" in cold_parts(target, reversing, x)) == is_cold


@pytest.mark.parametrize("x", [LARGE, SMALL[:9]], ids=["cold", "hot"])
def test_a_loop_is_right_in_either_tier(x):
    check_on_cpu(hlow.lower(reversing, x))


@for_each_target
def test_cold_functions_get_a_module_of_their_own_when_there_are_enough(target, monkeypatch):
    monkeypatch.setattr(compile_queue, "usable_threads", lambda: 1)
    monkeypatch.setattr(compile_queue, "emit_object", lambda text, target, optimise: not optimise)

    def kinds(count):
        function = lambda x, *ys: (jnp.exp(x), [y + i for i, y in enumerate(ys)])  # noqa: E731
        module = hlow.lower(function, LARGE, *[SMALL[: 9 + i] for i in range(count)])
        text = cpu_code(module, target=target).text
        return sorted(compile_queue.object_files(text, target))

    assert (kinds(0), kinds(12)) == ([False], [False, True])


@pytest.mark.parametrize(("most", "is_cold"), [(20_000, True), (1000, False)])
@for_each_target
def test_a_function_that_would_take_much_stack_is_optimised(most, is_cold, target, monkeypatch):
    monkeypatch.setattr("hlow.backends.cpu.tuning.MOST_COLD_VALUES", most)
    count = 20
    powers = "".join(f"x{i + 1} = f32[64] power(x{i}, x0)\n" for i in range(count))
    rest = (
        f"y = f32[9999999] parameter(1)  z = f32[9999999] sine(y)  ROOT r = (f32[64], f32[9999999]) tuple(x{count}, z)"
    )
    text = cpu_code(f"x0 = f32[64] parameter(0) {powers} {rest}", target=target).text
    assert (COLD in max(text.split("\ndefine"), key=len)) == is_cold


@pytest.mark.parametrize("count", [5, 7])
@pytest.mark.parametrize("step", [lambda x: x.astype(np.float32), lambda x: lax.div(x, np.int64(7))])
def test_cold_code_takes_each_lane_of_an_odd_load_twice(step, count):
    x = np.arange(2 * count).reshape(2, count) * 5
    with jax.enable_x64():
        module = hlow.lower(lambda x: lax.pad(y := step(x), np.zeros((), y.dtype), [(0, 0, 0), (1, 0, 1)]), x)
    check_on_cpu(module, [x])
