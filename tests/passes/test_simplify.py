import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, check_pass, check_same_results, normalised

import hlow
from hlow.ir import DType, Op, Shape, build, make
from hlow.passes.fma_contraction import contract_to_fma
from hlow.passes.simplify import simplify

X = "x = f32[2,3,5] parameter(0)\n"


def with_constant(op, value, dtype="f32"):
    return f"""x = {dtype}[4] parameter(0)  c = {dtype}[] constant({value})
        b = {dtype}[4] broadcast(c), dimensions={{}}  ROOT y = {dtype}[4] {op}(x, b)"""


def ops_after(f, *arguments):
    return [node.op for node in simplify(normalised(hlow.lower(f, *arguments))).nodes]


def only_loop(f, *arguments):
    (loop,) = [x for x in simplify(normalised(hlow.lower(f, *arguments))).nodes if x.op is Op.LOOP]
    return loop


def test_transposes_compose_inner_first():
    before = X + "t = f32[3,2,5] transpose(x), dimensions={1,0,2}  ROOT y = f32[3,5,2] transpose(t), dimensions={0,2,1}"
    check_pass(simplify, before, X + "ROOT y = f32[3,5,2] transpose(x), dimensions={1,2,0}")


def test_strided_slices_compose():
    before = """x = f32[30] parameter(0)  s = f32[10] slice(x), slice={[1:30:3]}
        ROOT y = f32[3] slice(s), slice={[2:8:2]}"""
    check_pass(simplify, before, "x = f32[30] parameter(0)  ROOT y = f32[3] slice(x), slice={[7:20:6]}")


def test_elementwise_work_moves_ahead_of_a_broadcast():
    before = "x = f32[8] parameter(0)  b = f32[6,8] broadcast(x), dimensions={1}  ROOT y = f32[6,8] negate(b)"
    after = "x = f32[8] parameter(0)  n = f32[8] negate(x)  ROOT y = f32[6,8] broadcast(n), dimensions={1}"
    check_pass(simplify, before, after)


@pytest.mark.parametrize(("op", "value"), [("add", "-0"), ("subtract", 0), ("multiply", 1), ("divide", 1)])
def test_true_identities_go(op, value):
    check_pass(simplify, with_constant(op, value), "ROOT x = f32[4] parameter(0)")


@pytest.mark.parametrize(("op", "value"), [("add", 0), ("subtract", "-0"), ("multiply", 0), ("divide", 3)])
def test_near_identities_stay(op, value):
    check_pass(simplify, with_constant(op, value))


def test_dividing_by_a_power_of_two_multiplies():
    check_pass(simplify, with_constant("divide", 8), with_constant("multiply", 0.125))


PAIR = "p = pred[4] parameter(0)  x = s32[4] parameter(1)  y = s32[4] parameter(2)\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("n = pred[4] not(p)  ROOT r = s32[4] select(n, x, y)", "ROOT r = s32[4] select(p, y, x)"),
        ("r = s32[4] select(p, x, x)  ROOT s = s32[4] add(r, y)", "ROOT s = s32[4] add(x, y)"),
        ("u = u32[4] bitcast-convert(x)  ROOT f = f32[4] bitcast-convert(u)", "ROOT f = f32[4] bitcast-convert(x)"),
        (
            "c = s32[8] concatenate(x, y), dimensions={0}  ROOT s = s32[2] slice(c), slice={[5:8:2]}",
            "ROOT s = s32[2] slice(y), slice={[1:4:2]}",
        ),
        ("c = s32[8] concatenate(x, y), dimensions={0}  ROOT s = s32[2] slice(c), slice={[3:5]}", None),
    ],
)
def test_layers_that_change_nothing_go(before, after):
    check_pass(simplify, PAIR + before, after and PAIR + after)


def test_exact_ops_fold_and_inexact_ones_do_not():
    table = "c = f32[3] constant({1, 4, 9})\n"
    check_pass(simplify, table + "ROOT y = f32[3] sqrt(c)", "ROOT c = f32[3] constant({1, 2, 3})")
    check_pass(simplify, table + "ROOT y = f32[3] log(c)")


def test_folding_stops_when_its_budget_is_spent():
    b = hlow.Builder()
    total = table = b.constant(np.arange(60_000, dtype=np.int32))
    for _ in range(300):
        total = total + table
    module = b.build(total)
    assert 0 < sum(node.op is Op.ADD for node in simplify(normalised(module)).nodes) < 300
    np.testing.assert_array_equal(hlow.compile(module)()[0], 301 * np.arange(60_000))


