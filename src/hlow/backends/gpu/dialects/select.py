"""Which dialect a target speaks."""

from hlow.backends.gpu.dialects.amdgpu import AmdThread
from hlow.backends.gpu.dialects.nvptx import NvidiaThread
from hlow.backends.gpu.dialects.thread import Thread
from hlow.llvm.target import Target


def dialect_of(target: Target) -> type[Thread]:
    return AmdThread if target.triple.startswith("amdgcn") else NvidiaThread
