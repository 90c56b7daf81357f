import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.lines import strategy_names
from support.pipeline import check_on_cpu, cpu_code, normalised
from support.targets import for_each_target

import hlow
from hlow.llvm.processors import named_target


def lowered(f, *dims, dtype="float32"):
    return hlow.lower(f, *(jax.ShapeDtypeStruct(each, dtype) for each in dims))


LOOPS = {
    "ragged": (lambda x, b: x * b + 1, (301, 1003), (1003,)),
    "one long axis": (lambda x: -x, (400_003,)),
    "few long rows": (lambda x, b: x + b[:, None], (3, 100_003), (3,)),
    "pad": (lambda x: lax.pad(x, 7.0, [(2, -1, 0), (3, 5, 0)]), (200, 301)),
    "interior pad": (lambda x: lax.pad(x, 7.0, [(0, 0, 1), (1, 0, 2)]), (20, 31)),
    "join a long axis": (lambda x, y: jnp.concatenate([x, y * 2, x[::-1]]), (100_001,), (37,)),
    "join rows": (lambda x, y: jnp.concatenate([x + 1, y, -x, y * y]), (5, 70), (3, 70)),
    "interleave": (lambda x, y: jnp.stack([x, y], -1), (1001,), (1001,)),
    "planar": (lambda x: x.transpose(0, 2, 1) * 2, (2, 1001, 3)),
    "mix channels": (lambda x: jnp.stack([x[:, 1] * x[:, 2], x[:, 0] - x[:, 2], -x[:, 1]], -1), (90_001, 3)),
    "pixel shuffle": (lambda x: x.transpose(0, 3, 1, 4, 2), (5, 2, 2, 7, 19)),
    "every other": (lambda x: x[:, 1::2] - x[:, ::2], (3, 38)),
    "every other of an odd length": (lambda x: x[:, 1::2] - x[:, :-1:2], (3, 71)),
    "every third": (lambda x: x[:, 2::3], (3, 100)),
    "dilated": (lambda x: lax.pad(x, 7.0, [(0, 0, 0), (3, 2, 1)]), (70, 301)),
    "dilated to an odd length": (lambda x: lax.pad(x, 7.0, [(0, 0, 0), (3, 1, 1)]), (70, 301)),
    "dilated and cropped": (lambda x: lax.pad(x, 7.0, [(-5, -2, 3)]), (50_001,)),
    "dilated by three": (lambda x: lax.pad(x, 7.0, [(0, 0, 0), (1, 0, 2)]), (9, 301)),
    "dilated by five, backwards": (lambda x: lax.pad(x[:, ::-1], 7.0, [(0, 0, 0), (0, 2, 4)]), (3, 101)),
    "reversed short axes": (lambda x: x.T + 1, (2051, 10, 5)),
    "reflect": (lambda x: jnp.pad(x, 3, "reflect"), (21, 75)),
    "moving sum": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 12), (1, 1), "SAME"), (3, 141)),
    "reversed pool": (lambda x: lax.reduce_window(x[:, ::-1], 0.0, lax.add, (1, 4), (1, 3), [(0, 0), (5, 7)]), (2, 99)),
    "aliased rows": (lambda x: x.T, (1024, 77)),
    "reshape a transpose": (lambda x, y: x.T.reshape(-1) + y, (48, 35), (48 * 35,)),
    "pool": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3), (1, 2, 2), "SAME"), (3, 19, 41)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loop_kernels(name):
    check_on_cpu(lowered(*LOOPS[name]))


@pytest.mark.parametrize("name", ["planar", "mix channels", "pixel shuffle"])
@for_each_target
def test_a_tiny_axis_is_unrolled(name, target):
    assert strategy_names(normalised(lowered(*LOOPS[name])), target=target) == ["unrolled loop"]


def innermost_loops(text):
    """The trip count and the body of each."""
    loops = re.findall(r"(?=\n(loop\d+):\n(.*?)\n\1\.latch:.*?icmp slt i64 %\1\.next, (\S+))", text, re.DOTALL)
    return [(int(trips), body) for _, body, trips in loops if ".latch:" not in body]


