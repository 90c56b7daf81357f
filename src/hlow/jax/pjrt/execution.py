"""PJRT's Execute. A CPU program is run with no Python at all; any other is handed to Python.

A call is queued (see `work_queue`) if its program may be, and it is long or must wait for an argument anyway.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from hlow.backends.cpu import tuning
from hlow.backends.cpu.runtime.abi import RunStatus
from hlow.backends.cpu.runtime.allocator import LARGEST, allocate, release
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.backends.cpu.runtime.invocation import arena_bytes, holding_gil, invoke, run_program
from hlow.jax.pjrt.buffers import BufferShape, PjrtBuffer, borrow, discard, duplicate, empty, new_buffer, ready_event
from hlow.jax.pjrt.devices import PjrtDevice
from hlow.jax.pjrt.errors import (
    DELETED,
    INTERRUPTED,
    OUT_OF_MEMORY,
    Args,
    ErrorCode,
    ask_python,
    fixed_error,
    take_exception,
)
from hlow.jax.pjrt.storage import Storage, decref, incref, new_storage, object_at
from hlow.jax.pjrt.tiering import LOSSES
from hlow.jax.pjrt.work_queue import READY, Job, is_busy, is_pending, submit, wait_for, wait_for_room
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value
from hlow.runtime.collectives.launches import Launch

NOWHERE = -1
_MISMATCHED = fixed_error(ErrorCode.INVALID_ARGUMENT, "The arguments are not those that the program was compiled for")


class Leaf(BufferShape):
    """An argument or a result."""

    place = Field()  # among the program's own inputs or outputs; NOWHERE for a token
    memory = Field()  # its place among `MEMORY_KINDS`
    is_donated = Field()
    donor = Field()  # the argument whose memory a result takes over, or NOWHERE


class PjrtExecutable(Struct):
    """Its handle is Storage, with this as the data and a `LoadedExecutable` as the object."""

    settings = Field()  # for `invoke`; or 0, if Python runs it
    own_run = Field()  # what the settings' `run` is, unless a tool is watching it from Python
    calls_left = Field()  # of a generic program: the last of these asks whether to specialise it
    loss = Field()  # of each
    successor = Field()  # the handle of the specialised executable, which from then on runs in its place
    launch = Field()  # and `has_threads`, of `device_threads`, if those may run it. They are compiled only when needed
    has_threads = Field()
    may_be_queued = Field()
    runs_alone = Field()  # on one device here, which meets no other
    is_long = Field()
    weight = Field()  # in the queue
    devices = Field()  # those in this process
    device_count = Field()
    partition_count = Field()
    assignment = Field()  # of the devices, serialised
    assignment_length = Field()
    logical_ids = Field()
    signature = Field()  # MLIR with the shardings, if there are several devices
    signature_length = Field()
    argument_count = Field()
    arguments = Field()  # leaves
    results = Field()
    result_count = Field()
    memory_kinds = Field()
    memory_kind_lengths = Field()
    name = Field()
    name_length = Field()
    code_bytes = Field()
    argument_bytes = Field()
    result_bytes = Field()
    aliased_bytes = Field()
    scratch_bytes = Field()
    peak_bytes = Field()
    zero = Field()


class QueuedCall(Job):
    handle = Field()  # of the executable
    arena = Field()
    held = Bytes(0)  # the storage of each argument and each result


class ExecuteArgs(Args):
    options = Field()
    argument_lists = Field()
    device_count = Field()
    argument_count = Field()
    result_lists = Field()
    events = Field()


class ExecuteOptions(Struct):
    unused = Bytes(7 * WORD)
    kept = Field()  # the arguments that must not be donated this time
    kept_count = Field()


def executable_of(handle: Value) -> PjrtExecutable:
    return PjrtExecutable(Storage(handle).data)


def execute(k: RuntimeFunction, address: Value) -> Value:
    call = ExecuteArgs(address)
    handle = call.handle
    native = executable_of(handle)
    with k.when(native.calls_left > 0):
        LOSSES.seen_by(k).total += native.loss
        with k.when(k.atomic_rmw("sub", native.field_address("calls_left"), 1).eq(1)):
            error = ask_python(k, _review, handle)
            with k.when(error.ne(0)):
                native.calls_left = 1
                k.return_if(error.ne(INTERRUPTED), error)  # that is raised as soon as Python has control again
    successor = k.load(native.field_address("successor"), atomic=True)
    call.handle = k.choose(successor.ne(0), successor, handle)
    error = k.call(_execute, address)
    call.handle = handle
    return error


def _execute(k: RuntimeFunction, address: Value) -> Value:
    call = ExecuteArgs(address)
    native = executable_of(call.handle)
    k.return_if(native.device_count.eq(0), 0)  # all are other processes'
    k.return_if(call.argument_count.ne(native.argument_count) | call.device_count.ne(native.device_count), _MISMATCHED)
    with k.when(native.is_long.ne(0)):
        k.call(wait_for_room, native.weight)  # before it takes any memory
    # For each device, the storage of each argument and then of each result. This holds a reference to each.
    count = _count(native) * native.device_count
    held = k.stack(count)
    k.call("memset", held, 0, count * WORD)
    error = k.variable(k.word(0))
    with k.repeat() as stop_if:
        for step in _borrow_arguments, _take_donations, _make_results, _run, _return_results:
            error.set(k.call(step, address, held) if step is _run else _on_each_device(k, step, address, held))
            stop_if(error.get().ne(0))
        stop_if(k.word(0).eq(0))
    with k.when(error.get().eq(INTERRUPTED)):
        # The exception is raised as soon as Python has control again, which an error from here would get ahead of.
        _on_each_device(k, _drop_unfinished, address, held)
        error.set(_on_each_device(k, _return_results, address, held))
    with k.loop(0, count) as i:
        k.call(decref, k.load(held + i * WORD))
    return error.get()


def _on_each_device(k: RuntimeFunction, step: Function, address: Value, held: Value) -> Value:
    """Emit a step for each device in turn, until one gives an error."""
    native = executable_of(ExecuteArgs(address).handle)
    error = k.variable(k.word(0))
    with k.loop(0, native.device_count) as device, k.when(error.get().eq(0)):
        error.set(k.call(step, address, held + device * _count(native) * WORD, device))
    return error.get()


def _borrow_arguments(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    native = executable_of(ExecuteArgs(address).handle)
    with k.loop(0, native.argument_count) as i:
        buffer, leaf = _argument(k, address, device, i), Leaf.nth(native.arguments, i)
        k.return_if(buffer.size < leaf.size, _MISMATCHED)
        storage = k.call(borrow, buffer.address)
        k.return_if(storage.eq(0) & (leaf.place.ne(NOWHERE) | leaf.is_donated.ne(0)), DELETED)
        k.store(held + i * WORD, storage)


def _take_donations(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    """Delete each donated argument. One that something else can still see is copied, since it will be overwritten."""
    call = ExecuteArgs(address)
    native = executable_of(call.handle)
    with k.loop(0, native.argument_count) as i, k.when(Leaf.nth(native.arguments, i).is_donated.ne(0)):
        buffer, storage = _argument(k, address, device, i), Storage(k.load(held + i * WORD))
        k.call(wait_for, storage.used_by)
        with k.when(storage.references.eq(2) & k.call(_is_kept, call.options, i).eq(0)):
            k.call(empty, buffer.address)
        may_be_borrowed = native.settings.ne(0) & storage.data.ne(storage.inline)  # through DLPack
        with k.when(storage.references.ne(1) | may_be_borrowed):
            error = k.call(duplicate, buffer.address, storage.address, held + i * WORD)
            k.return_if(error.ne(0), error)
            k.call(decref, storage.address)


def _is_kept(k: RuntimeFunction, address: Value, number: Value) -> None:
    options = ExecuteOptions(address)
    with k.loop(0, options.kept_count) as i:
        k.return_if(k.load(options.kept + i * WORD).eq(number), 1)


def _make_results(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    native = executable_of(ExecuteArgs(address).handle)
    with k.loop(0, native.result_count) as i:
        leaf, place = Leaf.nth(native.results, i), _result_place(native, held, i)
        with k.when(leaf.donor.ne(NOWHERE)):
            k.store(place, k.load(held + leaf.donor * WORD))
            incref(k, k.load(place))
        with k.otherwise():
            k.store(place, k.call(new_storage, k.choose(native.settings.eq(0), 0, leaf.size)))
            k.return_if(k.load(place).eq(0), OUT_OF_MEMORY)


def _run(k: RuntimeFunction, address: Value, held: Value) -> Value:
    handle = ExecuteArgs(address).handle
    native = executable_of(handle)
    with k.when(native.is_long.ne(0) | is_busy(k)):
        k.return_if(k.call(_queue_or_wait, handle, held).ne(0), 0)
    with k.when(native.settings.eq(0)):
        k.return_(ask_python(k, _run_in_python, handle, held))
    addresses = _addresses(k, native, held)
    with k.when(native.runs_alone.ne(0)):
        k.return_(k.call(_error_of, k.call(invoke, native.settings, addresses, _result_place(native, addresses, 0))))
    with k.when(native.launch.ne(0) & ProgramSettings(native.settings).run.eq(native.own_run)):
        arenas = _new_arenas(k, native)
        k.return_if(arenas.eq(0), OUT_OF_MEMORY)
        status = _launch(k, native, addresses, arenas)
        k.call(release, arenas)
        with k.when(status.ne(RunStatus.OUT_OF_MEMORY)):  # for want of threads, which Python can explain
            k.return_(k.call(_error_of, status))
    return ask_python(k, _run_on_python_threads, handle, held, addresses)


def _error_of(k: RuntimeFunction, status: Value) -> Value:
    k.return_if(status.eq(RunStatus.OK), 0)
    k.return_if(status.eq(RunStatus.OUT_OF_MEMORY), OUT_OF_MEMORY)
    with holding_gil(k):
        error = k.call(take_exception, status.eq(RunStatus.INTERRUPTED))
    return error


def _new_arenas(k: RuntimeFunction, native: PjrtExecutable) -> Value:
    each = k.min(arena_bytes(ProgramSettings(native.settings)), k.word(LARGEST) // native.device_count)
    return k.call(allocate, each * native.device_count)


def _launch(k: RuntimeFunction, native: PjrtExecutable, addresses: Value, arenas: Value) -> Value:
    launch = Launch(k.stack(Launch.nbytes // WORD))
    launch.fill(settings=native.settings, addresses=addresses, arenas=arenas)
    launch.fill(input_count=native.argument_count, output_count=native.result_count)
    return k.call(native.launch, launch.address)


def _queue_or_wait(k: RuntimeFunction, handle: Value, held: Value) -> None:
    """Queue the call and give its ticket; or else wait for its arguments, and give 0."""
    native, needed, may_queue = executable_of(handle), k.variable(k.word(0)), k.variable(k.word(1))
    with _each_storage(k, held, _count(native) * native.device_count) as (storage, _):
        needed.set(k.max(needed.get(), storage.written_by))
        with k.when(storage.data.ne(storage.inline)):  # its owner may overwrite it as soon as the call returns
            may_queue.set(0)
    is_wanted = native.is_long.ne(0) | is_pending(k, needed.get())
    with k.when(is_wanted & may_queue.get().ne(0) & native.may_be_queued.ne(0)):
        ticket = k.call(_queue, handle, held)
        k.return_if(ticket.ne(0), ticket)
    k.call(wait_for, needed.get())


def _queue(k: RuntimeFunction, handle: Value, held: Value) -> Value:
    """The call's ticket, or 0."""
    native = executable_of(handle)
    count = _count(native) * native.device_count
    k.return_if(ProgramSettings(native.settings).run.ne(native.own_run), 0)
    with k.when(native.device_count > 1):
        k.return_if(k.call(native.has_threads, native.device_count).eq(0), 0)
    job = QueuedCall(k.call("malloc", count * WORD + QueuedCall.nbytes))
    k.return_if(job.address.eq(0), 0)
    job.fill(function=k.address_of(_run_queued), weight=native.weight, handle=handle)
    job.arena = _new_arenas(k, native)
    with k.when(job.arena.ne(0)):
        k.call("memcpy", job.held, held, count * WORD)
        incref(k, handle)
        with _each_storage(k, held, count) as (storage, _):
            incref(k, storage.address)
        ticket = k.call(submit, job.address)
        with k.when(ticket.ne(0)):  # the job may be gone already, but this call has references of its own
            with _each_storage(k, held, count) as (storage, number):
                storage.used_by = ticket
                with k.when(number % _count(native) >= native.argument_count):
                    storage.written_by = ticket
            k.return_(ticket)
        k.call(_let_go, job.address)
    k.call("free", job.address)
    return k.word(0)


