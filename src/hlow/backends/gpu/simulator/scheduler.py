"""The simulator's scheduler, in machine code: it runs a grid, and detects divergence at barriers and shuffles.

A kernel is `ptr kernel(ptr state)`. One that never waits simply returns. One that does is a coroutine: it notes the
site at which it waits, and suspends. Each warp runs as far as it can, through its shuffles, before the next starts,
so a barrier that is missing shows as plainly as it can.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from hlow.backends.gpu.simulator.checks import emit_access
from hlow.backends.gpu.simulator.state import FINISHED, KernelFault, State
from hlow.ir.dtypes import S32, S64, U8
from hlow.llvm import linker
from hlow.llvm.binding import binding, close_once, pass_builder
from hlow.llvm.builder import Kernel, Unit
from hlow.llvm.code_cache import cached_code
from hlow.llvm.linker import Library
from hlow.llvm.machine_code import emit_object
from hlow.llvm.pointers import Pointer
from hlow.llvm.processors import host_target
from hlow.llvm.target import Target
from hlow.llvm.values import Value
from hlow.system import cancellation

SERVICES = ("sim_access", "sim_frame")  # the functions that kernels call
_CHECK = "sim_cancellation_check"  # a Python function, by name so that the code holds no address
_POLL_TICKS = 4096  # barriers between two looks for Ctrl-C


@functools.cache
def library() -> Library:
    unit = Unit(host_target())
    unit.globals[f"@{_CHECK}"] = f"@{_CHECK} = external global [0 x i8]"
    for emit in (emit_access, _emit_frame, _emit_block, _emit_grid):
        emit(unit)
    return link(unit.text(), unit.target, ["sim_grid", *SERVICES], {_CHECK: id(cancellation.check)})


def link(
    text: str, target: Target, exports: Iterable[str], imports: Mapping[str, int], *, optimise: bool = True
) -> Library:
    """`linker.link`, for text that may hold coroutines."""

    def objects() -> list[bytes]:
        if "@llvm.coro." not in text:
            return linker.objects_of(text, target, optimise=optimise)
        return [emit_object(_without_coroutines(text), target, optimise=optimise)]

    return Library(cached_code(objects, text, target, ("simulated", optimise)), exports, imports)


def _without_coroutines(text: str) -> str:
    """LLVM text in which each coroutine has become plain functions. Only LLVM's stock pipelines can do that."""
    llvm = binding()
    llvm.initialize_native_target()
    machine = llvm.Target.from_default_triple().create_target_machine()
    context = llvm.create_context()
    module = llvm.parse_assembly(text, context)
    try:
        module.data_layout = str(machine.target_data)
        module.verify()
        with pass_builder(machine) as builder:
            passes = builder.getModulePassManager()
            passes.add_strip_dead_prototype_pass()
            passes.run(module, builder)
        llvm.newpassmanagers.NewPassManager._dispose(passes)  # llvmlite's own `close` leaks them
        passes.detach()
        return str(module)
    finally:
        close_once(module)
        close_once(context)


def _emit_frame(unit: Unit) -> None:
    """`ptr sim_frame(state, nbytes)`: memory for the running thread's coroutine."""
    k = Kernel(unit, "sim_frame")
    state = State(k)
    nbytes = (k.parameter(S64) + 63) & -64
    with k.when(state["frames"].eq(0)):
        state["frames"] = k.here(S64, 1, k.call_text("i64", "@aligned_alloc", "i64 64", nbytes * state["threads"]))
    k.ret(state.field("frames").load_pointer().at(nbytes * state["thread"]))
    k.finish(prefix="", returns="ptr")


@contextmanager
def _in_turn(state: State, count: Value) -> Iterator[Value]:
    """Count up to `count`, or down from it if the run is backward."""
    backward = state["backward"].ne(0)
    with state.k.loop(0, count) as i:
        yield state.k.select(backward, count - 1 - i, i)


