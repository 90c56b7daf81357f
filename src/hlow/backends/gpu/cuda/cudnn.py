"""Convolutions, by cuDNN's graph interface."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from hlow.backends.gpu.cuda import api
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.backends.gpu.descriptions import ProblemDescription, ProblemKind
from hlow.backends.gpu.runtime.driver import LibraryKernel
from hlow.backends.gpu.tuning import CONVOLUTION_WORKSPACE_BYTES
from hlow.ir.dtypes import BF16, F16, F32, F64

_DATA_TYPES = {F16: "HALF", BF16: "BFLOAT16", F32: "FLOAT", F64: "DOUBLE"}
_METHODS = {
    ProblemKind.FORWARD: "conv_fprop",
    ProblemKind.INPUT_GRADIENT: "conv_dgrad",
    ProblemKind.FILTER_GRADIENT: "conv_wgrad",
}
# The last two propagate a NaN to results that do not depend on it.
_BARRED = ("NONDETERMINISTIC", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "WINOGRAD")


def algorithms(device: CudaDevice, handle: Any, description: ProblemDescription) -> Iterator[LibraryKernel]:
    """cuDNN's execution plans, best first. Each is built only when it is asked for."""
    if description.alpha != 1 or description.beta not in (0, 1) or description.activation == "gelu":
        return
    cudnn = api.library("cudnn")
    graph, tensors = _graph(handle, description)
    try:
        _plan(graph, description)
    except cudnn.cudnnGraphNotSupportedError:
        return

    def run(plan: int, addresses: Sequence[int]) -> None:
        cudnn.set_stream(handle, device.queue)
        graph.execute_plan_at_index(dict(zip(tensors, addresses)), addresses[-1], plan, handle)

    for plan in range(graph.get_execution_plan_count()):
        try:
            graph.build_plan_at_index(plan)
        except (cudnn.cudnnGraphNotSupportedError, NotImplementedError, ImportError, ValueError):
            continue  # it is refused, or barred
        yield LibraryKernel(partial(run, plan), graph.get_workspace_size_plan_at_index(plan))


def _plan(graph: Any, description: ProblemDescription) -> None:
    cudnn = api.library("cudnn")
    graph.validate()
    graph.build_operation_graph()
    # The engines of last resort are slower than a good one and a kernel for the epilogue.
    is_fused = description.beta or description.has_bias or description.activation
    graph.create_execution_plans([cudnn.heur_mode.A] if is_fused else [cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    needs_full_f32 = description.lhs.dtype is F32 and not description.may_use_tf32
    barred = [*_BARRED, "TENSOR_CORE"] if needs_full_f32 else _BARRED
    graph.deselect_numeric_notes([getattr(cudnn.numerical_note, name) for name in barred])
    graph.deselect_workspace_greater_than(CONVOLUTION_WORKSPACE_BYTES)
    if is_fused and not description.is_tuned:
        graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])  # each is a run of a C++ compiler


def _graph(handle: Any, description: ProblemDescription) -> tuple[Any, list[Any]]:
    """The graph, and its tensors in the order of the description's arrays."""
    cudnn = api.library("cudnn")
    types = {dtype: getattr(cudnn.data_type, name) for dtype, name in _DATA_TYPES.items()}
    *operands, (_, result) = description.arrays.items()
    wide = types[F64 if result.dtype is F64 else F32]
    graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, handle=handle)
    tensors = [
        graph.tensor(dim=list(x.dims), stride=list(x.strides), data_type=types[x.dtype], name=name)
        for name, x in operands
    ]
    window = dict(zip(("pre_padding", "post_padding", "stride", "dilation"), map(list, zip(*description.window))))
    total = getattr(graph, _METHODS[description.kind])(*tensors[:2], **window)
    total.set_dim(list(result.dims)).set_stride(list(result.strides))  # a gradient's size cannot be inferred
    for addend in tensors[2:]:
        total = graph.add(total, addend)
    if description.activation:
        total = graph.relu(total)
    total.set_output(True).set_data_type(types[result.dtype])
    return graph, [*tensors, total.set_dim(list(result.dims)).set_stride(list(result.strides))]
