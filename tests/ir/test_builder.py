import re
import textwrap

import numpy as np
import pytest
from support.texts import interpret

import hlow

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


@pytest.fixture
def b():
    return hlow.Builder()


def test_the_docstring_s_example():
    names = {"hlow": hlow}
    exec(textwrap.dedent(hlow.Builder.__doc__.split("\n\n")[1]), names)
    expected = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    np.testing.assert_allclose(hlow.compile(names["module"], device="interpreter")(x=X)[0], expected, rtol=1e-5)


def test_shapes_and_types_are_inferred_where_they_can_be(b):
    x = b.parameter(np.float32, (4, 8))
    gram = b.dot(x, x, lhs_contracting_dims=[1], rhs_contracting_dims=[1], dtype="f64")
    image = b.reshape(x, dims=(1, 4, 8))
    sums = b.convolution(image, np.ones((2, 8, 1), np.float32), window=[(2, 2)], dim_labels="b0f_0io->b0f")
    module = b.build(
        gram, sums, signs=b.convert(b.select(x > 0, 1, -x), dtype="s8"), part=b.slice(x, slice=[(1, 2), (0, 8, 3)])
    )
    assert module.output_names == ("", "", "signs", "part")
    wide = X.astype(np.float64)
    expected = wide @ wide.T, X.reshape(1, 2, 1, 16).sum(3), np.where(X > 0, 1, -X).astype(np.int8), X[1:2, ::3]
    for result, wanted in zip(interpret(module, X), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, strict=True)


def test_functions_become_computations(b):
    def step(state):
        count, total = (b.get_tuple_element(state, index=i) for i in range(2))
        return count + 1, total + b.dynamic_slice(total, 0, count, dynamic_slice_sizes=(4, 8))

    x = b.parameter("f32", (4, 8))
    state = b.while_((np.int32(0), x), condition=lambda state: b.get_tuple_element(state, index=0) < 3, body=step)
    grown = b.get_tuple_element(state, index=1)
    chosen = b.conditional(np.int32(1), x, grown, branch_computations=[b.abs, b.negate])
    (result,) = interpret(b.build(b.sort(chosen, dimensions=[1], to_apply=lambda p, q: p > q)), X)
    np.testing.assert_array_equal(result, -np.sort(8 * X))


def test_each_op_gives_its_function_the_right_parameters(b):
    x = b.parameter("f32", (4, 8))
    row = b.constant(np.zeros(8), "f32")
    sums = b.scan(x, row, dimensions=[0], num_carries=np.int64(1), to_apply=lambda y, total: (y + total, y + total))
    squares = b.map(x, x, to_apply=b.multiply)
    everywhere = b.all_reduce(x, replica_groups=[[0]], to_apply=b.add)
    called = b.call(x, to_apply=hlow.parse("x = f32[4,8] parameter(0) y = negate(x)"))
    results = interpret(b.build(sums, squares, everywhere, called), X)
    for result, wanted in zip(results, (X.cumsum(0), X.sum(0), X * X, X, -X), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-5, strict=True)


def test_a_custom_calls_layouts_and_aliases(b):
    shape = b.shape("f32", (4, 8))
    attrs = {"operand_layout_constraints": [shape], "output_to_operand_aliasing": [([0], 0, [])]}
    call = b.custom_call(b.parameter("f32", (4, 8)), shape=(shape,), custom_call_target="f", **attrs)
    assert "constraints={f32[4,8]{1,0}}, output_to_operand_aliasing={{0}: (0, {})}" in str(b.build(call))


def test_ops_are_listed_as_methods(b):
    assert "while_" in dir(b) and not hasattr(b, "host_call")


def test_effects_are_kept(b):
    b.outfeed(b.parameter("s32"), b.after_all())
    run = hlow.compile(b.build(), device="interpreter")
    assert run(np.int32(7)) == () and run.outfeed.get() == 7


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda b, x: b.parameter("f33"), "not an element type"),
        (lambda b, x: b.parameter("f32", (-1,)), "whole numbers"),
        (lambda b, x: b.parameter("f32", name="x"), "already a parameter"),
        (lambda b, x: b.constant([[1], [2, 3]]), "cannot make a constant"),
        (lambda b, x: b.reshape(x), "shape must be given"),
        (lambda b, x: b.reshape(x, shape=(32,)), "use dims="),
        (lambda b, x: b.transpose(x, dimensions="ab"), "dimensions cannot be 'ab'"),
        (lambda b, x: b.transpose(x, dimensions=[1, 0], axes=1), "no attribute axes"),
        (lambda b, x: b.dot(x, x, lhs_contracting_dims=[0], rhs_contracting_dims=[1]), "same sizes"),
        (lambda b, x: b.call(x, to_apply=lambda y: x + y), "a value from outside"),
        (lambda b, x: b.convert(x, dtype="s32") * 0.5, "cannot make a constant of 0.5"),
        (lambda b, x: b.multiply(b.convert(x, dtype="s32"), 0.5), "cannot make a constant of 0.5"),
        (lambda b, x: b.convert(x, dtype="u8") + 300, "cannot make a constant of 300"),
        (lambda b, x: b.conditional(np.int32(0), x, branch_computations=b.abs), "must be a list"),
        (lambda b, x: b.conditional(np.int32(0), x, branch_computations=[b.abs, b.abs]), "each of 2 branches"),
        (lambda b, x: b.slice(x, slice=[(0,), (0,)]), "slice cannot be"),
        (lambda b, x: b.scan(x, dimensions=[0], num_carries="1", to_apply=b.abs), "num_carries cannot be"),
        (lambda b, x: b.convolution(x, x, dim_labels="bb_io->bf"), "dim_labels cannot be"),
        (lambda b, x: b.custom_call(x, output_to_operand_aliasing=[0]), "aliasing cannot be"),
        (lambda b, x: b.call(x, to_apply=3), "must be a function"),
    ],
)
def test_mistake(b, mistake, message):
    with pytest.raises(hlow.HlowError, match=re.escape(message)):
        mistake(b, b.parameter("f32", (4, 8), name="x"))
