"""Programs of unusual types and proportions."""

import ml_dtypes
import numpy as np
import pytest
from support.pipeline import check_on_cpu, fused, module_of, normalised

import hlow
from hlow.analysis import arrays
from hlow.buffers.planning import make_plan
from hlow.ir import Op


@pytest.mark.parametrize(
    ("name", "dtype"), [("f8e4m3fn", ml_dtypes.float8_e4m3fn), ("f8e5m2", ml_dtypes.float8_e5m2)], ids=str
)
def test_sums_of_tiny_floats_are_kept_in_f32(name, dtype):
    program = """
        plus { a = T[] parameter(0)  b = T[] parameter(1)  ROOT r = T[] add(a, b) }
        ENTRY main {
            x = T[384] parameter(0)
            zero = T[] constant(0)
            total = reduce(x, zero), dimensions={0}, to_apply=plus
            window = reduce-window(x, zero), window={size=384}, to_apply=plus
            running = reduce-window(x, zero), window={size=384 pad=383_0}, to_apply=plus
            ROOT all = tuple(total, window, running)
        }""".replace("T[", f"{name}[")
    total, window, running = hlow.compile(module_of(program), device="cpu")(np.ones(384, dtype))
    assert float(total) == float(window[0]) == 384
    np.testing.assert_array_equal(running, np.arange(1, 385).astype(dtype))


def test_a_convolution_pads_with_zeros_in_a_type_that_has_none():
    program = """
        x = f8e8m0fnu[1,2,1] parameter(0)
        w = f8e8m0fnu[3,1,1] parameter(1)
        ROOT y = f8e8m0fnu[1,2,1] convolution(x, w), window={size=3 pad=1_1}, dim_labels=b0f_0io->b0f"""
    ones = [np.ones(dims, ml_dtypes.float8_e8m0fnu) for dims in ((1, 2, 1), (3, 1, 1))]
    (y,) = hlow.compile(module_of(program), device="cpu")(*ones)
    assert y.astype(float).ravel().tolist() == [2, 2]


def test_a_sum_rounds_a_product_that_has_another_use():
    program = """
        x = f32[2] parameter(0)
        y = f32[2] parameter(1)
        product = multiply(x, y)
        zero = f32[] constant(0)
        total = reduce(product, zero), dimensions={0}, to_apply=add
        other = negate(product)
        ROOT both = tuple(total, other)"""
    total, _ = hlow.compile(module_of(program), device="cpu")(np.float32([0.1, -0.1]), np.float32([0.3, 0.3]))
    assert total == 0


@pytest.mark.parametrize("choice", range(3))
def test_an_array_that_several_branches_take_is_passed_once(choice):
    program = """
        minus { p = (f32[3], f32[3]) parameter(0)  a = get-tuple-element(p), index=0
                b = get-tuple-element(p), index=1  ROOT r = subtract(a, b) }
        ENTRY main {
            i = s32[] parameter(0)  x = f32[3] parameter(1)  y = f32[3] parameter(2)
            xy = tuple(x, y)  yx = tuple(y, x)  yy = tuple(y, y)
            ROOT r = conditional(i, xy, yx, yy), branch_computations={minus, minus, minus}
        }"""
    (switch,) = [node for node in normalised(program).nodes if node.op is Op.SWITCH]
    assert len(switch.operands) == 3
    check_on_cpu(program, [np.int32(choice), np.float32([1, 2, 3]), np.float32([7, 5, 3])])


def test_a_side_effect_in_a_reducer_is_refused_rather_than_dropped():
    program = """
        noisy { a = f32[] parameter(0)  b = f32[] parameter(1)  t = token[] after-all()
                o = token[] outfeed(b, t)  ROOT r = add(a, b) }
        ENTRY main { x = f32[3] parameter(0)  zero = f32[] constant(0)
                     ROOT y = reduce(x, zero), dimensions={0}, to_apply=noisy }"""
    with pytest.raises(hlow.UnsupportedError, match="a reduce applies cannot have side effects"):
        hlow.compile(module_of(program), device="cpu")


def two_loops_that_rotate(count):
    state = f"(s32[], {', '.join(['f32[3]'] * count)})"
    counter = f"p = {state} parameter(0)  i = get-tuple-element(p), index=0  k = s32[] constant(3)"
    parts = " ".join(f"x{i} = get-tuple-element(p), index={i + 1}" for i in range(count))
    rotated = ", ".join(f"x{(i + 1) % count}" for i in range(count))
    return f"""
        more {{ {counter}  ROOT r = compare(i, k), direction=LE }}
        step {{ {counter}  j = add(i, k)  {parts}  ROOT r = tuple(j, {rotated}) }}
        ENTRY main {{
            p = {state} parameter(0)
            once = while(p), condition=more, body=step
            ROOT twice = while(once), condition=more, body=step
        }}"""


def test_planning_is_linear_in_the_width_of_a_loop(monkeypatch):
    looks, real = [], arrays.HloValue

    def counted(*fields):
        looks.append(fields)
        return real(*fields)

    def work(count):
        entry = fused(two_loops_that_rotate(count))
        looks.clear()
        make_plan(entry, lambda _: 0, range(count))
        return len(looks)

    monkeypatch.setattr(arrays, "HloValue", counted)
    assert work(200) < 2.1 * work(100)
