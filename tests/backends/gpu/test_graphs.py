"""Control flow that stays on the device: in CUDA graphs, on the mock driver, and in a persistent kernel."""

import gc
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jax import lax
from jax import numpy as jnp
from support import fuzz
from support.gpu_programs import code_for, run_on, simulator, strategies_in
from support.random_programs import random_program

import hlow
from hlow.backends.gpu.cuda import graphs
from hlow.backends.gpu.emitters import persistent_loop
from hlow.backends.gpu.targets import GFX942, SM_80

LARGE, TINY = 5000, 100  # elements of state: too many for one block, and few enough


def step(x):
    return (jnp.roll(x, 1) + 2 * x) % 7


def nested(x, n):
    def trip(state):
        i, x = state
        x = lax.fori_loop(0, 20, lambda j, x: step(x) + j, x)
        return i + 1, lax.switch(i, [step, lambda x: x, lambda x: x.at[i].set(x.sum())], x)

    return lax.while_loop(lambda state: state[0] < n, trip, (0, x))[1]


def reductions(x, n):
    def trip(i, state):
        x, y, seen = state
        return y, (x + y.sum() + (x * i).max()) % 11, seen.at[i].set(x[i])

    return lax.fori_loop(0, n, trip, (x, step(x), jnp.zeros(9, x.dtype)))


PROGRAMS = {
    "nested": nested,
    "reductions": reductions,
    "counted": lambda x, n: lax.fori_loop(0, 37, lambda i, x: step(x) + n, x),
    "few trips": lambda x, n: lax.fori_loop(0, 3, lambda i, x: step(x) + n, x),
    "branch on an argument": lambda x, n: lax.switch(n, [step, lambda x: x, lambda x: -x], x),
}


def lowered(name, size=LARGE):
    return hlow.lower(PROGRAMS[name], np.zeros(size, np.int32), np.int32(0))


def state(seed, size=LARGE):
    return np.random.default_rng(seed).integers(0, 7, size, np.int32)


