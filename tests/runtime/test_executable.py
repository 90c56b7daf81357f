import functools
import math
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from support.processes import run_script

import hlow

SCALE = """
func.func @main(%x: tensor<2x3xf32> loc("x"), %by: tensor<f32> loc("by")) -> (tensor<2x3xf32>, tensor<2x3xf32>) {
  %b = stablehlo.broadcast_in_dim %by, dims = [] : (tensor<f32>) -> tensor<2x3xf32>
  %y = stablehlo.multiply %x, %b : tensor<2x3xf32>
  return %y, %x : tensor<2x3xf32>, tensor<2x3xf32>
}"""
SHIFT = """ENTRY e {
  a = s64[6] parameter(0)
  b = s64[6] parameter(1)
  r = s64[6] reverse(b), dimensions={0}
  ROOT y = s64[6] add(a, r)
}"""
X, TWO = np.arange(6, dtype=np.float32).reshape(2, 3), np.array(2, np.float32)

compiled = functools.cache(hlow.compile)


@pytest.fixture(params=["cpu", "interpreter"])
def device(request):
    return request.param


class WithArray:
    def __array__(self, dtype=None, copy=None):
        return X


class WithDLPack:
    __dlpack__, __dlpack_device__ = X.__dlpack__, X.__dlpack_device__


def misaligned():
    x = np.zeros(X.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(X.shape)
    x[...] = X
    return x


@pytest.mark.parametrize(
    "x",
    [X, np.asfortranarray(X), X[::-1].copy()[::-1], X.astype(">f4"), misaligned(), WithArray(), WithDLPack()],
    ids=["plain", "fortran", "reversed", "big-endian", "misaligned", "array", "dlpack"],
)
def test_any_array_will_do(device, x):
    scaled, same = compiled(SCALE, device)(x, TWO)
    assert type(scaled) is np.ndarray and scaled.dtype == np.float32
    assert (scaled.tolist(), same.tolist()) == ((X * 2).tolist(), X.tolist())
    assert not np.shares_memory(same, X) and same.flags.writeable


def test_arguments_go_by_position_or_by_name(device):
    run = compiled(SCALE, device)
    assert [(x.name, x.dtype, x.shape) for x in run.inputs] == [("x", np.float32, (2, 3)), ("by", np.float32, ())]
    assert [x.name for x in run.outputs] == ["out0", "out1"]
    for results in run(by=TWO, x=X), run(X, by=2.0), run(X, 2), run(X, np.float32(2)):
        np.testing.assert_array_equal(results[0], X * 2)


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ([X.T, TWO], {}, r"argument x must be float32\[2,3\], not float32\[3,2\]"),
        ([X.T.copy(), TWO], {}, r"argument x must be float32\[2,3\], not float32\[3,2\]"),
        ([X[None], TWO], {}, r"argument x must be float32\[2,3\], not float32\[1,2,3\]"),
        ([X.view(np.int32), TWO], {}, r"argument x must be float32\[2,3\], not int32\[2,3\]"),
        ([X, np.float64(2)], {}, r"argument by must be float32\[\], not float64\[\]"),
        ([X, 1j], {}, r"argument by must be float32\[\], not complex128"),
        ([X, 10**400], {}, "argument by .* cannot hold"),
        ([X, 1e39], {}, "argument by .* cannot hold"),
        ([X, None], {}, "argument by must be an array, not NoneType"),
        ([np.ma.masked_less(X, 1), TWO], {}, "argument x is a masked array"),
        ([X], {}, "argument by is missing"),
        ([X, TWO, TWO], {}, r"takes 2 arguments \(x, by\), but was given 3"),
        ([X, TWO], {"x": X}, "argument x was given both"),
        ([X], {"y": X}, "there is no argument 'y'"),
    ],
)
def test_a_wrong_argument_is_named(device, args, kwargs, message):
    with pytest.raises(hlow.ArgumentError, match=message):
        compiled(SCALE, device)(*args, **kwargs)


@pytest.mark.parametrize(
    "dtype, held, too_large",
    [
        ("f16", [65519, -65519.9, math.inf, math.nan], [65520, -7e4]),
        ("f32", [3.4028235e38], [3.4028236e38]),
        ("f64", [sys.float_info.max, 10**308], [10**309]),
        ("f8e4m3fn", [463.0], [465]),
        ("c64", [1e38 + 1e38j], [1e39j]),
        ("s8", [-128, 127], [128]),
    ],
)
def test_a_python_number_must_round_into_its_type(dtype, held, too_large):
    run = hlow.compile(f"x = {dtype}[] parameter(0)", "interpreter")
    for number in held:
        np.testing.assert_allclose(complex(run(number)[0]), complex(number), rtol=0.04)
    for number in too_large:
        with pytest.raises(hlow.ArgumentError, match="cannot hold"):
            run(number)


def test_tuples_flatten_and_tokens_vanish(device):
    text = """ENTRY e {
      p = (bf16[2], (token[], c64[1]), s8[0]) parameter(0)
      ROOT y = ((bf16[2], (token[], c64[1]), s8[0])) tuple(p)
    }"""
    given = np.array([1, 2], ml_dtypes.bfloat16), np.array([1 + 2j], np.complex64), np.zeros(0, np.int8)
    results = hlow.compile(text, device)(*given)
    assert [(x.dtype, x.tolist()) for x in results] == [(x.dtype, x.tolist()) for x in given]


def test_a_donated_argument_holds_the_result():
    a, b = np.arange(6), np.arange(6) * 10
    (y,) = compiled(SHIFT, donate=0)(a, b)
    assert y.tolist() == [50, 41, 32, 23, 14, 5] and np.shares_memory(y, a)
    assert b.tolist() == [0, 10, 20, 30, 40, 50]


