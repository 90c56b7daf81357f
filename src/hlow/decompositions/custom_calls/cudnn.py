"""The convolutions that XLA:GPU hands to cuDNN."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from hlow.decompositions.custom_calls.epilogues import activated, scaled, with_workspace
from hlow.decompositions.custom_calls.registry import CustomCall, Results, handles
from hlow.errors import ShapeError, UnsupportedError
from hlow.ir import Node, Op, Shape, build, make
from hlow.ir.attributes import ConvAxes, WindowAxis
from hlow.ir.dtypes import F32

_ACTIVATIONS = "kNone kSigmoid kRelu kRelu6 kReluX kTanh kBandPass kElu kLeakyRelu kGeluExact"


@handles(r"__cudnn\$conv(Forward|BiasActivationForward|BackwardInput|BackwardFilter)")
def _convolution(
    call: CustomCall, x: Node, y: Node, bias: Node | None = None, side_input: Node | None = None
) -> Results:
    config, result = call.config.unwrapped("cudnn_conv_backend_config"), call.result(0)
    config.ignore("algorithm", "tensor_ops_enabled", "leakyrelu_alpha")
    wide = F32 if result.dtype.is_integer else result.dtype.accumulator
    conv = _Convolution(call.node.attrs, result.with_dtype(wide), x, y)
    gradients = {"Input": conv.input_gradient, "Filter": conv.kernel_gradient}
    total = gradients.get(call.target.rpartition("Backward")[2], conv.forward)(x, y)
    total = scaled(total, config.number("conv_result_scale", 1), wide)
    if side_input is not None:
        total += scaled(side_input, config.number("side_input_scale"), wide)
    if bias is not None:
        total += build.broadcast(build.convert(bias, wide), result.dims, [conv.axes.output_feature])
    activation = config.enum("activation_mode", _ACTIVATIONS.split()).removeprefix("k").lower()
    if activation == "leakyrelu":
        total = build.select(total > 0, total, total * config.number("leakyrelu_alpha"))
    else:
        total = activated(activation, total)
    total = make(Op.ROUND_NEAREST_EVEN, total) if result.dtype.is_integer else total
    return with_workspace(call, build.convert(total, result.dtype))


class _Convolution:
    """A call's window and labels are always those of the forward convolution."""

    def __init__(self, attrs: Mapping[str, Any], result: Shape, *operands: Node) -> None:
        self.window: Sequence[WindowAxis] = attrs["window"]
        self.axes: ConvAxes = attrs["dim_labels"]
        self.groups, self.precision, self.result = attrs["feature_group_count"], attrs["operand_precision"], result
        if attrs["batch_group_count"] != 1:
            raise UnsupportedError("a batch_group_count is not supported")
        ranks = {result.rank - 2, len(self.window), *[x.shape.rank - 2 for x in operands]}
        if attrs["dim_labels"] is None or ranks != {len(self.axes.input_spatial)}:
            raise ShapeError("dim_labels and window must cover each axis once")

    def forward(self, x: Node, kernel: Node) -> Node:
        return self._convolved(x, kernel, self.window, self.axes, feature_group_count=self.groups)

    def input_gradient(self, dy: Node, kernel: Node) -> Node:
        axes, back = self.axes, []
        for w, x_axis, y_axis in zip(self.window, axes.input_spatial, axes.output_spatial):
            low = (w.size - 1) * w.window_dilation - w.low
            high = _dilated(self.result.dims[x_axis], w.base_dilation) + w.low - _dilated(dy.dims[y_axis], w.stride)
            back.append(WindowAxis(w.size, w.base_dilation, low, high, w.stride, w.window_dilation, not w.reversed))
        labels = ConvAxes(*axes[6:], 1, 0, tuple(range(2, self.result.rank)), *axes[:3])
        return self._convolved(dy, self._regrouped(kernel), back, labels, feature_group_count=self.groups)

    def kernel_gradient(self, x: Node, dy: Node) -> Node:
        axes, back = self.axes, []
        for w, x_axis, y_axis in zip(self.window, axes.input_spatial, axes.output_spatial):
            reach = (w.size - 1) * w.window_dilation + _dilated(dy.dims[y_axis], w.stride)
            high = reach - w.low - _dilated(x.dims[x_axis], w.base_dilation)
            back.append(WindowAxis(dy.dims[y_axis], w.window_dilation, w.low, high, w.base_dilation, w.stride))
        labels = ConvAxes(axes.input_feature, axes.input_batch, axes.input_spatial, *axes[6:], *axes[3:6])
        gradient = self._convolved(x, dy, back, labels, batch_group_count=self.groups)
        flipped = [d for d, w in zip(axes.kernel_spatial, self.window) if w.reversed]
        return make(Op.REVERSE, gradient, dimensions=flipped)

    def _regrouped(self, kernel: Node) -> Node:
        """Each group's features change roles, giving [outputs, inputs, taps...]."""
        axes, groups = self.axes, self.groups
        kernel = build.transpose(kernel, (axes.kernel_input, axes.kernel_output, *axes.kernel_spatial))
        inputs, outputs, *taps = kernel.dims
        if groups < 1 or outputs % groups:
            raise ShapeError(f"feature_group_count must divide the kernel's {outputs} output features")
        kernel = build.reshape(kernel, (inputs, groups, outputs // groups, *taps))
        kernel = build.transpose(kernel, (1, 0, *range(2, kernel.shape.rank)))
        return build.reshape(kernel, (groups * inputs, outputs // groups, *taps))

    def _convolved(self, x: Node, y: Node, window: Sequence[WindowAxis], labels: ConvAxes, **more: Any) -> Node:
        x, y = (build.convert(each, self.result.dtype) if each.dtype.is_integer else each for each in (x, y))
        more |= {"window": tuple(window), "dim_labels": labels, "operand_precision": self.precision}
        return make(Op.CONVOLUTION, x, y, shape=self.result, **more)


def _dilated(count: int, dilation: int) -> int:
    return (count - 1) * dilation + 1