def assert_right(results, module, *arguments):
    for got, want in zip(results, hlow.compile(module, "interpreter")(*arguments), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_graph_is_built_once_and_follows_its_arguments_with_no_wait(name, gpu):
    module = lowered(name)
    run, calls = hlow.compile(module, "cuda"), [(state(n + 1), np.int32(n)) for n in (4, 0, 1, -1)]
    results = [run(*arguments) for arguments in calls]
    assert [gpu.count(x) for x in ("cuGraphInstantiate", "cuGraphLaunch", "cuStreamSynchronize")] == [1, 4, 0]
    for each, arguments in zip(results, calls):
        assert_right(each, module, *arguments)
    assert_right(hlow.compile(module, "cuda-sim")(*calls[0]), module, *calls[0])


@pytest.mark.parametrize("choice", [-1, 0, 1, 2])
def test_a_choice_that_is_out_of_range_takes_the_last_branch(choice, gpu):
    branches = "".join(f"{op} {{\n a = s32[9] parameter(0)\n ROOT b = s32[9] {op}(a)\n}}\n" for op in ("negate", "not"))
    entry = "n = s32[] parameter(0)\n x = s32[9] parameter(1)\n ROOT y = s32[9] conditional(n, x, x)"
    run = hlow.compile(f"HloModule m\n{branches}ENTRY e {{\n{entry}, branch_computations={{negate, not}}\n}}", "cuda")
    x = state(0, 9)
    results = [run(0, x), run(choice, x)]
    np.testing.assert_array_equal(results, [[-x], [~x if choice else -x]])
    assert gpu.count("cuGraphExecKernelNodeSetParams") == 1


def test_only_the_child_graphs_whose_addresses_change_are_captured_again(gpu):
    def chain(x, w):
        for _ in range(50):
            x = jnp.sort(x * w % 13)
        return x

    x, w = state(0, 8), hlow.device_put(state(1, 8), "cuda")
    module = hlow.lower(chain, x, x)
    run = hlow.compile(module, "cuda")
    kept, pieces = run(x, w), gpu.count("cuGraphAddChildGraphNode")
    assert_right(run(x + 1, w), module, x + 1, np.asarray(w))
    assert_right(kept, module, x, np.asarray(w))
    assert pieces > 3 and gpu.count("cuGraphExecChildGraphNodeSetParams") == 2  # the first and the last


def test_addresses_that_take_turns_are_captured_once(gpu):
    module, n = lowered("counted"), hlow.device_put(np.int32(0), "cuda")
    run, arrays = hlow.compile(module, "cuda", donate=0), [hlow.device_put(state(i), "cuda") for i in range(2)]
    arrays, captures = [run(x, n)[0] for x in arrays], gpu.count("cuStreamBeginCapture")
    for i, x in enumerate(arrays):
        assert_right(run(x, n), module, hlow.compile(module, "interpreter")(state(i), 0)[0], 0)
    assert gpu.count("cuStreamBeginCapture") == captures and gpu.count("cuGraphInstantiate") == 1


@pytest.mark.parametrize("trips", [7, 8, 16, 17, 50])
def test_a_counted_loop_makes_every_trip_however_it_is_unrolled(trips, cuda):
    module = hlow.lower(lambda x: lax.fori_loop(0, trips, lambda i, x: jnp.roll(x, 1) + i, x), state(0))
    assert_right(hlow.compile(module, "cuda")(state(0)), module, state(0))


def test_a_graph_whose_addresses_stay_is_only_launched(gpu):
    module, x, n = lowered("counted"), hlow.device_put(state(0), "cuda"), hlow.device_put(np.int32(1), "cuda")
    run = hlow.compile(module, "cuda", donate=0)
    (x,) = run(x, n)
    gpu.calls.clear()
    run(x, n)
    assert [call[0] for call in gpu.calls if "Ctx" not in call[0]] == ["cuGraphLaunch"]


def test_a_graph_that_cannot_be_updated_is_built_again(gpu):
    module = lowered("reductions")
    run = hlow.compile(module, "cuda")
    first = run(state(0), 3)
    gpu.failures["cuGraphExecChildGraphNodeSetParams"] = "INVALID_VALUE"
    assert_right(run(state(1), 2), module, state(1), 2)
    assert_right(first, module, state(0), 3)
    assert gpu.count("cuGraphInstantiate") == 2 and len(gpu.executables) == 1


@pytest.mark.parametrize("call", ["cuStreamBeginCapture", "cuGraphAddNode", "cuGraphInstantiate", "cuModuleLoadDataEx"])
def test_the_host_runs_a_graph_that_the_driver_will_not_build(call, gpu):
    module = lowered("nested")
    run = hlow.compile(module, "cuda")
    gpu.failures[call] = "NOT_SUPPORTED"
    with pytest.warns(RuntimeWarning, match=f"cannot build a CUDA graph.*{call} failed") as caught:
        results = [run(state(n), n) for n in range(3)]
    assert len(caught) == gpu.count("cuGraphCreate") == 2 and not gpu.count("cuGraphLaunch")
    for n, result in enumerate(results):
        assert_right(result, module, state(n), n)


@pytest.mark.filterwarnings("ignore:hlow cannot build")
@pytest.mark.parametrize("call", ["cuLaunchKernel", "cuGraphLaunch"])
def test_a_failure_to_launch_is_reported_and_leaves_nothing_behind(call, gpu):
    module = lowered("counted")
    run = hlow.compile(module, "cuda")
    gpu.failures[call] = "INVALID_VALUE"
    with pytest.raises(hlow.ExecutionError, match=f"{call} failed"):
        run(state(0), 1)
    gpu.failures.clear()
    assert_right(run(state(0), 1), module, state(0), 1)
    del run
    gc.collect()
    assert not gpu.graphs and not gpu.executables


def test_a_call_to_the_host_splits_the_graph_and_its_loop_is_driven_from_the_host(gpu):
    import jax

    def trip(i, x):
        x = PROGRAMS["counted"](x, i)
        return PROGRAMS["counted"](jax.ffi.ffi_call("flipped", jax.ShapeDtypeStruct(x.shape, x.dtype))(x), 1)

    for device in ("cuda", "interpreter"):
        hlow.register_custom_call("flipped", np.flip, device=device)
    module = hlow.lower(lambda x: lax.fori_loop(0, 3, trip, x), state(0))
    assert_right(hlow.compile(module, "cuda")(state(0)), module, state(0))
    assert gpu.count("cuGraphLaunch") - gpu.count("cuGraphInstantiate") == 2 * 2  # each half, in each later trip
    assert gpu.count("cuGraphAddNode") == 2


def test_a_branch_and_a_loop_that_hold_a_factorisation_are_driven_from_the_host(cuda):
    def solve(x):
        return lax.linalg.triangular_solve(jnp.tri(12), x, left_side=True, lower=True) % 7

    def trip(state):
        i, x = state
        return i + 1, lax.switch(i, [solve, step], x)

    x = np.float32(state(0, 144).reshape(12, 12))
    module = hlow.lower(lambda x, n: lax.while_loop(lambda state: state[0] < n, trip, (0, x)), x, np.int32(0))
    assert_right(hlow.compile(module, "cuda")(x, 3), module, x, 3)
    assert not cuda or not cuda.count("cuGraphAddNode")


def test_transforms_are_captured(cuda):
    x = np.arange(12, dtype=np.float32)
    run = hlow.compile(hlow.lower(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 2), x), "cuda")
    np.testing.assert_allclose([run(x)[0], run(-x)[0]], [2 * x, -2 * x], atol=1e-5)
    assert not cuda or cuda.count("cuGraphLaunch") == 2


