"""The matrix products and solves that XLA:GPU hands to cuBLAS and cuSOLVER."""

from __future__ import annotations

from typing import Any

from hlow.decompositions import linalg
from hlow.decompositions.custom_calls.call import Call, Results, handles
from hlow.decompositions.custom_calls.settings import Settings, activated, scaled, with_workspace
from hlow.errors import ShapeError
from hlow.ir import Node, Op, build, make
from hlow.ir.library_calls import transposed


@handles(r"__cublas\$(gemm|lt\$matmul)")
def _gemm(call: Call, a: Node, b: Node, *addends: Node) -> Results:
    """alpha A B + beta C, then a bias along the result's minor axis, then an activation."""
    settings, result = Settings.of(call, "gemm_backend_config"), call.result(0, 1)
    numbers, wide = settings.get("dot_dimension_numbers", Settings, {}), result.dtype.accumulator
    sides = [f"{side}_{role}" for side in ("lhs", "rhs") for role in ("batch", "contracting")]
    axes: dict[str, Any] = {f"{side}_dims": numbers.axes(f"{side}_dimensions") for side in sides}
    axes["operand_precision"] = _precision(settings.get("precision_config", Settings, {}))
    alpha = complex(settings.get("alpha_real", float), settings.get("alpha_imag", float))
    beta = settings.get("beta", float)
    steps = settings.get("epilogue", str, "DEFAULT").lower().split("_")
    if len(addends) != bool(beta) + ("bias" in steps):
        raise ShapeError(f"beta and the epilogue do not fit {len(addends) + 2} operands")
    total = scaled(make(Op.DOT, a, b, shape=result.with_dtype(wide), **axes), alpha, wide)
    if beta:
        total += scaled(addends[0], beta, wide)
    if "bias" in steps:
        minor = result.layout[0] if result.layout else result.rank - 1
        total += build.broadcast(build.convert(addends[-1], wide), result.dims, [minor])
    activation = next((step for step in steps if step not in ("default", "bias", "aux")), "none")
    results = [activated(activation, total), *[total] * ("aux" in steps)]
    return with_workspace(call, *[build.convert(x, result.dtype) for x in results])


@handles(r"__cublas\$triangularSolve")
def _triangular_solve(call: Call, a: Node, b: Node) -> Results:
    settings = Settings.of(call, "triangular_solve_options")
    flags: dict[str, Any] = {name: settings.get(name, bool) for name in ("left_side", "lower", "unit_diagonal")}
    transpose = settings.get("transpose_a", str, "NO_TRANSPOSE")
    return with_workspace(call, make(Op.TRIANGULAR_SOLVE, a, b, transpose_a=transpose, **flags))


@handles(r"__cusolver\$cholesky")
def _cholesky(call: Call, a: Node) -> Results:
    factor, info = linalg.cholesky_with_info(a, lower=Settings.of(call, "cholesky_options").get("lower", bool))
    return [factor, None, info]


@handles("(cu|hip)solver_syrk_ffi")
def _symmetric_product(call: Call, a: Node, c: Node, alpha: Node, beta: Node) -> Results:
    a = transposed(a) if call.flag("transpose") else a
    batch, last = range(a.shape.rank - 2), (a.shape.rank - 1,)
    axes: dict[str, Any] = {f"{side}_batch_dims": batch for side in ("lhs", "rhs")}
    axes |= {"lhs_contracting_dims": last, "rhs_contracting_dims": last, "operand_precision": ("highest",) * 2}
    return [make(Op.DOT, a, a, shape=c.shape, **axes) * alpha + c * beta]


def _precision(config: Settings) -> tuple[str, ...]:
    is_loose = config.get("algorithm", str, "ALG_UNSET") in ("ALG_UNSET", "ALG_DOT_TF32_TF32_F32")
    return () if is_loose and "HIGHEST" not in config.get("operand_precision", str, "") else ("highest", "highest")
