"""GEMMs, by cuBLASLt. Its matrices are column-major, so it is asked for the transpose: rhs' lhs'."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hlow.backends.gpu.cuda import api
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.backends.gpu.descriptions import ProblemDescription, View
from hlow.backends.gpu.dialects.thread import ALIGNMENT
from hlow.backends.gpu.runtime.driver import HostArray, LibraryKernel
from hlow.backends.gpu.tuning import AUTOTUNE_ALGORITHMS
from hlow.ir.dtypes import BF16, C64, C128, F16, F32, F64, S8, S32

_DATA_TYPES = {F32: 0, F64: 1, F16: 2, S8: 3, C64: 4, C128: 5, S32: 10, BF16: 14}  # cudaDataType_t
_COMPUTE_TYPES = {F32: "32F", C64: "32F", F64: "64F", C128: "64F", S32: "32I"}
_MOST_BATCHES = 65535  # the heuristics may pass more, which then fail to launch


def algorithms(device: CudaDevice, handle: int, description: ProblemDescription) -> list[LibraryKernel]:
    """cuBLASLt's algorithms, best first."""
    if max(*description.lhs.dims, *description.result.dims) > S32.max or description.result.dims[0] > _MOST_BATCHES:
        return []
    matmul = _Matmul(device, handle, description)
    found = matmul.heuristics()
    usable = [found[i : i + 1] for i in np.flatnonzero(found["state"] == 0)]
    return [LibraryKernel(partial(matmul.run, x), int(x["workspace_size"][0])) for x in usable]


class _Matmul:
    def __init__(self, device: CudaDevice, handle: int, description: ProblemDescription) -> None:
        self.device, self.handle, self.names = device, handle, list(description.arrays)
        self.lt, blas = api.library("cublasLt"), api.library("cublas")
        scale = F32 if description.result.dtype.is_narrow_float else description.result.dtype
        tf32 = "_FAST_TF32" if description.may_use_tf32 else ""
        compute = blas.ComputeType[f"COMPUTE_{_COMPUTE_TYPES[scale]}{tf32}"]
        self.alpha, self.beta = (np.array(x, scale.numpy) for x in (description.alpha, description.beta))
        self.operation = self._create("matmul_desc", compute, _DATA_TYPES[scale])
        self.a, self.b, self.d = map(self._layout, (description.rhs, description.lhs, description.result))
        a, b = (blas.Operation["N" if x.strides[2] == 1 else "T"] for x in (description.rhs, description.lhs))
        parts = filter(None, [description.activation.upper(), "BIAS" if description.has_bias else ""])
        epilogue = self.lt.Epilogue["_".join(parts) or "DEFAULT"]
        self._set("matmul_desc", self.operation, TRANSA=a, TRANSB=b, EPILOGUE=epilogue)
        if description.has_bias:
            self._set("matmul_desc", self.operation, BIAS_POINTER=ALIGNMENT)  # the heuristics look at its alignment

    def _create(self, kind: str, *arguments: int) -> int:
        made = getattr(self.lt, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(self.lt, f"{kind}_destroy"), made).atexit = False
        return int(made)

    def _set(self, kind: str, descriptor: int, **values: int) -> None:
        attributes = getattr(self.lt, f"{kind.title().replace('_', '')}Attribute")
        for name, number in values.items():
            value = np.array(number, getattr(self.lt, f"get_{kind}_attribute_dtype")(attributes[name]))
            getattr(self.lt, f"{kind}_set_attribute")(descriptor, attributes[name], value.ctypes.data, value.nbytes)

    def _layout(self, view: View) -> int:
        major, minor = (1, 2) if view.strides[2] == 1 else (2, 1)
        sizes = view.dims[minor], view.dims[major], view.strides[major]
        layout = self._create("matrix_layout", _DATA_TYPES[view.dtype], *sizes)
        self._set("matrix_layout", layout, BATCH_COUNT=view.dims[0], STRIDED_BATCH_OFFSET=view.strides[0])
        return layout

    def heuristics(self) -> HostArray:
        """Split-K may reduce only in a second pass, at full precision, so that results are deterministic."""
        limits: dict[str, Any] = {f"MIN_ALIGNMENT_{matrix}_BYTES": ALIGNMENT for matrix in "ABCD"}
        mebibytes = 4 if self.device.target.processor == "sm_80" else 32  # as NVIDIA advises
        limits["MAX_WORKSPACE_BYTES"] = mebibytes << 20
        preference = self._create("matmul_preference")
        self._set("matmul_preference", preference, REDUCTION_SCHEME_MASK=self.lt.ReductionScheme.COMPUTE_TYPE, **limits)
        found, count = np.zeros(AUTOTUNE_ALGORITHMS, self.lt.matmul_heuristic_result_dtype), np.zeros((), np.int32)
        problem = self.handle, self.operation, self.a, self.b, self.d, self.d, preference
        self.lt.matmul_algo_get_heuristic(*problem, len(found), found.ctypes.data, count.ctypes.data)
        return found[:count]

    def run(self, algorithm: HostArray, addresses: Sequence[int]) -> None:
        at = dict(zip(self.names, addresses))
        if "bias" in at:
            self._set("matmul_desc", self.operation, BIAS_POINTER=at["bias"])
        operands = self.alpha.ctypes.data, at["rhs"], self.a, at["lhs"], self.b
        total = self.beta.ctypes.data, at.get("side", at["result"]), self.d, at["result"], self.d
        workspace = addresses[-1], int(algorithm["workspace_size"][0])
        how = algorithm["algo"].ctypes.data, *workspace, self.device.queue
        self.lt.matmul(self.handle, self.operation, *operands, *total, *how)
