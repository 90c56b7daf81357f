import jax
import ml_dtypes
import numpy as np
import pytest
from jax.extend.backend import get_backend, get_compile_options
from support.lowering import run_lowered

from hlow.errors import UnsupportedError
from hlow.ir import DType, Op, Shape, TupleShape, build, make


def generate_with_xla(state, dims, dtype, algorithm):
    key, bits = f"tensor<{state.size}xui64>", f"tensor<{''.join(f'{n}x' for n in dims)}ui{np.iinfo(dtype).bits}>"
    text = f"""func.func @main(%s: {key}) -> ({key}, {bits}) {{
      %new, %bits = stablehlo.rng_bit_generator %s, algorithm = {algorithm[4:].upper()} : ({key}) -> ({key}, {bits})
      return %new, %bits : {key}, {bits}
    }}"""
    backend = get_backend("cpu")
    executable = backend.compile_and_load(text, backend.devices()[:1], get_compile_options(1, 1))
    with jax.enable_x64(True):
        return executable.execute([jax.device_put(state, backend.devices()[0])])


def generate(state, dims, dtype, algorithm):
    result = Shape(DType.of(dtype), dims)
    return run_lowered(
        lambda s: make(Op.RNG_BIT_GENERATOR, s, shape=TupleShape((s.type, result)), algorithm=algorithm), state
    )


@pytest.mark.parametrize(
    ("algorithm", "words", "dtype", "dims"),
    [
        ("rng_default", 2, np.uint32, (7,)),
        ("rng_philox", 2, np.uint64, (3, 5)),
        ("rng_philox", 3, np.uint32, (3, 6)),
        ("rng_philox", 3, np.uint64, ()),
        ("rng_philox", 2, np.uint8, (9,)),
        ("rng_three_fry", 2, np.uint32, ()),
        ("rng_three_fry", 2, np.uint32, (3, 4, 2)),
        ("rng_three_fry", 2, np.uint16, (3, 5, 5)),
        ("rng_three_fry", 2, np.uint64, (2, 3)),
        ("rng_three_fry", 2, np.uint32, (3, 0)),
    ],
)
def test_streams_are_xlas(algorithm, words, dtype, dims):
    state = np.uint64([0x0123456789ABCDEF, 2**64 - 2, 77][:words])  # the counter carries
    wanted = generate_with_xla(state, dims, dtype, algorithm)
    for got, want in zip(generate(state, dims, dtype, algorithm), wanted, strict=True):
        np.testing.assert_array_equal(got, np.asarray(want), strict=True)


def test_other_types_are_the_same_bits():
    state = np.uint64([5, 6])
    new, bits = generate(state, (5,), np.uint32, "rng_philox")
    other, floats = generate(state.view(np.uint32), (5,), np.float32, "rng_philox")
    assert (other.tobytes(), floats.tobytes()) == (new.tobytes(), bits.tobytes())


def test_a_state_of_another_size_is_refused():
    with pytest.raises(UnsupportedError, match=r"128 or 192 bits, not u64\[1\]"):
        generate(np.uint64([1]), (2,), np.uint32, "rng_philox")


def draw_twice(distribution, a, b, dtype):
    def function(a, b):
        return build.tuple_of(
            make(Op.RNG, a, b, shape=a.shape.with_dims([8000]), distribution=distribution) for _ in "12"
        )

    first, second = run_lowered(function, np.array(a, dtype), np.array(b, dtype))
    assert (first != second).mean() > 0.4
    return first.astype(np.float64)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, ml_dtypes.bfloat16, np.float32, np.float64])
def test_uniform_numbers_fill_a_half_open_range(dtype):
    x = draw_twice("rng_uniform", -4, 4, dtype)
    assert x.min() >= -4 and x.max() < 4
    np.testing.assert_allclose(np.bincount(np.floor(x + 4).astype(int)), [1000] * 8, rtol=0.12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_normal_numbers(dtype):
    x = draw_twice("rng_normal", 3, 2, dtype)
    np.testing.assert_allclose([x.mean(), x.std(), (abs(x - 3) < 2).mean()], [3, 2, 0.683], rtol=0.03)


def test_uniform_preds_take_both_values():
    assert draw_twice("rng_uniform", False, True, np.bool_).mean() == pytest.approx(0.5, abs=0.02)
