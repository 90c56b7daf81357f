import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.pipeline import check_on_cpu, plan_of, thunks_of

import hlow
from hlow.buffers.thunks import Fill, For

ROWS = np.zeros((20, 50), np.float32)


def is_unset(module):
    plan = plan_of(module)
    unset = any(loop.unset for loop in thunks_of(plan, For))
    assert unset != any(fill.destination.nbytes >= ROWS.nbytes for fill in thunks_of(plan, Fill))
    return unset


def step(carry, row):
    return carry + row, (carry - row, carry * 2)


SCANS = {
    "forward": lambda x: lax.scan(step, x[0], x),
    "reverse": lambda x: lax.scan(step, x[0], x, reverse=True),
    "unrolled": lambda x: lax.scan(step, x[0], x, unroll=2),
    "used later": lambda x: lax.scan(lambda c, r: (jnp.sort(c + r), c), x[0], x)[1][::-1] + 1,
    "nested": lambda x: lax.map(lambda row: lax.scan(step, row, x)[1][0], x),
    "beside alternating state": lambda x: lax.scan(lambda c, r: (c[::-1] + r, c[0]), jnp.tile(x, (2, 1)), x),
}


@pytest.mark.parametrize("f", SCANS.values(), ids=SCANS)
def test_a_scan_does_not_fill_its_stacked_results(f):
    module = hlow.lower(f, ROWS)
    assert is_unset(module)
    check_on_cpu(module)


def test_the_gpu_does_without_the_fill_too():
    x = np.arange(1000, dtype=np.float32).reshape(ROWS.shape)
    module = hlow.lower(SCANS["used later"], x)
    np.testing.assert_array_equal(hlow.compile(module, "cuda-sim")(x)[0], hlow.compile(module, "interpreter")(x)[0])


def test_a_fill_that_something_else_reads_stays():
    module = hlow.lower(lambda x: (lax.scan(step, x[0], x)[1], jnp.zeros_like(x)), ROWS)
    assert len(thunks_of(plan_of(module), Fill)) == 1
    check_on_cpu(module)


def loop(first=0, limit=20, by=1, start="i", rows=1, columns=50, update="u", extra="", last="b", index="s32"):
    """Writes windows into an array of sevens. `last` is the next value of a second array."""
    state = f"({index}[], f32[20,50], f32[20,50], {index}[])"
    return f"""
        more {{ s = {state} parameter(0)  i = {index}[] get-tuple-element(s), index=0
                n = {index}[] constant({limit})  ROOT go = pred[] compare(i, n), direction=LT }}
        step {{ s = {state} parameter(0)  i = {index}[] get-tuple-element(s), index=0
                a = f32[20,50] get-tuple-element(s), index=1  b = f32[20,50] get-tuple-element(s), index=2
                k = {index}[] get-tuple-element(s), index=3  twice = {index}[] add(k, k)
                by = {index}[] constant({by})  j = {index}[] add(i, by)  zero = {index}[] constant(0)
                u = f32[{rows},{columns}] iota(), iota_dimension=1
                {extra}
                next = f32[20,50] dynamic-update-slice(a, {update}, {start}, zero)
                ROOT t = {state} tuple(j, next, {last}, twice) }}
        ENTRY main {{ i = {index}[] constant({first})  seven = f32[] constant(7)  b = f32[20,50] parameter(0)
                a = f32[20,50] broadcast(seven), dimensions={{}}  k = {index}[] constant(0)
                s = {state} tuple(i, a, b, k)  ROOT w = {state} while(s), condition=more, body=step }}
    """


COVERED = {
    "rows": loop(),
    "pairs of rows": loop(by=2, rows=2),
    "overlapping windows": loop(rows=3),
    "from an offset": loop(first=5, limit=25, start="p", extra="five = s32[] constant(5)  p = s32[] subtract(i, five)"),
    "twice the counter": loop(limit=10, rows=2, start="p", extra="p = s32[] add(i, i)"),
    "two counters": loop(start="p", extra="p = s32[] subtract(i, k)"),
}
NOT_COVERED = {
    "the first row is missed": loop(first=1),
    "the last row is missed": loop(limit=19),
    "every other row": loop(by=2, limit=21),
    "part of each row": loop(columns=49),
    "a start that is not linear": loop(start="p", extra="p = s32[] multiply(i, i)"),
    "a start that is not counted": loop(start="k"),
    "a start that stays": loop(start="p", extra="p = s32[] subtract(j, i)"),
    "a start that wraps": loop(index="u4", limit=10, rows=2, start="p", extra="p = u4[] add(i, i)"),
    "it reads the array": loop(update="v", extra="v = f32[1,50] slice(a), slice={[19:20], [0:50]}"),
    "it reads the old row": loop(
        update="v", extra="r = f32[1,50] dynamic-slice(a, i, zero), dynamic_slice_sizes={1,50}  v = f32[1,50] add(r, u)"
    ),
    "it reads the updated array": loop(last="c").replace("ROOT t", "c = f32[20,50] add(b, next)  ROOT t"),
    "it keeps the old array": loop(last="a"),
    "it updates another array": loop()
    .replace("dynamic-update-slice(a", "dynamic-update-slice(b")
    .replace("next, b", "next, a"),
}


@pytest.mark.parametrize("name", [*COVERED, *NOT_COVERED])
def test_a_fill_goes_only_if_the_trips_cover_the_array_and_never_read_it(name):
    program = (COVERED | NOT_COVERED)[name]
    assert is_unset(program) == (name in COVERED)
    check_on_cpu(program)
