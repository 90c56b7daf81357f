"""The whole plan, control flow included, as one function: see `native.abi`.

`run` is only a list of calls, so LLVM spends no effort on it. Each outermost loop is a function of its own, with its
tiny kernels inlined and its small slices on the stack, from where LLVM lifts them into registers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from hlow.codegen.kernel import COLD, Kernel
from hlow.codegen.memory import Pointer
from hlow.codegen.values import Value
from hlow.cpu.kernels import Function, Kernels, call, pack_arguments
from hlow.cpu.tiers import cold_functions
from hlow.cpu.transfers import transfer_function
from hlow.errors import UnsupportedError
from hlow.ir import Computation, DType, Op
from hlow.native.abi import Program, Slot, Status
from hlow.plan.thunks import Call, Copy, Fill, For, Launch, Plan, Slice, Space, Switch, Thunk, While, slices_of, walk

_MOST_STACK_SLICES = 256
_SMALL_SLICE = 512  # bytes
_SMALL_KERNEL = 250  # instructions
_MOST_INLINED = 150  # kernels in one function: LLVM's time grows faster than a function does
_SMALL_TRANSFER = 1 << 17  # bytes; not worth another thread
_BRIEF = 20_000  # instructions
_LONG_WAIT = 1e8  # instructions
_TASK_HEADER = 3  # words ahead of a shared kernel's arguments: the function, the grain and the count of units

# Emits code before and after a thunk that has none inside it. It is given the addresses of the inputs.
Probe = Callable[[Thunk, Pointer], AbstractContextManager[None]]


def emit_program(plan: Plan, kernels: Kernels, probe: Probe | None = None) -> Program:
    kernels.cold = cold_functions(plan.thunks, kernels.strategy, kernels.unit.target.cores)
    requests: list[Computation] = []
    touches = Counter(each for thunk in walk(plan.thunks) for each in slices_of(thunk))
    runner = _Runner("run", plan.thunks, kernels, requests, touches, probe, is_loop=False)
    cost = runner.sequence(plan.thunks)
    runner.finish(prefix="", attributes=COLD)
    return Program(
        text=kernels.unit.text(),
        constants=tuple(plan.constants),
        imports=tuple(kernels.imports),
        requests=tuple(requests),
        scratch_bytes=plan.scratch_bytes,
        local_bytes=max((strategy.local_bytes for strategy in kernels.strategies.values()), default=0),
        is_parallel="@task" in kernels.unit.globals,
        is_brief=cost <= _BRIEF,
    )


class _Runner:
    """A function with the signature of `run`. `touches` counts the uses of each slice in the whole plan."""

    def __init__(
        self,
        name: str,
        thunks: list[Thunk],
        kernels: Kernels,
        requests: list[Computation],
        touches: Counter[Slice],
        probe: Probe | None,
        *,
        is_loop: bool,
    ) -> None:
        k = self.k = Kernel(kernels.unit, name)
        self.kernels, self.requests, self.touches, self.is_loop = kernels, requests, touches, is_loop
        self.probe = probe
        self.parameters = self.context, inputs, outputs, self.scratch = [Pointer.parameter(k) for _ in range(4)]
        constants = self.context.load_pointer(Slot.CONSTANTS)
        self.tables = {Space.INPUT: inputs, Space.OUTPUT: outputs, Space.CONSTANT: constants}
        self.local, self.imports = self.context.load_pointer(Slot.LOCAL), self.context.load_pointer(Slot.IMPORTS)
        widest = max((len(slices_of(thunk)) for thunk in walk(thunks)), default=0)
        self.block = Pointer.stack(k, 8 * (widest + _TASK_HEADER + 1), 8)  # the arguments of one call at a time
        self.on_stack: dict[Slice, Pointer] = {}
        self.may_inline = 0  # more kernels

    def finish(self, *, prefix: str, attributes: str) -> None:
        self.k.ret(self.k.constant(Status.OK, DType.S32))
        self.k.finish(prefix=prefix, returns="i32", attributes=attributes)

    def address(self, each: Slice) -> Pointer:
        return self.on_stack.get(each) or self.home(each)

    def home(self, each: Slice) -> Pointer:
        if each.space is Space.SCRATCH:
            return self.scratch.at(each.offset)
        return self.tables[each.space].load_pointer(each.number)

    def sequence(self, thunks: Sequence[Thunk]) -> float:
        """Emit some thunks, and say roughly how many instructions they take."""
        return sum(map(self.probed if self.probe else self.thunk, thunks))

    def probed(self, thunk: Thunk) -> float:
        if self.probe is None or isinstance(thunk, For | While | Switch):
            return self.thunk(thunk)
        with self.probe(thunk, self.tables[Space.INPUT]):
            return self.thunk(thunk)

    def thunk(self, thunk: Thunk) -> float:
        k = self.k
        match thunk:
            case Launch(node, inputs, outputs, workspace):
                overwritten = overwritten_by(thunk)
                pointers = [self.imports, *map(self.address, [workspace, *inputs, *outputs])]
                return sum(
                    self.launch(each, pointers) for each in self.kernels.functions(node, overwritten=overwritten)
                )
            case Copy(source, destination) if source.nbytes <= _SMALL_TRANSFER:
                self.address(destination).copy_from(self.address(source), source.nbytes)
                return source.nbytes / 16
            case Fill(destination, 0) if destination.nbytes <= _SMALL_TRANSFER:
                self.address(destination).zero(destination.nbytes)
                return destination.nbytes / 16
            case Copy() | Fill():
                return self.launch(transfer_function(k.unit, thunk), [self.address(each) for each in slices_of(thunk)])
            case For() | While() if not self.is_loop:
                return self.outermost_loop(thunk)
            case For(count, body):
                with k.loop(0, count):
                    cost = self.sequence(body) + 1
                    if cost > _SMALL_KERNEL or count * cost > _LONG_WAIT:
                        self.poll()
                return count and count * cost
            case While(condition, predicate, body):
                with k.repeat() as leave_if:
                    self.sequence(condition)
                    leave_if(~self.address(predicate).load(DType.PRED))
                    self.sequence(body)
                    self.poll()
            case Switch(choice, branches):
                return self.switch(k.min(self.address(choice).load(DType.U32), len(branches) - 1), branches, 0)
            case Call():
                self.call(thunk)
        return float("inf")

    def outermost_loop(self, loop: For | While) -> float:
        name = f"loop{len(self.k.unit.globals)}"
        self.k.unit.globals[f"@{name}"] = ""
        inner = _Runner(name, [loop], self.kernels, self.requests, self.touches, self.probe, is_loop=True)
        touches = Counter(each for thunk in walk([loop]) for each in slices_of(thunk))
        is_cold = loop in self.kernels.cold
        inner.may_inline = 0 if is_cold else _MOST_INLINED
        small = [each for each in touches if 0 < each.nbytes <= _SMALL_SLICE and not is_cold][:_MOST_STACK_SLICES]
        inner.on_stack = {each: Pointer.stack(inner.k, each.nbytes, 32) for each in small}
        # Only these have memory of their own all through the loop; the others' may be shared.
        lasting = [each for each in small if each.space is not Space.SCRATCH or touches[each] < self.touches[each]]
        written = {each for thunk in walk([loop]) for each in _written_by(thunk)}
        for each in lasting:
            inner.on_stack[each].copy_from(inner.home(each), each.nbytes)
        cost = inner.thunk(loop)
        for each in filter(written.__contains__, lasting):
            inner.home(each).copy_from(inner.on_stack[each], each.nbytes)
        inner.finish(prefix="internal", attributes=COLD if is_cold else "noinline")
        self.stop_unless_ok(f"@{name}", *self.parameters)
        return cost

    def switch(self, which: Value, branches: Sequence[list[Thunk]], first: int) -> float:
        if len(branches) == 1:
            return self.sequence(branches[0])
        half = len(branches) // 2
        with self.k.when(which < first + half):
            cost = self.switch(which, branches[:half], first)
        with self.k.otherwise():
            return max(cost, self.switch(which, branches[half:], first + half))

    def launch(self, function: Function, pointers: Sequence[Pointer]) -> float:
        k, phase = self.k, function.phase
        cost, begin, end = phase.cost, k.constant(0, DType.S64), k.constant(phase.units, DType.S64)
        if phase.is_shared:
            self.block.store_pointer(Pointer(k.root, function.symbol))
            self.block.at(1, DType.S64).store(k.constant(phase.grain, DType.S64))
            self.block.at(2, DType.S64).store(end)
            pack_arguments(k, pointers, self.block.at(_TASK_HEADER, DType.S64))
            parallel_for, task = self.context.load_pointer(Slot.PARALLEL_FOR), k.unit.subroutine("task", _task)
            k.do(f"call void {parallel_for.name}({self.context}, ptr {task}, {self.block}, i64 {phase.tasks})")
        elif self.may_inline and cost <= _SMALL_KERNEL and phase not in self.kernels.cold:
            self.may_inline -= 1
            call(k, function.symbol, pack_arguments(k, pointers), begin, end, self.local, "alwaysinline")
        else:
            call(k, function.symbol, pack_arguments(k, pointers, self.block), begin, end, self.local)
        return cost + len(pointers)

    def call(self, thunk: Call) -> None:
        k, node = self.k, thunk.node
        if node.op is Op.HOST_CALL:
            self.requests.append(node.attrs["request"])
            addresses = pack_arguments(k, [self.address(each) for each in slices_of(thunk)], self.block)
            call_host = self.context.load_pointer(Slot.CALL_HOST)
            self.stop_unless_ok(call_host.name, self.context, f"i64 {len(self.requests) - 1}", addresses)
        elif node.op is Op.RNG_GET_AND_UPDATE_STATE:
            state = self.context.load_pointer(Slot.RANDOM_STATE)
            self.address(thunk.outputs[0]).copy_from(state, 16)
            low, high = state.load(DType.U64), state.at(8).load(DType.U64)
            advanced = low + node.attrs["delta"]
            state.store(advanced)
            state.at(8).store(high + (advanced < low).cast(DType.U64))
        else:
            raise UnsupportedError(f"{node.op} is not supported on the CPU", node.span)

    def poll(self) -> None:
        """Let Ctrl-C stop a loop."""
        k = self.k
        flag = k.here(DType.S32, 1, f"load volatile i32, {self.context.load_pointer(Slot.CANCEL)}")
        with k.when(flag.ne(0), rarely=True):
            self.stop_unless_ok(self.context.load_pointer(Slot.POLL).name, self.context)

    def stop_unless_ok(self, callee: str, *arguments: object) -> None:
        k = self.k
        status = k.here(DType.S32, 1, f"call i32 {callee}({', '.join(map(str, arguments))})")
        with k.when(status.ne(Status.OK), rarely=True):
            k.ret(status)


def overwritten_by(launch: Launch) -> frozenset[int]:
    return frozenset(i for i, each in enumerate(launch.inputs) if each in launch.outputs)


def _written_by(thunk: Thunk) -> list[Slice]:
    if isinstance(thunk, Launch | Call):
        return thunk.outputs
    return [thunk.destination] if isinstance(thunk, Copy | Fill) else []


def _task(k: Kernel) -> None:
    """The function that the thread pool calls: it turns a task's number into a range of units."""
    block, number, local = Pointer.parameter(k, readonly=True), k.parameter(DType.S64), Pointer.parameter(k)
    grain, units = (block.at(i, DType.S64).load(DType.S64) for i in (1, 2))
    begin, arguments = number * grain, block.at(_TASK_HEADER, DType.S64)
    call(k, block.load_pointer().name, arguments, begin, k.min(begin + grain, units), local)
