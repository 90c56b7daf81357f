"""Every kind of kernel gives the interpreter's results in the simulator, with warps of 32 lanes and of 64."""

import random
from dataclasses import replace

import numpy as np
import pytest
from support import fuzz
from support.gpu_programs import CASES, Case, check, code_for, random_case, run_on, simulator, strategies_in
from support.random_programs import random_program

import hlow
from hlow.backends.gpu.emitters import program as compiler
from hlow.backends.gpu.targets import GFX942, SM_80
from hlow.backends.gpu.tuning import Tuning
from hlow.ir import Op, Shape, build, make
from hlow.ir.dtypes import S32


@pytest.mark.parametrize("name", CASES)
def test_a_program_gets_the_kernel_that_is_meant_for_it(name):
    case = CASES[name]
    strategies = strategies_in(code_for(case.text, case.target(SM_80), **case.options))
    assert set(strategies) == case.strategies
    assert len(strategies) == 1 or name in ("softmax of long rows", "random state")


@pytest.mark.parametrize("gpu", [SM_80, GFX942], ids=lambda gpu: gpu.processor)
@pytest.mark.parametrize("name", CASES)
def test_a_kernel_agrees_with_the_interpreter(name, gpu):
    check(CASES[name], simulator(CASES[name].target(gpu)))