@pytest.mark.parametrize("name", ["reflect", "moving sum", "dilated", "dilated to an odd length", "dilated by three"])
@for_each_target
def test_borders_are_peeled_so_that_the_rest_loads_whole_vectors(name, target):
    _, body = max(innermost_loops(cpu_code(lowered(*LOOPS[name]), target=target).text))
    assert re.search(r"load <\d+ x float>", body)
    assert "masked.gather" not in body


SLIDES = {
    "roll": lambda x, n: jnp.roll(x, n, 1),
    "roll backwards": lambda x, n: jnp.roll(x[:, ::-1], n, 1)[:, ::-1],
    "every other of a roll": lambda x, n: jnp.roll(x, n, 1)[:, ::2],
    "window of a pad": lambda x, n: lax.dynamic_slice_in_dim(jnp.pad(x, 150, constant_values=7), n, 299, 1),
}


@pytest.mark.parametrize("name", SLIDES)
def test_lanes_that_slide_over_the_ends_of_an_array(name):
    x = np.arange(3 * 301, dtype=np.float32).reshape(3, -1)
    module = hlow.lower(SLIDES[name], x, np.int32(0))
    assert re.search(r"load <\d+ x float>, ptr %v\d+, align 4", cpu_code(module).text)
    compiled, oracle = (hlow.compile(module, device=each) for each in ("cpu", "interpreter"))
    for n in np.int32([*range(18), 149, 150, 151, 300, 301]):
        np.testing.assert_array_equal(compiled(x, n)[0], oracle(x, n)[0])


def test_short_rows_are_reduced_in_the_order_of_memory():
    module = lowered(lambda q, keys: jnp.einsum("bhd,kbhd->bhk", q, keys), (2, 3, 40), (7, 2, 3, 40))
    assert re.findall(r"\.next, (\d+)", cpu_code(module).text)[-2:] == ["6", "7"]  # the outermost ends last
    check_on_cpu(module)


def test_a_small_column_reduction_has_tasks_for_many_threads_and_the_same_bits():
    rng = np.random.default_rng(0)
    arguments = rng.standard_normal((12, 128), np.float32), rng.standard_normal((128, 12, 64), np.float32)
    module = hlow.lower(lambda p, values: jnp.einsum("hk,khd->hd", p, values), *arguments)
    few, many = (hlow.compile(module, threads=n)(*arguments)[0] for n in (2, 32))
    np.testing.assert_allclose(many, np.einsum("hk,khd->hd", *arguments), atol=1e-4)
    np.testing.assert_array_equal(few, many)
    code = cpu_code(module, target=named_target("x86-64-v3"), threads=32)
    assert [code.kernels.strategy(x.node).phases[0].tasks(32) for x in code.emitted()] == [24]


REDUCTIONS = [
    ((7, 300, 44), (1,)),
    ((300, 1003), (1,)),
    ((1003, 301), (0,)),
    ((20_000, 5), (0,)),
    ((5001, 12), (1,)),
    ((700_001,), (0,)),
    ((3, 200_003), (1,)),
    ((9, 37, 41), (0, 2)),
    ((5, 600, 300), (1,)),
]


@pytest.mark.parametrize(("dims", "axes"), REDUCTIONS)
def test_reductions(dims, axes):
    check_on_cpu(lowered(lambda x: (x.sum(axes) + 1, (x * x).max(axes)), dims))


@pytest.mark.parametrize("dims", [(37, 70), (5, 19, 45), (11, 300_001)])
def test_a_costly_epilogue_on_row_sums(dims):
    check_on_cpu(lowered(lambda x: jnp.fmod(jnp.fmod(x.sum(-1), 7) / 4, 3), dims))


@pytest.mark.parametrize("axis", [0, 1, None])
def test_any_and_all(axis):
    x = np.ones((701, 303), np.float32)
    x[5, 302] = x[700, 17] = x[:, 9] = x[33] = 0
    either = lambda x, p: ((x < 1).any(axis), (x < 1).all(axis), p.all(axis), (~p).any(axis), p.any(axis))  # noqa: E731
    check_on_cpu(hlow.lower(either, x, x > 0), [x, x > 0])


