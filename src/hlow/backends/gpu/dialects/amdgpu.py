"""The AMDGPU dialect: thread ids, barriers, shuffles and ballots as `llvm.amdgcn` intrinsics."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.backends.gpu.dialects.thread import Thread
from hlow.codegen.indices import value_of
from hlow.ir.dtypes import S32, U32, U64
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value


class AmdThread(Thread):
    atomic_scope = 'syncscope("agent")'
    atomic_notes = ", !amdgpu.no.fine.grained.memory !{}"  # without it, a float add is a compare-and-swap loop

    def barrier(self) -> None:
        self._fenced("workgroup", "@llvm.amdgcn.s.barrier")

    def warp_barrier(self) -> None:
        self._fenced("wavefront", "@llvm.amdgcn.wave.barrier")

    def _fenced(self, scope: str, barrier: str) -> None:
        self.k.do(f'fence syncscope("{scope}") release')
        self.k.do(self.k.call_text("void", barrier))
        self.k.do(f'fence syncscope("{scope}") acquire')

    def ballot(self, vote: Value) -> Value:
        return self.k.here(U64, 1, self.k.call_text("i64", "@llvm.amdgcn.ballot.i64", vote))

    def finish(self) -> None:
        bounds = f'"amdgpu-flat-work-group-size"="{self.threads},{self.threads}"'
        self.k.finish(prefix="amdgpu_kernel", attributes=f"convergent {bounds}")

    def _id(self, of: str, axis: str, count: int) -> Value:
        return self._register(f"@llvm.amdgcn.{'workitem' if of == 'thread' else 'workgroup'}.id.{axis}", count)

    def _shuffle(self, word: Value, distance: int) -> Value:
        byte = value_of(self.k, (self.id + distance) % self.warp_size * 4, S32)
        return self.k.here(U32, 1, self.k.call_text("i32", "@llvm.amdgcn.ds.bpermute", byte, word))

    def _printf(self, template: bytes, values: Sequence[Value]) -> None:
        """LLVM turns this call into writes to a buffer, which ROCm's device library provides."""
        self.k.unit.globals["@printf"] = "declare i32 @printf(ptr, ...)"
        self.k.do(self.k.call_text("i32 (ptr, ...)", "@printf", Pointer.table(self.k, template), *values))