def test_a_donated_argument_that_is_shared_or_read_only_is_left_alone():
    run, both = compiled(SHIFT, donate=0), np.arange(8)
    assert run(both[:6], both[:6])[0].tolist() == [5] * 6
    assert run(both[2:], both[:6])[0].tolist() == [7] * 6
    both.flags.writeable = False
    assert run(both[:6], np.arange(6))[0].tolist() == [5] * 6
    assert both.tolist() == list(range(8))


def test_bounded_sizes_come_from_the_arguments(device):
    run = hlow.compile("ENTRY e { x = f32[<=4] parameter(0)\n ROOT y = f32[<=4] negate(x) }", device)
    assert run(X[1])[0].tolist() == [-3, -4, -5]
    with pytest.raises(hlow.ArgumentError, match=r"float32\[<=4\], not float32\[6\]"):
        run(X.ravel())


def test_symbolic_sizes_are_compiled_as_they_come(device):
    text = """func.func @main(%x: tensor<?x3xf32>) -> tensor<?x3xf32> {
      %y = stablehlo.negate %x : tensor<?x3xf32>
      return %y : tensor<?x3xf32>
    }"""
    run = hlow.compile(text, device)
    for x in X, X[:1], X:
        np.testing.assert_array_equal(run(x)[0], -x)
    with pytest.raises(hlow.ArgumentError, match=r"float32\[\?,3\], not float32\[3,2\]"):
        run(X.T)


def test_feeds_belong_to_the_executable(device):
    text = """ENTRY e {
      t = token[] after-all()
      i = (f32[3], token[]) infeed(t)
      x = f32[3] get-tuple-element(i), index=0
      y = f32[3] negate(x)
      ROOT o = token[] outfeed(y, t), outfeed_shape=f32[3]
    }"""
    run = hlow.compile(text, device)
    run.infeed.put(X[1])
    assert run() == ()
    assert run.outfeed.get().tolist() == [-3, -4, -5]


@pytest.mark.parametrize("raised, seen", [(ValueError, hlow.ExecutionError), (KeyboardInterrupt, KeyboardInterrupt)])
def test_an_exception_in_a_custom_call_reaches_the_caller(device, raised, seen):
    def target(x):
        if x > 0:
            raise raised("too large")
        return x

    hlow.register_custom_call("picky", target)
    text = 'ENTRY e { x = f32[] parameter(0)\n ROOT y = f32[] custom-call(x), custom_call_target="picky" }'
    run = hlow.compile(text, device)
    with pytest.raises(seen, match="too large"):
        run(TWO)
    assert run(-1.0) == (-1,)
    hlow.register_custom_call("picky", None)


def test_calls_keep_no_references_and_an_executable_is_freed_at_once():
    run = hlow.compile(SCALE)
    watched = X, TWO, X.dtype
    before = [sys.getrefcount(x) for x in watched], sys.getallocatedblocks()
    for _ in range(10_000):
        run(X, TWO)
    assert [sys.getrefcount(x) for x in watched] == before[0]
    assert sys.getallocatedblocks() < before[1] + 100
    host = weakref.ref(run.infeed)
    del run
    assert host() is None


def test_a_program_may_be_a_path(tmp_path):
    path = tmp_path / "scale.mlir"
    path.write_text(SCALE)
    assert hlow.compile(path, "interpreter")(X, TWO)[0][1, 2] == 10
    with pytest.raises(hlow.ArgumentError, match="pass it as a Path"):
        hlow.compile(str(path))


@pytest.mark.parametrize(
    "program, keywords, error, message",
    [
        (SCALE, {"device": "tpu"}, hlow.DeviceError, "no device 'tpu'"),
        (SCALE, {"device": "cpu:1"}, hlow.DeviceError, "no device 'cpu:1'"),
        (SCALE, {"donate": "y"}, hlow.ArgumentError, "no argument 'y'"),
        (SCALE, {"donate": [2]}, hlow.ArgumentError, "no argument 2"),
        (SCALE, {"thread": 2}, hlow.ArgumentError, "no option thread"),
        (len, {}, hlow.ArgumentError, "hlow.lower"),
    ],
)
def test_a_wrong_request_is_refused(program, keywords, error, message):
    with pytest.raises(error, match=message):
        hlow.compile(program, **keywords)


def test_the_environment_chooses_the_device(monkeypatch):
    assert {"cpu", "interpreter"} <= set(hlow.devices())
    monkeypatch.setenv("HLOW_DEVICE", "interpreter")
    assert (hlow.compile(SCALE).device, hlow.compile(SCALE, "cpu").device) == ("interpreter", "cpu")
    monkeypatch.setenv("HLOW_DEVICE", "abacus")
    with pytest.raises(hlow.DeviceError, match="HLOW_DEVICE"):
        hlow.compile(SCALE)


def test_device_put_gives_a_plain_copy():
    for x in X, X.T.astype(">f4"):
        placed = hlow.device_put(x, "cpu")
        assert placed.flags.c_contiguous and placed.dtype == np.float32 and not np.shares_memory(placed, x)
        np.testing.assert_array_equal(placed, x)


def test_heavy_libraries_are_imported_on_first_use():
    script = f"""
        import sys, numpy as np, hlow
        hlow.compile({SHIFT!r}, "interpreter")(np.arange(6), np.arange(6))
        print([name for name in ("llvmlite", "jax", "scipy", "rich", "typer") if name in sys.modules])
    """
    assert run_script(script) == "[]\n"