def test_column_sums_of_a_concatenation():
    check_on_cpu(lowered(lambda x, y: jnp.concatenate([x, y], 1).sum(0), (900, 333), (900, 201)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_extremes_keep_nan_of_either_sign_and_order_zeros(dtype):
    x = np.full((4, 100), -0.0, dtype)
    x[0, 41], x[1, 99], x[2, 7] = np.nan, -np.nan, 0.0
    with jax.enable_x64():
        highest, lowest = hlow.compile(hlow.lower(lambda x: (x.max(1), x.min(1)), x))(x)
    assert np.isnan([highest[:2], lowest[:2]]).all()
    assert np.signbit([highest[2:], lowest[2:]]).tolist() == [[False, True], [True, True]]


def test_a_reducer_that_does_not_commute_keeps_its_order():
    last_positive = lambda x: lax.reduce(x, 0.0, lambda a, b: jnp.where(b > 0, b, a), (1,))  # noqa: E731
    x = np.random.default_rng(0).standard_normal((2, 50_001), np.float32)
    (got,) = hlow.compile(hlow.lower(last_positive, x))(x)
    np.testing.assert_array_equal(got, [row[row > 0][-1] for row in x])


def test_a_reducer_may_hold_control_flow():
    gcd = lambda x: lax.reduce(x, 0, jnp.gcd, (0,))  # noqa: E731
    x = np.random.default_rng(0).integers(1, 9, (40, 19), np.int32) * np.arange(1, 20, dtype=np.int32)
    np.testing.assert_array_equal(hlow.compile(hlow.lower(gcd, x))(x)[0], np.gcd.reduce(x))


def test_results_do_not_depend_on_the_thread_count():
    x = np.random.default_rng(0).standard_normal((1500, 701), np.float32)
    module = hlow.lower(lambda x: (x.sum(), x.sum(0), jax.nn.softmax(x), x.T @ x, jnp.cumsum(x.ravel())), x)
    first, *others = ([y.tobytes() for y in hlow.compile(module, threads=n)(x)] for n in (1, 2, 3, 8))
    assert all(each == first for each in others)


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_scatters_with_wild_indices(mode):
    rng = np.random.default_rng(0)
    indices = rng.choice(np.int32([-(2**31), -1, 0, 3, 3, 29, 30, 2**31 - 1]), 200)
    arguments = np.zeros((30, 37), np.float32), indices, rng.integers(0, 9, (200, 37)).astype(np.float32)
    check_on_cpu(hlow.lower(lambda x, i, u: x.at[i].add(u * 2, mode=mode), *arguments), arguments)


@pytest.mark.parametrize(("window", "strides"), [((1, 3, 3, 1), (1, 2, 2, 1)), ((2, 1, 2, 3), (1, 1, 2, 2))])
def test_the_gradient_of_max_pooling(window, strides):
    pooled = lambda x: (lax.reduce_window(x, -np.inf, lax.max, window, strides, "SAME") ** 2).sum()  # noqa: E731
    check_on_cpu(lowered(jax.grad(pooled), (3, 9, 8, 21)))


def test_a_pipeline_stage_whose_axes_collapse_across_rows_is_vectorised():
    def function(x):
        y = lax.reduce_window(x, -np.inf, lax.max, (2, 1, 1), (2, 1, 1), "VALID")
        return y - y.sum(-1, keepdims=True)

    module = hlow.lower(function, jnp.zeros((60, 34, 100)))
    code = cpu_code(module)
    assert [x.emitter for x in code.emitted().values()] == ["rows (loop + row reduce + loop)"]
    assert "load float," not in code.text.split("define ")[1]
    check_on_cpu(module)


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(("rows", "length", "low"), [(1, 500, 1), (1, 400_003, 3), (3, 1024, 5), (3, 1001, 1)])
def test_a_peeled_piece_whose_vectors_are_aligned(rows, length, low, threads):
    program = f"""x = f32[{rows},{length - low - 2}] parameter(0)
        ROOT y = pad(negate(x), f32[] constant(9)), padding=0_0x{low}_2"""
    check_on_cpu(program, threads=threads)
