"""The GEMMs and solves that XLA:GPU hands to cuBLAS and cuSOLVER."""

from __future__ import annotations

from typing import Any

from hlow.decompositions import linalg
from hlow.decompositions.custom_calls.backend_config import BackendConfig
from hlow.decompositions.custom_calls.epilogues import activated, scaled, with_workspace
from hlow.decompositions.custom_calls.registry import CustomCall, Results, handles
from hlow.errors import ShapeError
from hlow.ir import Node, Op, build, make
from hlow.ir.library_calls import transposed

# XLA's enums, in the order of their numbers.
_EPILOGUES = "DEFAULT BIAS RELU BIAS_RELU GELU GELU_AUX BIAS_GELU BIAS_GELU_AUX SILU BIAS_SILU"
_TRANSPOSES = "TRANSPOSE_INVALID NO_TRANSPOSE TRANSPOSE ADJOINT"
_PRECISIONS = "DEFAULT HIGH HIGHEST"
_ALGORITHMS = """
    ALG_UNSET ALG_DOT_ANY_F8_ANY_F8_F32 ALG_DOT_ANY_F8_ANY_F8_F32_FAST_ACCUM ALG_DOT_F16_F16_F16 ALG_DOT_F16_F16_F32
    ALG_DOT_BF16_BF16_BF16 ALG_DOT_BF16_BF16_F32 ALG_DOT_BF16_BF16_F32_X3 ALG_DOT_BF16_BF16_F32_X6 ALG_DOT_TF32_TF32_F32
    ALG_DOT_TF32_TF32_F32_X3 ALG_DOT_F32_F32_F32 ALG_DOT_F64_F64_F64 ALG_DOT_BF16_BF16_F32_X9
"""


@handles(r"__cublas\$(gemm|lt\$matmul)")
def _gemm(call: CustomCall, a: Node, b: Node, *addends: Node) -> Results:
    """alpha A B + beta C, then a bias along the result's minor axis, then an activation."""
    config, result = call.config.unwrapped("gemm_backend_config"), call.result(0, 1)
    config.ignore("selected_algorithm", "autotune_workspace_size", "grad_x", "grad_y")
    config.ignore("batch_size", "lhs_stride", "rhs_stride")  # the shapes say the same
    numbers, wide = config.section("dot_dimension_numbers"), result.dtype.accumulator
    sides = [f"{side}_{role}" for side in ("lhs", "rhs") for role in ("batch", "contracting")]
    axes: dict[str, Any] = {f"{side}_dims": numbers.axes(f"{side}_dimensions") for side in sides}
    axes["operand_precision"] = _precision(config.section("precision_config"))
    alpha = complex(config.number("alpha_real"), config.number("alpha_imag"))
    beta = config.number("beta")
    epilogue = config.enum("epilogue", _EPILOGUES.split()).lower().split("_")
    if len(addends) != sum([beta != 0, "bias" in epilogue]):
        raise ShapeError(f"beta and the epilogue do not fit {len(addends) + 2} operands")
    total = scaled(make(Op.DOT, a, b, shape=result.with_dtype(wide), **axes), alpha, wide)
    if beta:
        total += scaled(addends[0], beta, wide)
    if "bias" in epilogue:
        minor = result.layout[0] if result.layout else result.rank - 1
        total += build.broadcast(build.convert(addends[-1], wide), result.dims, [minor])
    activation = next((part for part in epilogue if part not in ("default", "bias", "aux")), "none")
    output = activated(activation, total)
    results = [output, total] if "aux" in epilogue else [output]
    return with_workspace(call, *[build.convert(x, result.dtype) for x in results])


@handles(r"__cublas\$triangularSolve")
def _triangular_solve(call: CustomCall, a: Node, b: Node) -> Results:
    config = call.config.unwrapped("triangular_solve_options")
    flags: dict[str, Any] = {name: config.flag(name, False) for name in ("left_side", "lower", "unit_diagonal")}
    transpose = config.enum("transpose_a", _TRANSPOSES.split()).replace("TRANSPOSE_INVALID", "NO_TRANSPOSE")
    return with_workspace(call, make(Op.TRIANGULAR_SOLVE, a, b, transpose_a=transpose, **flags))


@handles(r"__cusolver\$cholesky")
def _cholesky(call: CustomCall, a: Node) -> Results:
    lower = call.config.unwrapped("cholesky_options").flag("lower", False)
    factor, info = linalg.cholesky_with_info(a, lower=lower)
    return [factor, None, info]


@handles("(cu|hip)solver_syrk_ffi")
def _syrk(call: CustomCall, a: Node, c: Node, alpha: Node, beta: Node) -> Results:
    a = transposed(a) if call.config.flag("transpose") else a
    batch, last = range(a.shape.rank - 2), (a.shape.rank - 1,)
    axes: dict[str, Any] = {f"{side}_batch_dims": batch for side in ("lhs", "rhs")}
    axes |= {"lhs_contracting_dims": last, "rhs_contracting_dims": last, "operand_precision": ("highest",) * 2}
    return [make(Op.DOT, a, a, shape=c.shape, **axes) * alpha + c * beta]


def _precision(config: BackendConfig) -> tuple[str, ...]:
    is_loose = config.enum("algorithm", _ALGORITHMS.split()) in ("ALG_UNSET", "ALG_DOT_TF32_TF32_F32")
    is_highest = "HIGHEST" in config.enums("operand_precision", _PRECISIONS.split())
    return () if is_loose and not is_highest else ("highest", "highest")
