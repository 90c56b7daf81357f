"""What JAX and XLA print today, in each of their forms, against XLA's results."""

import numpy as np
import pytest
from support.texts import interpret

from hlow.errors import ArgumentError, ParseError
from hlow.frontends import load, parse
from hlow.ir import DType, Shape

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


def control_flow(x):
    carry, rows = lax.scan(lambda total, row: (total + row * x[0], total), x[1], x)
    return lax.switch(jnp.argmax(carry) % 3, [jnp.sin, lambda y: y * x, jnp.abs], rows)


def windows(x):
    def pooled(x):
        image = lax.conv_general_dilated(x[None, None], x[None, None, :2, :3], (1, 2), [(1, 0), (2, 2)], (1, 1), (2, 1))
        return lax.reduce_window(image, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 2), "SAME").sum()

    return jax.grad(pooled)(x)


def indexing(x):
    order = jnp.argsort(x, axis=1)
    moved = jnp.take_along_axis(x, order, 1).at[order[0, :3] % 4, 1].add(2.0)
    return (
        lax.top_k(moved, 2),
        lax.pad(x[::-1, 1::2], 0.5, [(1, -1, 1), (0, 0, 0)]),
        lax.dynamic_slice(x, order[0, :2], (2, 2)),
    )


def arithmetic(x):
    rounded = lax.reduce_precision(x, 5, 7)
    return jnp.einsum("ab,cb->ca", x, rounded), jnp.fft.rfft(x), jax.scipy.special.erfc(x), jnp.cumsum(x > 0, axis=1)


def spellings(lowered):
    operation = lowered.compiler_ir("stablehlo").operation
    yield lowered.as_text(debug_info=True)
    yield operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    yield lowered.as_text("hlo", debug_info=True)
    yield lowered.compile().as_text()


def assert_same(results, expected):
    for result, wanted in zip(results, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(result, np.asarray(wanted), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("f", [control_flow, windows, indexing, arithmetic])
def test_every_spelling_gives_the_same_results(f):
    from jaxlib import xla_client

    lowered = jax.jit(f).lower(X)
    expected = lowered.compile()(X)
    for text in spellings(lowered):
        module = parse(text)
        assert module.input_names == ("x",)
        assert any(x.origin and x.origin.source_file == __file__ for c in module.computations() for x in c.nodes)
        assert_same(interpret(module, X), expected)
        as_xla_prints_it = xla_client.hlo.hlo_module_from_text(str(module)).to_string()
        assert parse(as_xla_prints_it, seed=0).entry.result_shape == module.entry.result_shape


def reshaping(x):
    flat = jnp.concatenate([x.reshape(-1), jnp.arange(x.shape[0], dtype=x.dtype)])
    return jnp.pad(flat[1:], x.shape[0]) / x.shape[0], jax.nn.softmax(x @ x.T), x[:, jnp.array([2, 0])]


def looping(x):
    def step(i, y):
        return y + lax.dynamic_slice(x, (0, i), (x.shape[0], 2)) * x.shape[0]

    return lax.cond(
        x[0, 0] > 0, lambda: lax.fori_loop(0, 3, step, x[:, :2]), lambda: jnp.ones((x.shape[0], 2), x.dtype)
    )


def selecting(x):
    return (
        lax.top_k(x.T, x.shape[0] - 1),
        lax.approx_max_k(jnp.concatenate([x, -x]), x.shape[0], reduction_dimension=0),
        lax.approx_min_k(x.T, x.shape[0]),
        jnp.cumsum(x, axis=0),
        jax.random.uniform(jax.random.key(1), x.shape, x.dtype),
    )


def exported(f, sizes="b, 6", **options):
    return jax.export.export(jax.jit(f), **options)(jax.ShapeDtypeStruct(jax.export.symbolic_shape(sizes), X.dtype))


@pytest.mark.parametrize("f", [reshaping, looping, selecting])
def test_symbolic_sizes_follow_the_arguments(f):
    module = parse(exported(f).mlir_module())
    assert str(module.entry.parameter_shapes[0]) == "f32[?,6]"
    for x in (X, X[:3]):
        assert_same(interpret(module.specialize([Shape(DType.F32, x.shape)]), x), jax.jit(f)(x))


def test_arguments_that_break_a_symbolic_shape_are_refused():
    module = parse(exported(jnp.sin, "2*b, 6").mlir_module())
    with pytest.raises(ArgumentError, match="remainder 1"):
        module.specialize([Shape(DType.F32, (3, 6))])
    with pytest.raises(ArgumentError, match=r"must be f32\[\?,6\], not f32\[4,5\]"):
        module.specialize([Shape(DType.F32, (4, 5))])


def test_bytecode_and_serialised_exports(tmp_path):
    def f(x):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    path = tmp_path / "program.bin"
    path.write_bytes(exported(f, "4, 6").mlir_module_serialized)
    assert_same(interpret(load(path), X), np.sin(X))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ParseError, match="cannot read"):
        load(path)
    pytest.importorskip("flatbuffers")
    path.write_bytes(exported(f, platforms=["tpu", "cpu"]).serialize())
    assert_same(interpret(load(path).specialize([Shape(DType.F32, X.shape)]), X), np.sin(X))
