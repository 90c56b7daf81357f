"""The simulator's dialect: a GPU thread as a coroutine on the host."""

from __future__ import annotations

from collections.abc import Sequence

from hlow.backends.gpu.dialects.thread import GpuPointer, Thread
from hlow.backends.gpu.simulator.checks import AccessKind
from hlow.backends.gpu.simulator.state import State
from hlow.ir import DType
from hlow.ir.dtypes import S32, S64, U32
from hlow.llvm.builder import Kernel
from hlow.llvm.pointers import Pointer
from hlow.llvm.values import Value

_COROUTINE_INTRINSICS = {
    "@llvm.coro.id": "declare token @llvm.coro.id(i32, ptr, ptr, ptr)",
    "@llvm.coro.size.i64": "declare i64 @llvm.coro.size.i64()",
    "@llvm.coro.begin": "declare ptr @llvm.coro.begin(token, ptr)",
    "@llvm.coro.suspend": "declare i8 @llvm.coro.suspend(token, i1)",
    "@llvm.coro.end": "declare void @llvm.coro.end(ptr, i1, token)",
    "@sim_frame": "declare ptr @sim_frame(ptr, i64)",
}


class CheckedPointer(GpuPointer):
    """An address that knows which buffer or shared array it must stay within."""

    state: State
    region: int
    is_shared = False

    def load(self, dtype: DType, lanes: int = 1, *, align: int = 0) -> Value:
        return self._checked(AccessKind.READ, dtype.itemsize, lanes, align).load(dtype, lanes, align=align)

    def store(self, value: Value, *, align: int = 0) -> None:
        assert not self.readonly
        self._checked(AccessKind.WRITE, value.dtype.itemsize, value.lanes, align).store(value, align=align)

    def for_atomic(self, nbytes: int) -> Pointer:
        return self._checked(AccessKind.ATOMIC, nbytes, 1, nbytes)

    def _checked(self, kind: AccessKind, itemsize: int, lanes: int, align: int) -> Pointer:
        k = self.k
        numbers = self.region, itemsize * lanes, align or itemsize, kind, itemsize if self.is_shared else 0
        text = k.call_text("ptr", "@sim_access", self.state.pointer, self, *(f"i64 {number}" for number in numbers))
        # A check moves out of a loop exactly when its load does.
        address = k.pure(S64, 1, text, self) if self.readonly else k.here(S64, 1, text)
        return Pointer(address.scope, address.name, readonly=self.readonly)


class SimulatedThread(Thread):
    flushes_atomic_sums = True  # it does not, but NVIDIA's way round that should be simulated

    def __init__(self, k: Kernel, threads: int, grid: tuple[int, int]) -> None:
        self.state = State(k)
        self.index = self.state["thread"]
        self.regions = self.numbers = self.sites = 0
        super().__init__(k, threads, grid)

    def buffer(self, nbytes: int, *, readonly: bool, is_exchanged: bool = False) -> CheckedPointer:
        with self.k.hoisted(self.k.root):
            start = self.state.field("starts", self.regions).load_pointer()
        pointer = CheckedPointer(start.scope, start.name, readonly=readonly)
        pointer.state, pointer.region = self.state, self.regions
        self.regions += 1
        return pointer

    def number(self) -> Value:
        self.numbers += 1
        return self.state.field("numbers", self.numbers - 1).load(S64).cast(S32)

    def barrier(self) -> None:
        self._wait(sign=1)

    def warp_barrier(self) -> None:
        self.state["at_warp_barrier"] = 1
        self._wait(sign=-1)

    def ballot(self, vote: Value) -> Value:
        self._send(vote.cast(U32))
        return self.state["votes"].cast(self.mask_type)

    def finish(self) -> None:
        k = self.k
        if self.sites:
            k.unit.globals.update(_COROUTINE_INTRINSICS)
            k.root.lines[:0] = [
                "%id = call token @llvm.coro.id(i32 64, ptr null, ptr null, ptr null)",
                "%size = call i64 @llvm.coro.size.i64()",
                f"%frame = call ptr @sim_frame({self.state.pointer}, i64 %size)",
                "%handle = call ptr @llvm.coro.begin(token %id, ptr %frame)",
            ]
            k.do("br label %leave\nleave:\ncall void @llvm.coro.end(ptr %handle, i1 false, token none)")
        k.ret("ptr %handle" if self.sites else "ptr null")
        k.finish(prefix="", returns="ptr", attributes="presplitcoroutine" if self.sites else "")

    def _wait(self, sign: int) -> None:
        k = self.k
        self.sites += 1
        self.state.field("sites", self.index).store(k.constant(sign * self.sites, S64))
        outcome, resumed = k.fresh(), k.fresh("resumed")
        k.do(f"{outcome} = call i8 @llvm.coro.suspend(token none, i1 false)")
        k.do(f"switch i8 {outcome}, label %leave [i8 0, label %{resumed}]\n{resumed}:")

    def _id(self, of: str, axis: str, count: int) -> Value:
        return self.state["block_y" if axis == "y" else of].cast(S32)

    def _shared(self, nbytes: int) -> Pointer:
        pointer = self.buffer(nbytes, readonly=False)
        pointer.is_shared = True
        return pointer

    def _send(self, word: Value) -> None:
        self.state.field("sent", self.index).store(word)
        self._wait(sign=-1)

    def _shuffle(self, word: Value, distance: int) -> Value:
        """For a lane that does not exist, one run gives the caller's own word, as NVIDIA does; one wraps, like AMD."""
        self._send(word)
        within = self.warp_size - 1
        lane = (self.index & within) + distance
        received = self.state.field("received", self.index & ~within | lane & within).load(U32)
        return self.k.select(lane.eq(lane & within) | self.state["backward"].ne(0), received, word)

    def _printf(self, template: bytes, values: Sequence[Value]) -> None:
        k = self.k
        k.unit.globals["@printf"] = "declare i32 @printf(ptr, ...)"
        with k.when(self.state["backward"].eq(0)):  # each kernel runs twice
            k.do(k.call_text("i32 (ptr, ...)", "@printf", Pointer.table(k, template), *values))
            k.do(k.call_text("i32", "@fflush", "ptr null"))
