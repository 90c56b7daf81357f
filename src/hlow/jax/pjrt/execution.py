"""PJRT's Execute. A CPU program is run with no Python at all; any other is handed to Python."""

from __future__ import annotations

from hlow.backends.cpu.runtime.abi import RunStatus
from hlow.backends.cpu.runtime.invocation import holding_gil, invoke
from hlow.jax.pjrt.buffers import READY, BufferShape, PjrtBuffer, borrow, discard, duplicate, empty, new_buffer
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
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value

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
    devices = Field()
    device_count = Field()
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
    native = executable_of(call.handle)
    k.return_if(call.argument_count.ne(native.argument_count) | call.device_count.ne(native.device_count), _MISMATCHED)
    # For each device, the storage of each argument and then of each result. This holds a reference to each.
    count = (native.argument_count + native.result_count) * native.device_count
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
        error.set(k.call(step, address, held + device * (native.argument_count + native.result_count) * WORD, device))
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
    with k.when(native.settings.eq(0)):
        k.return_(ask_python(k, _run_in_python, handle, held))
    inputs = _addresses(k, native.arguments, native.argument_count, held)
    outputs = _addresses(k, native.results, native.result_count, _result_place(native, held, 0))
    status = k.call(invoke, native.settings, inputs, outputs)
    k.return_if(status.eq(RunStatus.OK), 0)
    k.return_if(status.eq(RunStatus.OUT_OF_MEMORY), OUT_OF_MEMORY)
    with holding_gil(k):
        error = k.call(take_exception, status.eq(RunStatus.INTERRUPTED))
    return error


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


def _drop_unfinished(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    native = executable_of(ExecuteArgs(address).handle)
    with k.loop(0, native.result_count) as i, k.when(Leaf.nth(native.results, i).place.ne(NOWHERE)):
        k.call(decref, k.load(_result_place(native, held, i)))
        k.store(_result_place(native, held, i), 0)


def _addresses(k: RuntimeFunction, leaves: Value, count: Value, held: Value) -> Value:
    addresses = k.stack(count)
    with k.loop(0, count) as i:
        place = Leaf.nth(leaves, i).place
        with k.when(place.ne(NOWHERE)):
            k.store(addresses + place * WORD, Storage(k.load(held + i * WORD)).data)
    return addresses


def _argument(k: RuntimeFunction, address: Value, device: Value, number: Value) -> PjrtBuffer:
    return PjrtBuffer(k.load(k.load(ExecuteArgs(address).argument_lists + device * WORD) + number * WORD))


def _result_place(native: PjrtExecutable, held: Value, number: Word) -> Value:
    place: Value = held + (native.argument_count + number) * WORD
    return place


def _run_in_python(handle: int, held: int) -> None:
    object_at(Storage(handle).owned).run(held)
