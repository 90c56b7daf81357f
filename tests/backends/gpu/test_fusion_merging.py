"""What only a GPU merges, and the nearest programs that it must leave alone."""

import numpy as np
import pytest
from support.gpu_programs import Case, check, code_for, simulator, strategies_in

import hlow
from hlow.backends.gpu.targets import SM_80

START = "x = f32[90,70] parameter(0); zero = f32[] constant(0); "
COLUMNS = "f32[70] reduce({}, zero), dimensions={{0}}, to_apply=add_f32"

APART = {
    "a reduction that needs another's result": f"""s = {COLUMNS.format("x")}
        b = f32[90,70] broadcast(s), dimensions={{1}}; d = f32[90,70] subtract(x, b)
        ROOT t = {COLUMNS.format("d")}""",
    "a loop that needs the reduction": f"""s = {COLUMNS.format("x")}
        b = f32[90,70] broadcast(s), dimensions={{1}}; ROOT d = f32[90,70] subtract(x, b)""",
    "a reduction that reads a loop out of order": f"""y = f32[90,70] multiply(x, x)
        z = f32[90,70] reverse(y), dimensions={{0,1}}; s = {COLUMNS.format("z")}
        ROOT r = (f32[90,70], f32[70]) tuple(y, s)""",
    "slices that cover little": """a = f32[2,70] slice(x), slice={[0:2], [0:70]}
        b = f32[3,70] slice(x), slice={[80:83], [0:70]}; ROOT r = (f32[2,70], f32[3,70]) tuple(a, b)""",
}


@pytest.mark.parametrize("name", APART)
def test_these_stay_two_kernels(name):
    case = Case(START + APART[name], set())
    assert len(strategies_in(code_for(case.text))) == 2
    check(case, simulator(SM_80))


def test_a_loop_that_only_shares_an_input_is_a_side_output():
    case = Case(
        START + f"y = s32[90,70] convert(x); s = {COLUMNS.format('x')}; ROOT r = (s32[90,70], f32[70]) tuple(y, s)",
        set(),
    )
    assert strategies_in(code_for(case.text)) == ["column reduce"]
    check(case, simulator(SM_80))


def test_a_merged_fusion_may_make_the_root_of_a_condition():
    from jax import lax

    def is_low(x):
        return sum([x] * 1600).sum() < 1e7  # too long for one fusion, so its start is a side output

    x = np.ones(500, np.float32)
    module = hlow.lower(lambda x: lax.while_loop(is_low, lambda x: x * 2, x), x)
    (loop,) = (node for node in code_for(module).fused.nodes if "condition" in node.attrs)
    assert loop.attrs["condition"].root.operands[0].attrs["kind"] == "kSideOutputs"
    (result,) = hlow.compile(module, "cuda-sim")(x)
    np.testing.assert_array_equal(result, 16 * x)


def test_reductions_on_either_side_of_a_side_effect_keep_its_order():
    hlow.register_custom_call("count", lambda x: seen.append(x) or x)
    seen, call = [], 'f32[70] custom-call({}), custom_call_target="count", custom_call_has_side_effect=true'
    body = f"""y = f32[90,70] parameter(1); s = {COLUMNS.format("x")}; a = {call.format("s")}
        t = {COLUMNS.format("y")}; b = {call.format("t")}; ROOT r = (f32[70], f32[70]) tuple(b, a)"""
    text, ones = Case(START + body, set()).text, np.ones((90, 70), np.float32)
    assert strategies_in(code_for(text)) == ["horizontal fusion"]
    hlow.compile(text, "cuda-sim")(ones, 2 * ones)
    assert [x[0] for x in seen] == [90, 180]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["softmax", "layer norm"])
def test_what_jax_writes_is_one_kernel(name, dtype):
    import jax
    import jax.numpy as jnp

    def layer_norm(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)

    x = np.random.default_rng(0).normal(size=(3, 11, 768)).astype(dtype)
    module = hlow.lower(jax.nn.softmax if name == "softmax" else layer_norm, x)
    assert strategies_in(code_for(str(module))) == ["row pipeline"]
    got, want = (np.asarray(hlow.compile(module, on)(x)[0], np.float32) for on in ("cuda-sim", "interpreter"))
    np.testing.assert_allclose(got, want, atol=4 * float(jnp.finfo(dtype).eps) * np.abs(want).max())


def test_equal_fusions_share_a_kernel_unless_only_one_works_in_place():
    sums = [
        f"""x{i} = f32[90,70] parameter({2 * i}); b{i} = f32[70] parameter({2 * i + 1})
        s{i} = {COLUMNS.format(f"x{i}")}; y{i} = f32[70] add(s{i}, b{i})"""
        for i in range(3)
    ]
    body = "; ".join(["zero = f32[] constant(0)", *sums, "ROOT r = (f32[70], f32[70], f32[70]) tuple(y0, y1, y2)"])
    text = Case(body.replace("90", "90000"), set()).text  # too long to be grouped
    assert [len(code_for(text, donated=donated).signatures) for donated in ([], [1])] == [2, 4]
