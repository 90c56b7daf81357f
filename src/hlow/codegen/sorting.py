"""Sort keys as unsigned integers, which compare in one instruction, and which a radix sort can split into digits."""

from __future__ import annotations

from hlow.codegen.elementwise import order_key
from hlow.codegen.integers import unsigned
from hlow.ir.dtypes import PRED, DType
from hlow.llvm.values import Value


def sortable(key: Value, is_descending: bool) -> Value:
    """An unsigned number that rises in the wanted order."""
    key = order_key(key)
    key = key if key.dtype is PRED else unsigned(key ^ key.dtype.min)
    return ~key if is_descending else key


def sortable_bits(dtype: DType) -> int:
    """How many bits that number has. `order_key` widens the smallest floats."""
    return 32 if dtype.is_float and dtype.bits < 16 else dtype.bits
