"""What a kernel may ask of a GPU, and how NVPTX and AMDGPU spell it."""

from hlow.backends.gpu.dialects.amdgpu import AmdThread
from hlow.backends.gpu.dialects.nvptx import NvidiaThread
from hlow.backends.gpu.dialects.thread import ALIGNMENT, PARAMETER_BYTES, Thread
from hlow.llvm.target import Target

__all__ = ["ALIGNMENT", "PARAMETER_BYTES", "Thread", "dialect_of"]


def dialect_of(target: Target) -> type[Thread]:
    return AmdThread if target.triple.startswith("amdgcn") else NvidiaThread
