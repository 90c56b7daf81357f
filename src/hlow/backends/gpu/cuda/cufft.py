"""FFTs, by cuFFT."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hlow.backends.gpu.cuda import api
from hlow.backends.gpu.cuda.device import CudaDevice
from hlow.errors import HlowError
from hlow.indexing.rounding import round_up
from hlow.ir import Dims, Shape
from hlow.ir.dtypes import F32, F64

_TYPES = {F32: ("C2C", "R2C", "C2R"), F64: ("Z2Z", "D2Z", "Z2D")}


class FftPlan:
    """A plan. Call it on the addresses of the operand, the result and the workspace."""

    def __init__(self, device: CudaDevice, kind: str, lengths: Dims, operand: Shape) -> None:
        self.device, self.kind, self.nbytes = device, kind, operand.nbytes
        self.cufft = cufft = api.library("cufft")
        name = _TYPES[operand.dtype][{"RFFT": 1, "IRFFT": 2}.get(kind, 0)]
        self.execute = getattr(cufft, f"exec_{name.lower()}")
        self.plan = cufft.create()
        weakref.finalize(self, _destroy, device, cufft, self.plan).atexit = False
        cufft.set_auto_allocation(self.plan, 0)
        whole, half = list(lengths), [*lengths[:-1], lengths[-1] // 2 + 1]
        given = half if kind == "IRFFT" else whole
        made = half if kind == "RFFT" else whole
        layouts = given, 1, math.prod(given), made, 1, math.prod(made)
        own = cufft.make_plan_many64(self.plan, len(lengths), whole, *layouts, cufft.Type[name], operand.dims[0])
        # An IRFFT overwrites its operand, so it is given a copy, which follows cuFFT's own workspace.
        self.spare_at = round_up(own, api.WORKSPACE_ALIGNMENT)
        self.workspace_bytes = self.spare_at + (self.nbytes if kind == "IRFFT" else 0)

    def __call__(self, addresses: Sequence[int]) -> None:
        source, destination, workspace = addresses
        if self.kind == "IRFFT":
            self.device.copy(workspace + self.spare_at, source, self.nbytes)
            source = workspace + self.spare_at
        self.cufft.set_stream(self.plan, self.device.queue)
        self.cufft.set_work_area(self.plan, workspace)
        self.execute(self.plan, source, destination, *{"FFT": [-1], "IFFT": [1]}.get(self.kind, []))


def _destroy(device: CudaDevice, cufft: Any, plan: int) -> None:
    with suppress(HlowError, cufft.cuFFTError), device.current():  # after a kernel's fault every call fails
        device.wait()
        cufft.destroy(plan)
