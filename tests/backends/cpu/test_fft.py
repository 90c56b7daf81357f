import numpy as np
import pytest
from support.lowering import as_memory, expanded
from support.matrices import assert_close, normal, run_traced

from hlow.backends.gpu.passes.expanders import GPU_EXPANDERS
from hlow.interpreter import evaluate
from hlow.ir import Op, Shape, build, make
from hlow.ir.dtypes import C64, F32
from hlow.llvm.target import Target
from hlow.passes.expanders import expand
from hlow.passes.expanders.split_complex import split_complex

KINDS = ["FFT", "IFFT", "RFFT", "IRFFT"]


def case(kind, dims, rank, real=np.float32):
    lengths = dims[-rank:]
    dims = (*dims[:-1], dims[-1] // 2 + 1) if kind == "IRFFT" else dims
    x = normal(real if kind == "RFFT" else np.result_type(real, 1j), *dims)
    wide = x.astype(np.result_type(x, np.float64))
    want = getattr(np.fft, f"{kind.lower()}n")(wide, lengths, range(-rank, 0))
    return lambda x: [make(Op.FFT, x, fft_type=kind, fft_length=lengths)], x, want


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dims", "rank", "real"),
    [
        ((1,), 1, np.float32),
        ((3, 2), 1, np.float64),
        ((19, 64), 1, np.float32),
        ((5, 210), 1, np.float64),  # each unrolled radix
        ((2, 11 * 13), 1, np.float32),  # radices that loop
        ((3, 2 * 131), 1, np.float64),  # Bluestein
        ((2, 36 * 131), 1, np.float32),  # on the large factor alone
        ((6000,), 1, np.float32),  # the four-step algorithm
        ((525,), 1, np.float64),  # on half of an odd number of reals
        ((9, 131, 137), 2, np.float64),  # Bluestein in the kernel
        ((401,), 1, np.float64),  # and where that would leave lanes empty
        ((2, 12, 18), 2, np.float32),
        ((4, 5, 6), 3, np.float64),
        ((17, 18, 45), 3, np.float64),  # in slabs and then strips, with columns left over
    ],
)
def test_transforms_match_numpy(kind, dims, rank, real):
    function, x, want = case(kind, dims, rank, real)
    assert_close(run_traced(function, x), [want], ulps=8)


@pytest.mark.parametrize("dims", [(3, 12), (2, 6, 10)])
def test_transforms_inside_a_program_take_the_parts_apart(dims):
    function, x, want = case("IFFT", dims, len(dims) - 1)
    assert_close(run_traced(lambda x: [(y := function(-x)[0]), -y], x), [-want, want], ulps=8)


def test_a_nan_stays_in_its_own_transform():
    function, x, want = case("RFFT", (11, 16), 1)
    x[4, 3] = np.nan
    (got,) = run_traced(function, x)
    assert np.isnan(got[4]).all()
    assert_close([np.delete(got, 4, 0)], [np.delete(want, 4, 0)], ulps=8)


def test_threads_share_the_work_and_change_no_bit():
    function, x, want = case("RFFT", (3, 100, 128), 2)
    one, many = (run_traced(function, x, threads=threads) for threads in (1, 3))
    assert_close(one, [want], ulps=8)
    np.testing.assert_array_equal(one, many)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_gpu", [False, True])
def test_the_interpreter_runs_the_library_calls(kind, is_gpu):
    function, x, want = case(kind, (2, 3, 6, 10), 2)
    target = Target(triple="", processor="", vector_bytes=32)
    entry = build.trace("main", [Shape(F32 if kind == "RFFT" else C64, x.shape)], function)
    entry = expand(entry, GPU_EXPANDERS) if is_gpu else expanded(entry, target)
    assert Op.FFT not in {node.op for node in entry.nodes}
    assert_close(evaluate(entry, [x]), [want], ulps=8)
    assert_close(evaluate(split_complex(entry), [as_memory(x)]), [as_memory(want)], ulps=8)
