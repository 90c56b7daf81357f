"""The matrix products and convolutions that XLA:GPU hands to cuBLAS and cuDNN. Their settings are JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import Dims, DType, Node, Op, Shape, build, make
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.dtypes import F32
from hlow.recipes import linalg
from hlow.recipes.library_calls.call import Call, Results, handles
from hlow.recipes.routines import transposed

T = TypeVar("T")
GELU_CUBIC = 0.044715  # in the tanh form, which is cuBLASLt's


class _Settings:
    """A protocol buffer's JSON, in which a field that is zero may be missing."""

    def __init__(self, fields: Any) -> None:
        if not isinstance(fields, dict):
            raise ShapeError("backend_config must be a JSON object")
        self.fields = fields

    @staticmethod
    def of(call: Call, section: str) -> _Settings:
        try:
            whole = _Settings(json.loads(call.config or "{}") if isinstance(call.config, str) else None)
        except (ValueError, RecursionError):
            raise ShapeError("backend_config is not JSON") from None
        return _Settings(whole.fields.get(section, whole.fields))

    def get(self, name: str, read: Callable[[Any], T], default: Any = 0) -> T:
        try:
            return read(self.fields.get(name, default))
        except (TypeError, ValueError, OverflowError):
            raise ShapeError(f"{name} in backend_config cannot be {self.fields[name]!r}") from None

    def axes(self, name: str) -> Dims:
        return self.get(name, lambda axes: tuple(map(int, axes)), ())


def _gelu(x: Node) -> Node:
    return x * 0.5 * (make(Op.TANH, (x + x * x * x * GELU_CUBIC) * math.sqrt(2 / math.pi)) + 1)


_ACTIVATIONS: Mapping[str, Callable[[Node], Node]] = {
    "none": lambda x: x,
    "relu": lambda x: x.apply(Op.MAXIMUM, 0),
    "relu6": lambda x: x.apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, 6),
    "elu": lambda x: build.select(x > 0, x, make(Op.EXPONENTIAL_MINUS_ONE, x)),
    "gelu": _gelu,
    "sigmoid": lambda x: make(Op.LOGISTIC, x),
    "silu": lambda x: x * make(Op.LOGISTIC, x),
    "tanh": lambda x: make(Op.TANH, x),
}


def _activated(name: str, x: Node) -> Node:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name} is not supported")
    return _ACTIVATIONS[name](x)


def _scaled(x: Node, factor: complex, dtype: DType) -> Node:
    x = build.convert(x, dtype)
    if factor.imag and not dtype.is_complex:
        raise ShapeError(f"{x.shape} cannot be scaled by {factor}")
    if dtype.is_integer and not (factor.real.is_integer() and dtype.min <= factor.real <= dtype.max):
        raise ShapeError(f"{x.shape} cannot be scaled by {factor.real}")
    return x if factor == 1 else x * (factor if dtype.is_complex else factor.real)


def _precision(config: _Settings) -> tuple[str, ...]:
    is_loose = config.get("algorithm", str, "ALG_UNSET") in ("ALG_UNSET", "ALG_DOT_TF32_TF32_F32")
    return () if is_loose and "HIGHEST" not in config.get("operand_precision", str, "") else ("highest", "highest")


def _with_workspace(call: Call, *results: Node) -> Results:
    return [*results, None] if len(call.results) > len(results) else results


@handles(r"__cublas\$(gemm|lt\$matmul)")
def _gemm(call: Call, a: Node, b: Node, *addends: Node) -> Results:
    """alpha A B + beta C, then a bias along the result's minor axis, then an activation."""
    settings, result = _Settings.of(call, "gemm_backend_config"), call.result(0, 1)
    numbers, wide = settings.get("dot_dimension_numbers", _Settings, {}), result.dtype.accumulator
    sides = [f"{side}_{role}" for side in ("lhs", "rhs") for role in ("batch", "contracting")]
    axes: dict[str, Any] = {f"{side}_dims": numbers.axes(f"{side}_dimensions") for side in sides}
    axes["operand_precision"] = _precision(settings.get("precision_config", _Settings, {}))
    alpha = complex(settings.get("alpha_real", float), settings.get("alpha_imag", float))
    beta = settings.get("beta", float)
    steps = settings.get("epilogue", str, "DEFAULT").lower().split("_")
    if len(addends) != bool(beta) + ("bias" in steps):
        raise ShapeError(f"beta and the epilogue do not fit {len(addends) + 2} operands")
    total = _scaled(make(Op.DOT, a, b, shape=result.with_dtype(wide), **axes), alpha, wide)
    if beta:
        total += _scaled(addends[0], beta, wide)
    if "bias" in steps:
        minor = result.layout[0] if result.layout else result.rank - 1
        total += build.broadcast(build.convert(addends[-1], wide), result.dims, [minor])
    activation = next((step for step in steps if step not in ("default", "bias", "aux")), "none")
    results = [_activated(activation, total), *[total] * ("aux" in steps)]
    return _with_workspace(call, *[build.convert(x, result.dtype) for x in results])


@handles(r"__cublas\$triangularSolve")
def _triangular_solve(call: Call, a: Node, b: Node) -> Results:
    settings = _Settings.of(call, "triangular_solve_options")
    flags: dict[str, Any] = {name: settings.get(name, bool) for name in ("left_side", "lower", "unit_diagonal")}
    transpose = settings.get("transpose_a", str, "NO_TRANSPOSE")
    return _with_workspace(call, make(Op.TRIANGULAR_SOLVE, a, b, transpose_a=transpose, **flags))