@pytest.mark.parametrize(
    "name",
    [
        "loop that gathers",
        "columns in two stages",
        "sort of long keys",
        "convolution",
        "top-k",
        "deterministic scatter",
    ],
)
def test_kernels_work_with_64_bit_indices(name, monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_ELEMENTS", 0)
    check(CASES[name], simulator(CASES[name].target(SM_80)))


def test_a_radix_sort_of_more_chunks_than_there_are_digits():
    body = "x = u16[70001] parameter(0); ROOT y = (u16[70001], s32[70001]) topk(x), k=70001, largest=false"
    check(Case(body, set(), magnitude=30000), simulator(replace(SM_80, tuning=Tuning(radix_words=1))))


def test_a_reversed_scan_takes_its_initial_value_on_the_left():
    last_set = hlow.parse(CASES["rows in order"].text).entry.root.attrs["to_apply"]
    attrs = {"dimensions": (0,), "is_reverse": True, "to_apply": last_set}
    entry = build.trace("m", [Shape(S32, [50])], lambda x: [make(Op.CUMULATIVE, x, build.constant(7, S32), **attrs)])
    (got,) = run_on(simulator(SM_80), hlow.Module("m", entry), [np.int32([1] * 30 + [0] * 20)])
    assert got.tolist() == [1] * 30 + [7] * 20


@pytest.mark.parametrize("sizes", [(4, 33), (0, 50), (6, 50), (1, 1)])
def test_slice_to_dynamic_and_pad_to_static_undo_each_other(sizes):
    body = """x = f32[6,50] parameter(0); n = s32[] parameter(1); m = s32[] parameter(2)
        d = f32[<=6,<=50] custom-call(x, n, m), custom_call_target="SliceToDynamic"; e = f32[<=6,<=50] add(d, d)
        p = (f32[6,50], s32[], s32[]) custom-call(e), custom_call_target="PadToStatic"
        ROOT r = (f32[<=6,<=50], (f32[6,50], s32[], s32[])) tuple(d, p)"""
    x, within = np.arange(300, dtype=np.float32).reshape(6, 50), tuple(map(slice, sizes))
    cropped, padded, *found = map(np.asarray, hlow.compile(Case(body, set()).text, "cuda-sim")(x, *sizes))
    np.testing.assert_array_equal(cropped, x[within], strict=True)
    np.testing.assert_array_equal(padded[within], 2 * x[within])
    assert padded.shape == x.shape and found == list(sizes)


@pytest.mark.parametrize(
    ("count", "length", "words"), [(300, 50, "at most 511 arrays"), (1, 2**30 + 1, "at most 1,073,741,824 elements")]
)
def test_a_sort_that_no_kernel_could_do_is_refused_while_compiling(count, length, words):
    import jax

    module = hlow.lower(lambda *arrays: jax.lax.sort(arrays), *[jax.ShapeDtypeStruct([length], np.int8)] * count)
    with pytest.raises(hlow.UnsupportedError, match=words):
        hlow.compile(module, "cuda-sim")


def test_an_element_past_two_to_the_32_is_found():
    body = """r = s64[5000000,1000] iota(), iota_dimension=0; f = s64[5000000000] reshape(r); i = s64[] parameter(0)
        ROOT y = s64[3000] dynamic-slice(f, i), dynamic_slice_sizes={3000}"""
    run = hlow.compile(Case(body, set()).text, "cuda-sim")
    for start, clamped in ((2**32 + 5, 2**32 + 5), (2**62, 5 * 10**9 - 3000), (-(2**63), 0)):
        np.testing.assert_array_equal(run(start)[0], (clamped + np.arange(3000)) // 1000)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 4), (2000, 5)])
def test_a_deterministic_scatter_adds_strictly_in_order(rows, width):
    rng = np.random.default_rng(0)
    table, indices = np.zeros((rows, width), np.float32), rng.integers(0, min(rows, 3), 1001, np.int32)
    updates = rng.standard_normal((1001, width), np.float32)
    module = hlow.lower(lambda x, i, u: x.at[i].add(u), table, indices, updates)
    (got,) = hlow.compile(module, "cuda-sim", deterministic=True)(table, indices, updates)
    np.add.at(table, indices, updates)
    np.testing.assert_array_equal(got, table)


def test_a_warp_has_all_read_a_scalar_before_one_lane_overwrites_it():
    from jax import lax

    def f(x):
        return lax.fori_loop(0, 3, lambda _, total: (x * total).sum(), x[0]) + 1

    module = hlow.lower(f, x := np.ones(40, np.float32))
    assert "persistent loop" in strategies_in(code_for(str(module)))
    assert np.asarray(hlow.compile(module, "cuda-sim")(x)[0]) == 40**3 + 1


def test_a_long_sum_stays_accurate():
    case = CASES["rows in two stages"]
    x = np.random.default_rng(0).uniform(1, 2, (3, 70001)).astype(np.float32)
    (total,) = hlow.compile(case.text, "cuda-sim")(x)
    np.testing.assert_allclose(total, 3 + x.sum(1, dtype=np.float64), rtol=3e-7)


def test_a_deterministic_scatter_adds_in_the_order_of_its_updates():
    case, numbers = CASES["scatter-add"], np.random.default_rng(0)
    x, updates = (numbers.lognormal(0, 8, dims).astype(np.float32) for dims in ((9, 3), (300, 2, 3)))
    arguments = x, numbers.integers(0, 8, (300, 1), np.int32), updates
    (got,) = hlow.compile(case.text, "cuda-sim", deterministic=True)(*arguments)
    np.testing.assert_array_equal(got, hlow.compile(case.text, "interpreter")(*arguments)[0])


@pytest.mark.parametrize("seed", range(24))
def test_tiled_kernels_at_random_sizes(seed):
    case = random_case(random.Random(seed))
    check(case, simulator(case.target(GFX942 if seed % 2 else SM_80)))


def test_random_programs_reach_every_tiled_kernel():
    wanted = {
        "row reduce",
        "column reduce",
        "row pipeline",
        "transpose",
        "chunked scan",
        "bitonic sort",
        "tiled gemm",
    }
    for seed in range(2000):
        program = random_program(random.Random(seed))
        if max(shape.size for node in program.module.entry.nodes for shape in node.type.leaves()) < 1000:
            continue
        if reached := wanted.intersection(strategies_in(code_for(str(program.module)))):
            assert fuzz.difference(program, "cuda-sim") is None, seed
            if not (wanted := wanted - reached):
                break
    assert not wanted
