"""The GPUs that hlow compiles for, and their hardware limits. In XLA: DeviceDescription."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlow.backends.gpu.tuning import Tuning
from hlow.llvm.target import KIB, Target


@dataclass(frozen=True, kw_only=True)
class Gpu(Target):
    is_gpu: bool = True
    warp_size: int = 32
    multiprocessors: int
    resident_threads: int = 2048  # on one multiprocessor
    shared_bytes: int = 48 * KIB  # that a block may declare
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def wave(self) -> int:
        """How many threads the device runs at once."""
        return self.multiprocessors * self.resident_threads


def describe_nvidia(capability: int, multiprocessors: int, resident_threads: int = 2048) -> Gpu:
    """A GPU of compute capability 8.0 (80) or later. The driver compiles PTX for any newer GPU than it names."""
    return Gpu(
        triple="nvptx64-nvidia-cuda",
        processor="sm_90" if capability >= 90 else "sm_80",
        features=frozenset({"ptx80"}),
        multiprocessors=multiprocessors,
        resident_threads=resident_threads,
    )


SM_80 = describe_nvidia(80, multiprocessors=108)  # A100
SM_90 = describe_nvidia(90, multiprocessors=132)  # H100
GFX942 = Gpu(  # MI300X
    triple="amdgcn-amd-amdhsa", processor="gfx942", warp_size=64, multiprocessors=304, shared_bytes=64 * KIB
)
GPUS = {gpu.processor: gpu for gpu in (SM_80, SM_90, GFX942)}
