"""Fixed processors, so that a test of the emitted code sees the same on every host."""

import pytest

from hlow.llvm.processors import named_target

_PROCESSORS = ["x86-64", "x86-64-v3", "x86-64-v4", "neoverse-n1"]  # vectors of 16, 32, 64 and 16 bytes

for_each_target = pytest.mark.parametrize("target", [named_target(cpu) for cpu in _PROCESSORS], ids=_PROCESSORS)