def _emit_block(unit: Unit) -> None:
    """`sim_block(state, kernel)`: run one block, from barrier to barrier, until it finishes or faults."""
    k = Kernel(unit, "sim_block")
    state, kernel = State(k), Pointer.parameter(k)
    threads, warp_size = state["threads"], state["warp_size"]
    with k.loop(0, threads) as thread:
        state.field("handles", thread).store(k.constant(0, S64))
    with k.repeat() as leave_if:
        state["block_since"] = state["clock"] = state["clock"] + 1
        _poll(state)
        with _in_turn(state, (threads + warp_size - 1) // warp_size) as warp:
            first = warp * warp_size
            _run_warp(state, kernel, first, k.min(warp_size, threads - first))
        leave_if(_common_site(state, k.constant(0, S64), threads).eq(FINISHED))
    k.finish()


def _poll(state: State) -> None:
    """Now and then run Python's signal handlers and ask whether to stop: a loop inside one kernel may never end."""
    k = state.k
    with k.when(state["clock"] >= state["next_poll"], rarely=True):
        state["next_poll"] = state["clock"] + _POLL_TICKS
        _take_gil(state)
        with k.when(k.here(S32, 1, k.call_text("i32", "@PyErr_CheckSignals")).eq(0)):
            none = k.here(S64, 1, k.call_text("i64", "@PyObject_CallNoArgs", f"ptr @{_CHECK}"))
            k.do(k.call_text("void", "@Py_DecRef", none))
        has_raised = k.here(S64, 1, k.call_text("i64", "@PyErr_Occurred")).ne(0)
        _drop_gil(state)
        with k.when(has_raised):
            state["fault"] = KernelFault.INTERRUPTED
            k.ret()


def _drop_gil(state: State) -> None:
    state["python"] = state.k.here(S64, 1, state.k.call_text("i64", "@PyEval_SaveThread"))


def _take_gil(state: State) -> None:
    state.k.do(state.k.call_text("void", "@PyEval_RestoreThread", state["python"]))


def _run_warp(state: State, kernel: Pointer, first: Value, lanes: Value) -> None:
    """Run a warp until it reaches a barrier or finishes."""
    k = state.k
    state["warp_since"], state["at_warp_barrier"] = state["block_since"], 0
    with k.repeat() as leave_if:
        with _in_turn(state, lanes) as lane:
            state["thread"] = thread = first + lane
            state.field("sites", thread).store(k.constant(FINISHED, S64))
            handle = state.field("handles", thread)
            with k.when(handle.load(S64).eq(0)):
                started = k.here(S64, 1, f"call ptr {kernel.name}({state.pointer})")
                handle.store_pointer(Pointer(k.scope, started.name))
            with k.otherwise():
                k.do(k.call_text("void", "@llvm.coro.resume", handle.load_pointer()))
        leave_if(_common_site(state, first, lanes) >= 0)
        _meet(state, first, lanes)


def _meet(state: State, first: Value, lanes: Value) -> None:
    """What a warp's lanes have sent becomes what they can receive, and its lowest bits their votes."""
    k = state.k
    state["votes"] = 0
    with k.loop(0, lanes) as lane:
        word = state.field("sent", first + lane).load(S64)
        state.field("received", first + lane).store(word)
        state["votes"] |= (word & 1) << lane
    with k.when(state["at_warp_barrier"].ne(0)):
        state["warp_since"] = state["clock"] = state["clock"] + 1
        state["at_warp_barrier"] = 0


def _common_site(state: State, first: Value, count: Value) -> Value:
    """Where these threads all wait. If they disagree, or one has faulted, the block ends."""
    k = state.k
    with k.when(state["fault"].ne(KernelFault.NONE)):
        k.ret()
    site = state.field("sites", first).load(S64)
    with k.loop(first + 1, first + count) as thread, k.when(state.field("sites", thread).load(S64).ne(site)):
        state["fault"], state["fault_thread"], state["thread"] = KernelFault.DIVERGED, thread, first
        k.ret()
    return site


def _emit_grid(unit: Unit) -> None:
    """`sim_grid(state, kernel)`: run every block, or stop at the first that faults. Call it with the GIL."""
    k = Kernel(unit, "sim_grid")
    state, kernel = State(k), Pointer.parameter(k)
    state["fault"], state["frames"] = KernelFault.NONE, 0
    _drop_gil(state)
    # The two orders start from different bytes, so reading shared memory that nothing wrote changes the result.
    poison = k.select(state["backward"].ne(0), k.constant(0xA5, U8), 0x7F)
    with (
        _in_turn(state, state["blocks_y"]) as block_y,
        _in_turn(state, state["blocks"]) as block,
        k.when(state["fault"].eq(KernelFault.NONE)),
    ):
        state["block_y"], state["block"] = block_y, block
        shared = state.field("shared").load_pointer()
        k.do(k.call_text("void", "@llvm.memset.p0.i64", shared, poison, state["shared_bytes"], "i1 false"))
        k.do(k.call_text("void", "@sim_block", state.pointer, kernel))
    k.do(k.call_text("void", "@free", state.field("frames").load_pointer()))
    _take_gil(state)
    k.finish(prefix="")