def test_a_sum_of_nothing_is_its_initial_value():
    parameters = "x = f32[3,0] parameter(0)  c = f32[] parameter(1)\n"
    before = parameters + "ROOT y = f32[3] reduce(x, c), dimensions={1}, to_apply=add"
    check_pass(simplify, before, parameters + "ROOT y = f32[3] broadcast(c), dimensions={}")


@pytest.mark.parametrize(("initial", "is_scan"), [(0, True), (5, False)])
def test_a_full_width_window_is_a_scan_unless_its_padding_counts(initial, is_scan):
    program = f"""x = f32[6] parameter(0)  c = f32[] constant({initial})
        ROOT y = f32[6] reduce-window(x, c), window={{size=6 pad=5_0}}, to_apply=add"""
    assert any(node.op is Op.CUMULATIVE for node in simplify(normalised(program)).nodes) == is_scan
    check_on_cpu(program)


@pytest.mark.parametrize("index", [-9, -1, 0, 4, 5])
def test_a_scatter_of_one_window_is_an_update_that_may_be_dropped(index):
    arguments = np.arange(15, dtype=np.float32).reshape(5, 3), np.int32(index)
    f = lambda x, i: x.at[i].add(7, mode="drop")  # noqa: E731
    assert Op.SCATTER not in ops_after(f, *arguments)
    check_on_cpu(hlow.lower(f, *arguments), arguments)


@pytest.mark.parametrize("index", [-9, 0, 3, 5])
def test_a_gather_of_one_window_is_a_slice(index):
    arguments = np.arange(60, dtype=np.float32).reshape(3, 5, 4), np.int32(index)
    f = jax.vmap(lambda x, i: lax.dynamic_slice(x, (i, i - 2), (2, 3)) + x.at[i, :3].get(mode="clip"), (0, None))
    assert Op.GATHER not in ops_after(f, *arguments)
    check_on_cpu(hlow.lower(f, *arguments), arguments)


@pytest.mark.parametrize("f", [jnp.argmax, jnp.argmin])
@pytest.mark.parametrize("axis", [0, 1])
def test_argmax_takes_the_first_tie_or_nan(f, axis):
    x = np.random.default_rng(0).choice(
        np.float32([-np.inf, -0.0, 0, 1, np.inf, np.nan]), (70, 90), p=[0.2] * 4 + [0.18, 0.02]
    )
    module = hlow.lower(lambda x: f(x, axis), x)
    assert all(len(node.operands) == 2 for node in simplify(normalised(module)).nodes if node.op is Op.REDUCE)
    np.testing.assert_array_equal(hlow.compile(module)(x)[0], getattr(np, f.__name__)(x, axis))


def test_a_loop_sheds_dead_state_hoists_invariants_and_counts_its_trips():
    def f(x, w):
        return lax.fori_loop(3, 40, lambda _, s: (s[0] + jnp.tanh(w), s[1] * 2), (x, x))[0]

    loop = only_loop(f, *np.ones((2, 9), np.float32))
    assert loop.attrs["trip_count"] == 37
    assert [shape.dims for shape in loop.type.leaves() if shape.dims] == [(9,)]
    assert Op.TANH not in [node.op for node in loop.attrs["body"].nodes]


def test_an_invariant_that_is_far_larger_than_its_sources_stays_inside():
    def f(x, w):
        return lax.fori_loop(0, 20, lambda _, x: (x * (w[:, None] + w[None])).sum(1), x)

    loop = only_loop(f, *np.ones((2, 300), np.float32))
    assert max(x.shape.size for x in loop.operands) == 300


def test_a_counter_that_would_wrap_has_no_trip_count():
    def f(x):
        step = lambda s: (s[0] + np.int8(100), s[1] + 1)  # noqa: E731
        return lax.while_loop(lambda s: s[0] < np.int8(120), step, (np.int8(0), x))[1]

    assert only_loop(f, np.float32(0)).attrs["trip_count"] == -1
    check_on_cpu(hlow.lower(f, np.float32(0)))


def test_a_switch_on_a_constant_is_its_branch():
    ops = ops_after(
        lambda x: lax.switch(jnp.int32(1) + 0, [jnp.sin, jnp.cos], x), jax.ShapeDtypeStruct((4,), "float32")
    )
    assert Op.COSINE in ops and Op.SINE not in ops and Op.SWITCH not in ops


def test_only_a_multiply_with_one_use_is_contracted():
    product = "x = f32[4] parameter(0)  z = f32[4] parameter(1)  p = f32[4] multiply(x, x)\n"
    check_pass(
        contract_to_fma,
        product + "ROOT y = f32[4] add(z, p)",
        "x = f32[4] parameter(0)  z = f32[4] parameter(1)  ROOT y = f32[4] fma(x, x, z)",
    )
    check_pass(contract_to_fma, product + "s = f32[4] add(p, z)  ROOT y = (f32[4], f32[4]) tuple(s, p)")