def _run_queued(k: RuntimeFunction, address: Value) -> None:
    job = QueuedCall(address)
    native = executable_of(job.handle)
    addresses = _addresses(k, native, job.held)
    with k.when(native.device_count.eq(1)):
        never, outputs = native.field_address("zero"), _result_place(native, addresses, 0)  # to poll would take the GIL
        run_program(k, ProgramSettings(native.settings), native.own_run, never, addresses, outputs, job.arena)
    with k.otherwise(), k.repeat() as leave_if:
        leave_if(_launch(k, native, addresses, job.arena).eq(RunStatus.OK))
        k.call("usleep", tuning.POLL_MICROSECONDS)  # another launch has the threads, and no more can be started
    k.call(_let_go, address)


def _let_go(k: RuntimeFunction, address: Value) -> None:
    job = QueuedCall(address)
    k.call(release, job.arena)
    native = executable_of(job.handle)
    with _each_storage(k, job.held, _count(native) * native.device_count) as (storage, _):
        k.call(decref, storage.address)
    k.call(decref, job.handle)


def _return_results(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    """Make a buffer of each result's storage."""
    call = ExecuteArgs(address)
    native = executable_of(call.handle)
    buffers = k.load(call.result_lists + device * WORD)
    memories = PjrtDevice(k.load(native.devices + device * WORD)).memories
    with k.loop(0, native.result_count) as i:
        leaf, place = Leaf.nth(native.results, i), _result_place(native, held, i)
        buffer = k.call(new_buffer, leaf.address, k.load(place), k.load(memories + leaf.memory * WORD))
        k.store(place, 0)
        k.store(buffers + i * WORD, buffer)
        with k.when(buffer.eq(0)):
            with k.loop(0, i) as made:
                k.call(discard, k.load(buffers + made * WORD))
            k.return_(OUT_OF_MEMORY)
    with k.when(call.events.ne(0)):
        k.store(call.events + device * WORD, READY)
        with k.when(native.result_count.ne(0) & is_busy(k)):
            k.store(call.events + device * WORD, k.call(ready_event, k.load(buffers)))


def _drop_unfinished(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    native = executable_of(ExecuteArgs(address).handle)
    with k.loop(0, native.result_count) as i, k.when(Leaf.nth(native.results, i).place.ne(NOWHERE)):
        k.call(decref, k.load(_result_place(native, held, i)))
        k.store(_result_place(native, held, i), 0)


@contextmanager
def _each_storage(k: RuntimeFunction, held: Value, count: Value) -> Iterator[tuple[Storage, Value]]:
    """Emit a loop over storage, with its number. A token may have none."""
    with k.loop(0, count) as number:
        storage = Storage(k.load(held + number * WORD))
        with k.when(storage.address.ne(0)):
            yield storage, number


def _count(native: PjrtExecutable) -> Value:
    count: Value = native.argument_count + native.result_count
    return count


def _addresses(k: RuntimeFunction, native: PjrtExecutable, held: Value) -> Value:
    """Of each device's inputs and outputs. They start where its arguments and results do in `held`."""
    addresses = k.stack(_count(native) * native.device_count)
    sides = (native.arguments, native.argument_count, 0), (native.results, native.result_count, native.argument_count)
    with k.loop(0, native.device_count) as device:
        for leaves, count, start in sides:
            first = (device * _count(native) + start) * WORD
            with k.loop(0, count) as i:
                place = Leaf.nth(leaves, i).place
                with k.when(place.ne(NOWHERE)):
                    k.store(addresses + first + place * WORD, Storage(k.load(held + first + i * WORD)).data)
    return addresses


def _argument(k: RuntimeFunction, address: Value, device: Value, number: Value) -> PjrtBuffer:
    return PjrtBuffer(k.load(k.load(ExecuteArgs(address).argument_lists + device * WORD) + number * WORD))


def _result_place(native: PjrtExecutable, held: Value, number: Word) -> Value:
    place: Value = held + (native.argument_count + number) * WORD
    return place


def _review(handle: int) -> None:
    object_at(Storage(handle).owned).review()


def _run_in_python(handle: int, held: int) -> None:
    object_at(Storage(handle).owned).run(held)


def _run_on_python_threads(handle: int, held: int, addresses: int) -> None:
    object_at(Storage(handle).owned).run_code(held, addresses)