@handles(r"__cusolver\$cholesky")
def _cholesky(call: Call, a: Node) -> Results:
    factor, info = linalg.cholesky_with_info(a, lower=_Settings.of(call, "cholesky_options").get("lower", bool))
    return [factor, None, info]


@handles("(cu|hip)solver_syrk_ffi")
def _symmetric_product(call: Call, a: Node, c: Node, alpha: Node, beta: Node) -> Results:
    a = transposed(a) if call.flag("transpose") else a
    batch, last = range(a.shape.rank - 2), (a.shape.rank - 1,)
    axes: dict[str, Any] = {f"{side}_batch_dims": batch for side in ("lhs", "rhs")}
    axes |= {"lhs_contracting_dims": last, "rhs_contracting_dims": last, "operand_precision": ("highest",) * 2}
    return [make(Op.DOT, a, a, shape=c.shape, **axes) * alpha + c * beta]


@handles(r"__cudnn\$conv(Forward|BiasActivationForward|BackwardInput|BackwardFilter)")
def _convolution(call: Call, x: Node, y: Node, bias: Node | None = None, side_input: Node | None = None) -> Results:
    """The window and the labels are always those of the forward convolution."""
    settings, result = _Settings.of(call, "cudnn_conv_backend_config"), call.result(0)
    window, axes, groups = (call.node.attrs[name] for name in ("window", "dim_labels", "feature_group_count"))
    if axes is None or {x.shape.rank, y.shape.rank, result.rank, len(axes.input_spatial) + 2} != {len(window) + 2}:
        raise ShapeError("dim_labels and window must cover each axis once")
    wide = F32 if result.dtype.is_integer else result.dtype.accumulator
    kind = next((name for name in _GRADIENTS if call.target.endswith(name)), "")
    total = _GRADIENTS.get(kind, _forward)(x, y, result.with_dtype(wide), window, axes, groups)
    total = _scaled(total, settings.get("conv_result_scale", float, 1), wide)
    if side_input is not None:
        total += _scaled(side_input, settings.get("side_input_scale", float), wide)
    if bias is not None:
        total += build.broadcast(build.convert(bias, wide), result.dims, [axes.output_feature])
    activation = settings.get("activation_mode", str, "kNone").removeprefix("k").lower()
    if activation == "leakyrelu":
        total = build.select(total > 0, total, total * settings.get("leakyrelu_alpha", float))
    else:
        total = _activated({"0": "none", "2": "relu"}.get(activation, activation), total)
    total = make(Op.ROUND_NEAREST_EVEN, total) if result.dtype.is_integer else total
    return _with_workspace(call, build.convert(total, result.dtype))


def _forward(
    x: Node,
    kernel: Node,
    result: Shape,
    window: Sequence[WindowAxis],
    axes: ConvAxes,
    groups: int,
    kind: str = "feature",
) -> Node:
    counts: dict[str, Any] = {f"{kind}_group_count": groups}
    x, kernel = (build.convert(each, result.dtype) if each.dtype.is_integer else each for each in (x, kernel))
    return make(Op.CONVOLUTION, x, kernel, shape=result, window=tuple(window), dim_labels=axes, **counts)


def _input_gradient(
    dy: Node, kernel: Node, result: Shape, window: Sequence[WindowAxis], axes: ConvAxes, groups: int
) -> Node:
    inputs, outputs = (kernel.dims[d] for d in (axes.kernel_input, axes.kernel_output))
    if groups < 1 or outputs % groups:
        raise ShapeError(f"feature_group_count must divide the output features of {kernel.shape}")
    # Each group's features change roles.
    spatial = tuple(kernel.dims[d] for d in axes.kernel_spatial)
    kernel = build.transpose(kernel, (axes.kernel_input, axes.kernel_output, *axes.kernel_spatial))
    kernel = build.reshape(kernel, (inputs, groups, outputs // groups, *spatial))
    kernel = build.transpose(kernel, (1, 0, *range(2, kernel.shape.rank)))
    kernel = build.reshape(kernel, (groups * inputs, outputs // groups, *spatial))
    back = []
    for w, x_axis, y_axis in zip(window, axes.input_spatial, axes.output_spatial):
        low = (w.size - 1) * w.window_dilation - w.low
        high = _spread(result.dims[x_axis], w.base_dilation) + w.low - _spread(dy.dims[y_axis], w.stride)
        back.append(WindowAxis(w.size, w.base_dilation, low, high, w.stride, w.window_dilation, not w.reversed))
    labels = ConvAxes(*axes[6:], 1, 0, tuple(range(2, result.rank)), *axes[:3])
    return _forward(dy, kernel, result, back, labels, groups)


def _kernel_gradient(
    x: Node, dy: Node, result: Shape, window: Sequence[WindowAxis], axes: ConvAxes, groups: int
) -> Node:
    back = []
    for w, x_axis, y_axis in zip(window, axes.input_spatial, axes.output_spatial):
        reach = (w.size - 1) * w.window_dilation + _spread(dy.dims[y_axis], w.stride)
        high = reach - w.low - _spread(x.dims[x_axis], w.base_dilation)
        back.append(WindowAxis(dy.dims[y_axis], w.window_dilation, w.low, high, w.base_dilation, w.stride))
    labels = ConvAxes(axes.input_feature, axes.input_batch, axes.input_spatial, *axes[6:], *axes[3:6])
    gradient = _forward(x, dy, result, back, labels, groups, "batch")
    return make(Op.REVERSE, gradient, dimensions=[d for d, w in zip(axes.kernel_spatial, window) if w.reversed])


def _spread(count: int, step: int) -> int:
    return (count - 1) * step + 1


_GRADIENTS: Mapping[str, Callable[..., Node]] = {"BackwardInput": _input_gradient, "BackwardFilter": _kernel_gradient}