def test_a_shared_multiply_is_fenced_from_a_reduction():
    def squares(x):
        square = x * x
        return [build.reduce(Op.ADD, square, [0]), square]

    total, square = contract_to_fma(build.trace("main", [Shape(DType.F32, [4])], squares)).results
    assert total.operands[0].op is Op.ARITHMETIC_FENCE and total.operands[0].operands == (square,)


def test_work_on_many_short_axes_is_done_before_they_are_split():
    many, arguments = "f32[2,2,2,2,2,2,2]", "x = f32[4,32] parameter(0)  y = f32[4,32] parameter(1)"
    after = f"{arguments}  z = {many} reshape(subtract(x, y))"
    check_pass(simplify, f"{arguments}  a = {many} reshape(x)  b = {many} reshape(y)  z = subtract(a, b)", after)
    check_pass(simplify, f"{arguments}  a = f32[2,64] reshape(x)  b = f32[2,64] reshape(y)  z = subtract(a, b)")


def test_any_of_a_scalar_is_the_scalar():
    before = """or { a = pred[] parameter(0)  b = pred[] parameter(1)  ROOT r = pred[] or(a, b) }
    ENTRY main { p = pred[] parameter(0)  ROOT y = reduce(p, pred[] constant(false)), dimensions={}, to_apply=or }"""
    check_pass(simplify, before, "ROOT p = pred[] parameter(0)")


def loops_in(computation):
    return [node for each in computation.call_graph() for node in each.nodes if node.op is Op.LOOP]


def counted(trips, state, step, invariants=()):
    def body(i, *arrays):
        return [i + 1, *step(*arrays)]

    return build.loop([build.constant(0, DType.S32), *state], lambda i, *_: i < trips, body, invariants)[1:]


def test_equal_loops_merge_though_each_is_used_for_another_result():
    def both(x):
        return [counted(20, [x, x], lambda a, b: [a * a, b + b])[i] for i in range(2)]

    before = build.trace("main", [Shape(DType.S32, [4])], both)
    after = simplify(before)
    assert len(loops_in(after)) == 1
    check_same_results(after, before)


def test_loops_of_one_type_that_do_not_merge_each_shed_their_own_dead_state():
    def both(x):
        return [counted(20 + i, [x, x], lambda a, b: [a * a, b + b])[i] for i in range(2)]

    after = simplify(build.trace("main", [Shape(DType.S32, [4])], both))
    assert [len(loop.attrs["body"].results) for loop in loops_in(after)] == [2, 2]


def test_constants_go_in_and_invariants_come_out_through_any_depth_of_loops():
    def nest(depth, x, y, one):
        if not depth:
            return [x * one + y * y]
        return counted(9, [x], lambda *arrays: nest(depth - 1, *arrays), [y, one])

    after = simplify(build.trace("main", [Shape(DType.S32, [4])] * 2, lambda x, y: nest(12, x, y, x.filled(1))))
    multiplies = [each for each in after.call_graph() for node in each.nodes if node.op is Op.MULTIPLY]
    assert len(multiplies) == 1 and multiplies[0] is after
    assert [len(loop.operands) for loop in loops_in(after)] == [3] * 12


def test_a_loop_that_comes_out_of_an_inlined_branch_is_simplified_too():
    def main(x):
        branch = build.trace("branch", [x.type], lambda y: counted(20, [y, y], lambda a, b: [a * a, b + b]))
        return [build.element(make(Op.SWITCH, build.constant(0, DType.S32), x, branch_computations=[branch] * 2), 0)]

    (loop,) = loops_in(simplify(build.trace("main", [Shape(DType.S32, [4])], main)))
    assert len(loop.operands) == 2 and loop.attrs["trip_count"] == 20


def test_a_remembered_fold_tells_apart_types_signs_and_attributes():
    def folds():
        zeros = [build.constant(x, dtype) for x in (0.0, -0.0) for dtype in (DType.F32, DType.F16)]
        whole = [build.constant(-1, DType.S8), build.constant(255, DType.U8)]
        return [*(-x for x in zeros), *(x < 0 for x in whole), *(x > 0 for x in whole)]

    for _ in range(2):
        before = build.trace("main", [], folds)
        after = simplify(before)
        assert {x.op for x in after.results} == {Op.CONSTANT}
        check_same_results(after, before)
