import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, plan_of, thunks_of

import hlow
from hlow.buffers.checker import OverlapError, check_plan
from hlow.buffers.thunks import Copy, Fill, For, Plan, Slice, Space, Switch, While, walk

BIG = np.zeros((200, 50), np.float32)


def large_copies_in_loops(plan):
    loops = thunks_of(plan, While) + [loop for loop in thunks_of(plan, For) if loop.count > 1]
    return [x for loop in loops for x in walk(loop.body) if isinstance(x, Copy) and x.source.nbytes >= BIG.nbytes]


def recurrence(x):
    return lax.fori_loop(1, 200, lambda i, x: x.at[i].set(x[i - 1] - x[i]), x)


def swap_rows(x):
    return lax.fori_loop(0, 90, lambda i, x: x.at[i].set(x[199 - i]).at[199 - i].set(x[i]), x)


def update_sometimes(x):
    return lax.fori_loop(0, 200, lambda i, x: lax.cond(i % 3 == 0, lambda: x.at[i].add(1), lambda: x), x)


def stencil(x):
    return lax.fori_loop(0, 11, lambda _, x: x.at[1:-1].set(jnp.maximum(x[2:], x[:-2]) - 1), x)


def accumulate_products(x):
    left, right = jnp.sign(x[:, :30]), jnp.sign(x[:30])
    return lax.fori_loop(0, 3, lambda i, total: total + (left + i) @ right, x)


def elementwise(x):
    return lax.while_loop(lambda x: x[0, 0] < 50, lambda x: x + 3, x)


@pytest.mark.parametrize("f", [recurrence, swap_rows, update_sometimes, stencil, accumulate_products, elementwise])
def test_loop_state_is_not_copied_on_each_trip(f):
    module = hlow.lower(f, BIG)
    assert large_copies_in_loops(plan_of(module)) == []
    check_on_cpu(module)


def test_a_loop_may_permute_its_state():
    f = lambda *s: lax.fori_loop(0, 13, lambda _, s: (s[1], s[2], s[0] + s[1]), s)  # noqa: E731
    check_on_cpu(hlow.lower(f, BIG, BIG, BIG))


def test_an_argument_is_copied_before_an_update_unless_it_is_donated():
    module = hlow.lower(lambda x, i: x.at[i].set(1), BIG, np.int32(3))
    assert len(thunks_of(plan_of(module), Copy)) == 1
    donating = plan_of(module, donated=[0])
    assert (thunks_of(donating, Copy), donating.donations) == ([], {0: 0})


@pytest.mark.parametrize(
    ("device", "options"),
    [("cpu", {}), ("cpu", {"dot_strategy": "blas"}), ("cuda-sim", {})],
    ids=["cpu", "blas", "gpu"],
)
@pytest.mark.parametrize("sizes", [(67, 45, 83), (35, 1100, 33), (64, 64, 64)], ids=["tails", "split-k", "whole"])
def test_a_dots_epilogue_updates_donated_state_in_place(device, options, sizes):
    def momentum(weights, speed, x, y):
        speed = 2 * speed + x @ y
        return weights - speed, speed

    m, k, n = sizes
    numbers = np.random.default_rng(0)
    arguments = [numbers.integers(-3, 4, dims).astype(np.float32) for dims in [(m, n), (m, n), (m, k), (k, n)]]
    module, expected = hlow.lower(momentum, *arguments), momentum(*arguments)
    assert thunks_of(plan_of(module, donated=[0, 1]), Copy) == []
    run = hlow.compile(module, device, donate=[0, 1], **options)
    np.testing.assert_array_equal(run(*[hlow.device_put(x, device) for x in arguments]), expected)


@pytest.mark.parametrize("f", [lambda x, y: x + x @ y, lambda x, y: x.T + y @ y, lambda x, y: x[::-1] + y @ y])
def test_a_dot_leaves_alone_what_it_reads_at_other_elements(f):
    x, y = np.random.default_rng(0).integers(-3, 4, (2, 150, 150)).astype(np.float32)
    expected = f(x, y)
    np.testing.assert_array_equal(hlow.compile(hlow.lower(f, x, y), donate=[0])(x, y)[0], expected)


def test_scratch_is_reused_along_a_chain():
    def chain(x):
        for _ in range(10):
            x = jnp.sort(x, 0)[::-1]
        return x

    plan = plan_of(hlow.lower(chain, BIG))
    assert len(thunks_of(plan)) >= 10
    assert plan.scratch_bytes < 8 * BIG.nbytes


@pytest.mark.parametrize("last, scratch", [(lambda y: y * 2, 0), (lambda y: y[::-1] * 2, 1)])
def test_a_large_operand_is_made_in_the_result_that_overwrites_it(last, scratch):
    x = np.zeros((512, 512), np.int32)
    module = hlow.lower(lambda x, i: last(lax.dynamic_update_slice(x, x[:3] + 1, (i, i))), x, np.int32(0))
    assert plan_of(module).scratch_bytes // x.nbytes == scratch
    check_on_cpu(module)


def test_the_checker_finds_two_live_values_in_one_place():
    plan = plan_of(hlow.lower(lambda x, y: jnp.cumsum(x, 1) + jnp.cumsum(y, 0), BIG, BIG))
    first, second = [x for thunk in thunks_of(plan) for x in thunk.outputs if x.space is Space.SCRATCH]
    check_plan(plan)
    second.offset = first.offset + 64
    with pytest.raises(OverlapError, match=r"overwritten|beyond"):
        check_plan(plan)


def test_the_checker_finds_a_kernel_that_reads_the_wrong_value():
    plan = plan_of(hlow.lower(lambda x, y: jnp.cumsum(x, 1) - jnp.cumsum(y, 0), BIG, BIG))
    thunks_of(plan)[-1].inputs.reverse()
    with pytest.raises(OverlapError, match="but finds"):
        check_plan(plan)


def test_the_checker_finds_a_value_that_one_branch_destroys():
    kept, other, choice = Slice(64), Slice(64), Slice(4, Space.INPUT)

    def plan(*branches):
        thunks = [Fill(kept, 0), Switch(choice, list(branches)), Copy(kept, Slice(64, Space.OUTPUT), "")]
        return Plan(thunks, (), (), [], 64)

    check_plan(plan([], [Fill(other, 0), Fill(kept, 1)], [Fill(kept, 2)]))
    for branches in ([[], [Fill(other, 0)]], [[Fill(other, 0)], [Fill(kept, 0)]]):
        with pytest.raises(OverlapError, match="overwritten"):
            check_plan(plan(*branches))


def test_the_checker_finds_what_only_a_second_trip_would_meet():
    kept, other = Slice(64), Slice(64)
    body = [Copy(kept, Slice(64, Space.OUTPUT), ""), Fill(other, 0)]
    with pytest.raises(OverlapError, match="overwritten"):
        check_plan(Plan([Fill(kept, 0), For(2, body)], (), (), [], 64))


@pytest.mark.parametrize("each, fault", [(Slice(8, Space.CONSTANT), "is written"), (Slice(8, offset=60), "beyond")])
def test_the_checker_finds_a_write_out_of_place(each, fault):
    with pytest.raises(OverlapError, match=fault):
        check_plan(Plan([Fill(each, 0)], (), (), [], 64))
