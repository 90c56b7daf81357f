"""Run functions of emitted values over arrays, with nothing but the code generator and the linker."""

import ctypes
import platform

import numpy as np
import pytest

from hlow.ir import DType
from hlow.ir.dtypes import S64
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.linker import link
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for an older x86")


def emit_map(target, function, dtypes, lanes):
    """LLVM text for `map(addresses, count)`, and the type of each result that `function` lists."""
    k = Kernel(Unit(target), "map")
    addresses = Pointer.parameter(k, readonly=True)
    with k.loop(0, k.parameter(S64), lanes) as i:
        results = function(*[addresses.load_pointer(n).at(i, t).load(t, lanes) for n, t in enumerate(dtypes)])
        for n, result in enumerate(results, len(dtypes)):
            addresses.load_pointer(n).at(i, result.dtype).store(result.splat(lanes))
    k.finish(prefix="")
    return k.unit.text(), [result.dtype for result in results]


def compiled(function, dtypes, lanes=8, cpu=""):
    """`function`, which lists its results, as a function of arrays."""
    target = host_target(cpu)
    text, result_types = emit_map(target, function, dtypes, lanes)
    library = link(text, target, ["map"])

    def run(*arrays):
        count = len(arrays[0])
        padded = -(-count // lanes) * lanes
        inputs = [np.ascontiguousarray(x) if padded == count else np.resize(x, padded) for x in arrays]
        outputs = [np.empty(padded, dtype.numpy) for dtype in result_types]
        addresses = np.array([x.ctypes.data for x in inputs + outputs])
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address("map"))(addresses.ctypes.data, padded)
        return [x[:count] for x in outputs]

    return run


def mapped(function, *arrays, lanes=8, cpu=""):
    return compiled(function, [DType.of(x.dtype) for x in arrays], lanes, cpu)(*arrays)


def from_bits(bits, dtype):
    return np.asarray(bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def assert_identical(actual, expected, *inputs, what=""):
    """Bit for bit, but that any NaN will do for another."""
    assert actual.dtype == expected.dtype, what
    unsigned = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        wrong = (actual.view(unsigned) != expected.view(unsigned)) & ~((actual != actual) & (expected != expected))
    assert not wrong.any(), (
        f"{what}: {[x[wrong][:5] for x in inputs]} gave {actual[wrong][:5]}, not {expected[wrong][:5]}"
    )


def edge_values(dtype):
    if not dtype.is_float:
        small = [0, 1, -1, 2, -2, 3, 7, dtype.bits - 1, dtype.bits, dtype.bits + 1, dtype.max // 2 + 1]
        numbers = {
            n for n in [*small, dtype.min, dtype.min + 1, dtype.max - 1, dtype.max] if dtype.min <= n <= dtype.max
        }
        return np.array(sorted(numbers), dtype.numpy)
    info = dtype.finfo
    sizes = [0, 0.5, 0.5 - float(info.eps) / 4, 1, 1.5, 2, 2.5, 3, 1 / float(info.eps) + 1, 2**31, 2**32, 2**63, 2**64]
    sizes = np.float64([*sizes, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan])
    with np.errstate(all="ignore"):
        return np.concatenate([sizes, -sizes]).astype(dtype.numpy)


def samples(dtype, count=2000, seed=0):
    """Every value of a type of up to 16 bits. Of a wider one: its edges, any bits, and moderate numbers."""
    if dtype.bits <= 16:
        return from_bits(np.arange(1 << dtype.bits), dtype)
    rng = np.random.default_rng(seed)
    bits = from_bits(rng.integers(0, 1 << dtype.bits, count, np.uint64), dtype)
    if dtype.is_float:
        moderate = rng.uniform(-1, 1, count) * 2 ** rng.uniform(-8, 24, count), rng.uniform(-4, 4, count)
    else:
        moderate = (bits >> rng.integers(0, dtype.bits, count).astype(dtype.numpy),)
    return np.concatenate([edge_values(dtype), bits, *moderate], dtype=dtype.numpy, casting="unsafe")


def operands(dtype, arity, count=2000):
    """Samples for an op: every combination of edge values, and then random ones."""
    if arity == 1:
        return [samples(dtype, count)]
    rng, grids = np.random.default_rng(1), np.meshgrid(*[edge_values(dtype)] * arity)
    return [np.concatenate([grid.ravel(), rng.choice(samples(dtype, count), count)]) for grid in grids]
