"""How far rounding alone can move a program's results, by Monte Carlo arithmetic.

The interpreter runs the program with a random error in each instruction that a device may round in its own way, of the
size that docs/numerics.md allows it. Cancellation then magnifies those errors as it does a device's.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from hlow.analysis.dynamic_shapes import has_dynamic_shapes
from hlow.backends.compilation import Compilation
from hlow.errors import ExecutionError
from hlow.interpreter import prepare
from hlow.interpreter.evaluator import Function
from hlow.ir import DType, Module, Node, Op, TupleShape
from hlow.ir.trees import Array, flatten, unflatten
from hlow.options import Options
from hlow.runtime.host import Host

_RESULT_ULPS = 4  # a function's 3, and the interpreter's own
_TERM_ULPS = 64  # a sum in another order is the exact sum of terms that are each a little off
_MOST_CALLS = 10_000  # of one instruction with errors, so that a loop which runs until it converges still ends

_SUMS = frozenset({Op.DOT, Op.RAGGED_DOT, Op.CONVOLUTION, Op.FFT, Op.CHOLESKY, Op.TRIANGULAR_SOLVE, Op.LIBRARY_CALL})
_BATCH_NORMS = frozenset({Op.BATCH_NORM_INFERENCE, Op.BATCH_NORM_TRAINING, Op.BATCH_NORM_GRAD})
_REDUCTIONS = frozenset({Op.REDUCE, Op.REDUCE_WINDOW, Op.CUMULATIVE, Op.SCATTER, Op.SELECT_AND_SCATTER})
_DECOMPOSED_IF_COMPLEX = frozenset({Op.DIVIDE, Op.SQRT, Op.ABS, Op.SIGN})


def run_with_errors(
    module: Module, arguments: Sequence[Array], seed: int | None, deadline: float = math.inf
) -> list[Array]:
    """With no `seed`, it adds no errors. It gives up once `time.monotonic` passes the `deadline`."""
    host = Host("interpreter")
    host.infeed.close()  # nothing here would ever feed it
    compilation = Compilation(module, Options(), host)
    entry = compilation.normal_form if has_dynamic_shapes(module) else module.entry
    if dynamic := compilation.dynamic:
        arguments = dynamic.pad_arguments(arguments, [f"arg{i}" for i in range(len(arguments))])
    random = np.random.default_rng(seed)

    def wrapper(node: Node, function: Function) -> Function:
        return partial(_unless_late, deadline, function if seed is None else _with_errors(random, node, function))

    function = prepare(entry, host, wrapper)
    results = flatten(function(*unflatten(TupleShape(entry.parameter_shapes), arguments)))
    return list(dynamic.crop_results(results)) if dynamic else results


def _unless_late(deadline: float, function: Function, *operands: Any) -> Any:
    if time.monotonic() > deadline:
        raise ExecutionError("it takes too long")
    return function(*operands)


def _with_errors(random: np.random.Generator, node: Node, function: Function) -> Function:
    is_sum, calls = _is_sum(node), count()
    if not is_sum and not _is_inexact(node):
        return function

    def inexact(*operands: Any) -> Any:
        if next(calls) >= _MOST_CALLS:
            return function(*operands)
        if is_sum:  # narrow terms stay as they are, since they are summed in f32
            operands = tuple(_moved(random, x, _TERM_ULPS, 0) for x in operands)
        return _moved(random, function(*operands), _RESULT_ULPS, 1)

    return inexact


def _is_sum(node: Node) -> bool:
    if node.op in _REDUCTIONS:  # a maximum is the same in any order
        inner = (each for callee in node.callees for each in callee.nodes)
        return any(each.op in (Op.ADD, Op.MULTIPLY) and each.dtype.real.is_float for each in inner)
    return node.op in _SUMS or node.op in _BATCH_NORMS


def _is_inexact(node: Node) -> bool:
    if node.op is Op.MULTIPLY:  # it may join its sum, as an FMA
        return not node.dtype.is_narrow_float
    return not node.op.row.exact or (node.op in _DECOMPOSED_IF_COMPLEX and node.operands[0].dtype.is_complex)


def _moved(random: np.random.Generator, x: Any, ulps: int, narrow_ulps: int) -> Any:
    """Floats off by up to that many ULP. Zeros, infinities and NaN are neither moved nor made."""
    if isinstance(x, tuple):
        return tuple(_moved(random, each, ulps, narrow_ulps) for each in x)
    dtype = DType.of(x.dtype)
    if not dtype.real.is_float:
        return x
    wide, info = np.asarray(x, np.complex128 if dtype.is_complex else np.float64), dtype.real.finfo
    noise: Any = random.uniform(-1, 1, wide.shape)
    if dtype.is_complex:
        noise = noise + 1j * random.uniform(-1, 1, wide.shape)
    ulp = np.maximum(np.abs(wide) * float(info.eps), float(info.smallest_subnormal))
    moved = np.asarray(wide + noise * ulp * (narrow_ulps if dtype.is_narrow_float else ulps)).astype(x.dtype)
    return np.where(np.isfinite(moved) & (moved != 0) & (wide != 0), moved, x)
