"""The NVPTX dialect: thread ids, barriers, shuffles and ballots as `llvm.nvvm` intrinsics."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.backends.gpu.dialects.thread import Thread
from hlow.ir import DType
from hlow.ir.dtypes import BF16, F16, U32
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

_ALL_LANES = "i32 -1"


class NvidiaThread(Thread):
    atomic_scope = 'syncscope("device")'
    flushes_atomic_sums = True

    def barrier(self) -> None:
        self.k.do(self.k.call_text("void", "@llvm.nvvm.barrier.cta.sync.aligned.all", "i32 0"))

    def warp_barrier(self) -> None:
        self.k.do(self.k.call_text("void", "@llvm.nvvm.bar.warp.sync", _ALL_LANES))

    def ballot(self, vote: Value) -> Value:
        return self.k.here(U32, 1, self.k.call_text("i32", "@llvm.nvvm.vote.ballot.sync", _ALL_LANES, vote))

    def has_atomic_add(self, dtype: DType) -> bool:
        return super().has_atomic_add(dtype) or dtype is F16 or (dtype is BF16 and self.k.target.processor == "sm_90")

    def finish(self) -> None:
        self.k.finish(prefix="ptx_kernel", attributes=f'convergent "nvvm.reqntid"="{self.threads}"')

    def _id(self, of: str, axis: str, count: int) -> Value:
        return self._register(f"@llvm.nvvm.read.ptx.sreg.{'tid' if of == 'thread' else 'ctaid'}.{axis}", count)

    def _shuffle(self, word: Value, distance: int) -> Value:
        way, last_lane = ("down", 31) if distance > 0 else ("up", 0)
        arguments = _ALL_LANES, word, f"i32 {abs(distance)}", f"i32 {last_lane}"
        return self.k.here(U32, 1, self.k.call_text("i32", f"@llvm.nvvm.shfl.sync.{way}.i32", *arguments))

    def _printf(self, template: bytes, values: Sequence[Value]) -> None:
        arguments = Pointer.stack(self.k, 8 * max(len(values), 1), align=8)
        for i, value in enumerate(values):
            arguments.at(8 * i).store(value)
        self.k.do(self.k.call_text("i32", "@vprintf", Pointer.table(self.k, template), arguments))
