"""Shape inference for ops that work element by element."""

from __future__ import annotations

from collections.abc import Callable

from hlow.errors import ShapeError
from hlow.ir.dtypes import F32, F64, PRED
from hlow.ir.shape_inference import checks
from hlow.ir.shape_inference.checks import Callee, as_array
from hlow.ir.shapes import AnyShape, Shape


def same_shape(kinds: str) -> Callable[..., Shape]:
    """The rule of an op whose operands and result are alike, with elements of these kinds."""

    def rule(x: Shape, *others: Shape) -> Shape:
        checks.kind(x, kinds)
        checks.same(x, *others)
        return x.with_dtype(x.dtype)

    return rule


def real_valued(kinds: str) -> Callable[..., Shape]:
    def rule(x: Shape) -> Shape:
        checks.kind(x, kinds)
        return x.with_dtype(x.dtype.real)

    return rule


def is_finite(x: Shape) -> Shape:
    checks.kind(x, "f")
    return x.with_dtype(PRED)


def compare(x: Shape, y: Shape, *, direction: str, type: str) -> Shape:
    checks.same(x, y)
    return x.with_dtype(PRED)


def complex_pair(real: Shape, imaginary: Shape) -> Shape:
    checks.same(real, imaginary)
    if real.dtype not in (F32, F64):
        raise ShapeError(f"a complex number's parts must be f32 or f64, not {real}")
    return real.with_dtype(real.dtype.complex)


def select(which: Shape, x: Shape, y: Shape) -> Shape:
    checks.kind(which, "p")
    checks.same(x, y)
    if which.rank:
        checks.same_dims(which, x)
    return x.with_dtype(x.dtype)


def clamp(low: Shape, x: Shape, high: Shape) -> Shape:
    for bound in (low, high):
        if bound not in (x, Shape(x.dtype)):
            raise ShapeError(f"a bound must be {x} or {Shape(x.dtype)}, not {bound}")
    return x.with_dtype(x.dtype)


def convert(x: Shape, *, result: AnyShape) -> Shape:
    return x.with_dtype(as_array(result).dtype)


def stochastic_convert(x: Shape, random: Shape, *, result: AnyShape) -> Shape:
    checks.kind(x, "f")
    checks.same_dims(x, random)
    if random.dtype.kind != "u" or random.dtype.bits != x.dtype.bits:
        raise ShapeError(f"the random bits must be unsigned and as wide as {x}, not {random}")
    return convert(x, result=result)


def bitcast_convert(x: Shape, *, result: AnyShape) -> Shape:
    dtype = as_array(result).dtype
    narrow, wide = sorted((x.dtype.bits, dtype.bits))
    if wide % narrow:
        raise ShapeError(f"the bits of {x.dtype} do not divide evenly into those of {dtype}")
    if narrow == wide:
        return x.with_dtype(dtype)
    if dtype.bits == narrow:
        return Shape(dtype, (*x.dims, wide // narrow))
    if x.dims[-1:] != (wide // narrow,):
        raise ShapeError(f"the last axis of {x} must have size {wide // narrow} to make {dtype}")
    return Shape(dtype, x.dims[:-1])


def reduce_precision(x: Shape, *, exponent_bits: int, mantissa_bits: int) -> Shape:
    checks.kind(x, "f")
    if exponent_bits < 1 or mantissa_bits < 0:
        raise ShapeError("exponent_bits must be at least 1 and mantissa_bits at least 0", attr="exponent_bits")
    return x.with_dtype(x.dtype)


def mapped(x: Shape, *others: Shape, to_apply: Callee, dimensions: tuple[int, ...]) -> Shape:
    checks.same_dims(x, *others)
    element = as_array(to_apply.result_shape, f"the result of {to_apply.name}")
    checks.call(to_apply, [Shape(each.dtype) for each in (x, *others)], Shape(element.dtype), "to_apply")
    return x.with_dtype(element.dtype)