def test_a_driver_with_no_switch_nodes_gets_no_graphs(gpu):
    gpu.version, module = 12040, lowered("nested")
    assert_right(hlow.compile(module, "cuda")(state(0), 3), module, state(0), 3)
    assert gpu.count("cuGraphCreate") == 0


def test_threads_share_a_graph(cuda):
    module = lowered("few trips")
    run, arguments = hlow.compile(module, "cuda"), [(state(n), np.int32(n)) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: run(*each), arguments))
    for result, each in zip(results, arguments):
        assert_right(result, module, *each)


@pytest.mark.parametrize("target", [SM_80, GFX942], ids=lambda gpu: gpu.processor)
@pytest.mark.parametrize("name", ["nested", "reductions", "counted"])
def test_a_loop_on_tiny_state_is_a_persistent_kernel(name, target):
    module = lowered(name, TINY)
    assert strategies_in(code_for(str(module), target)).count("persistent loop") == 1
    assert "persistent loop" not in strategies_in(code_for(str(lowered(name)), target))
    for n in (0, 5):
        arguments = state(n, TINY), np.int32(n)
        assert_right(run_on(simulator(target), module, arguments), module, *arguments)


@pytest.mark.parametrize("is_persistent", [True, False])
def test_random_programs_with_loops(is_persistent, gpu, monkeypatch):
    if not is_persistent:
        monkeypatch.setattr(persistent_loop, "PERSISTENT_MAX_THUNKS", 0)
    programs = (random_program(random.Random(seed)) for seed in itertools.count())
    for program in itertools.islice((x for x in programs if " while(" in str(x.module)), 12):
        assert fuzz.difference(program, "cuda") is None, str(program.module)
    assert any(
        name.startswith("persistent_loop" if is_persistent else "test_predicate") for name in gpu.functions.values()
    )


@pytest.mark.parametrize("size", [TINY, LARGE])
@pytest.mark.parametrize("name", PROGRAMS)
def test_new_addresses_never_rebuild_a_graph(name, size, cuda, monkeypatch):
    built, build = [], graphs._Instantiated
    monkeypatch.setattr(graphs, "_Instantiated", lambda *arguments: built.append(name) or build(*arguments))
    module = lowered(name, size)
    run, calls = hlow.compile(module, "cuda"), [(state(n, size), np.int32(n)) for n in (4, 0, 1)]
    for results, arguments in zip([run(*arguments) for arguments in calls], calls):
        assert_right(results, module, *arguments)
    assert len(built) == 1 or (size == TINY and not built)
