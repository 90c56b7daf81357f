"""Element types. In XLA: PrimitiveType."""

from __future__ import annotations

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hlow.errors import ShapeError, UnsupportedError
from hlow.ir.enums import quick_members


@quick_members
class DType(Enum):
    """Each row: HLO's name, MLIR's name, the kind, the bits that matter, and NumPy's name.

    Kinds are p (pred), s (signed), u (unsigned), f (float), c (complex) and t (token).
    In memory a type of under 8 bits takes a whole byte, as in ml_dtypes.
    """

    PRED = "pred", "i1", "p", 1, "bool"
    S2 = "s2", "i2", "s", 2, "int2"
    S4 = "s4", "i4", "s", 4, "int4"
    S8 = "s8", "i8", "s", 8, "int8"
    S16 = "s16", "i16", "s", 16, "int16"
    S32 = "s32", "i32", "s", 32, "int32"
    S64 = "s64", "i64", "s", 64, "int64"
    U2 = "u2", "ui2", "u", 2, "uint2"
    U4 = "u4", "ui4", "u", 4, "uint4"
    U8 = "u8", "ui8", "u", 8, "uint8"
    U16 = "u16", "ui16", "u", 16, "uint16"
    U32 = "u32", "ui32", "u", 32, "uint32"
    U64 = "u64", "ui64", "u", 64, "uint64"
    F4E2M1FN = "f4e2m1fn", "f4E2M1FN", "f", 4, "float4_e2m1fn"
    F6E2M3FN = "f6e2m3fn", "f6E2M3FN", "f", 6, "float6_e2m3fn"
    F6E3M2FN = "f6e3m2fn", "f6E3M2FN", "f", 6, "float6_e3m2fn"
    F8E3M4 = "f8e3m4", "f8E3M4", "f", 8, "float8_e3m4"
    F8E4M3 = "f8e4m3", "f8E4M3", "f", 8, "float8_e4m3"
    F8E4M3FN = "f8e4m3fn", "f8E4M3FN", "f", 8, "float8_e4m3fn"
    F8E4M3FNUZ = "f8e4m3fnuz", "f8E4M3FNUZ", "f", 8, "float8_e4m3fnuz"
    F8E4M3B11FNUZ = "f8e4m3b11fnuz", "f8E4M3B11FNUZ", "f", 8, "float8_e4m3b11fnuz"
    F8E5M2 = "f8e5m2", "f8E5M2", "f", 8, "float8_e5m2"
    F8E5M2FNUZ = "f8e5m2fnuz", "f8E5M2FNUZ", "f", 8, "float8_e5m2fnuz"
    F8E8M0FNU = "f8e8m0fnu", "f8E8M0FNU", "f", 8, "float8_e8m0fnu"
    BF16 = "bf16", "bf16", "f", 16, "bfloat16"
    F16 = "f16", "f16", "f", 16, "float16"
    F32 = "f32", "f32", "f", 32, "float32"
    F64 = "f64", "f64", "f", 64, "float64"
    C64 = "c64", "complex<f32>", "c", 64, "complex64"
    C128 = "c128", "complex<f64>", "c", 128, "complex128"
    TOKEN = "token", "!stablehlo.token", "t", 0, "bool"

    def __init__(self, text: str, mlir: str, kind: str, bits: int, numpy: str) -> None:
        self.text, self.mlir, self.kind, self.bits = text, mlir, kind, bits
        self.numpy: np.dtype[Any] = np.dtype(getattr(ml_dtypes, numpy, numpy))
        self.itemsize = (bits + 7) // 8
        self.is_signed = kind == "s"
        self.is_integer = kind in "su"
        self.is_float = kind == "f"
        self.is_complex = kind == "c"
        self.is_narrow_float = kind == "f" and bits < 32

    # Enum's own hash is written in Python, and types are keys in every hot table.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return self.text

    __str__ = __repr__

    @property
    def min(self) -> int:
        """The least integer of this type."""
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @property
    def max(self) -> int:
        """The greatest integer of this type."""
        return (1 << (self.bits - self.is_signed)) - 1

    @property
    def finfo(self) -> Any:
        return ml_dtypes.finfo(self.numpy)  # type: ignore[no-untyped-call]

    @property
    def real(self) -> DType:
        """The type of a complex number's parts; any other type is its own."""
        return {DType.C64: DType.F32, DType.C128: DType.F64}[self] if self.is_complex else self

    @property
    def complex(self) -> DType:
        return DType.C128 if self.real is DType.F64 else DType.C64

    @property
    def accumulator(self) -> DType:
        """The type in which sums of this type are kept."""
        return DType.F32 if self.is_narrow_float else self

    def array_of(self, value: Any) -> NDArray[Any]:
        """Python's numbers as this type. A float may round or overflow, but an integer must be exact."""
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(value, self.numpy, order="C")
        except (ValueError, TypeError, OverflowError) as error:
            raise ShapeError(f"cannot make a constant of {value!r:.80}: {error}") from None
        if self.kind in "psu" and type(value) is float and array != value:
            raise ShapeError(f"cannot make a constant of {value}: it is not {self}")
        return array

    @staticmethod
    def integer(bits: int, *, signed: bool) -> DType:
        return BY_TEXT[f"{'s' if signed else 'u'}{bits}"]

    @staticmethod
    def of(dtype: Any) -> DType:
        """The type that a NumPy dtype stands for."""
        given = np.dtype(dtype)
        try:
            return _BY_NUMPY.get(given) or _BY_NUMPY_NAME[given.newbyteorder("=").name]  # a name is slow to make
        except KeyError:
            raise UnsupportedError(f"hlow has no element type for {given}") from None


BY_TEXT = {dtype.text: dtype for dtype in DType}
BY_MLIR = {dtype.mlir: dtype for dtype in DType if dtype is not DType.TOKEN}
_BY_NUMPY = {dtype.numpy: dtype for dtype in BY_MLIR.values()}
_BY_NUMPY_NAME = {dtype.numpy.name: dtype for dtype in BY_MLIR.values()}

PRED, S8, S16, S32, S64 = DType.PRED, DType.S8, DType.S16, DType.S32, DType.S64
U8, U16, U32, U64 = DType.U8, DType.U16, DType.U32, DType.U64
BF16, F16, F32, F64, C64, C128 = DType.BF16, DType.F16, DType.F32, DType.F64, DType.C64, DType.C128
