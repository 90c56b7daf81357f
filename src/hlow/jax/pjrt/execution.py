"""PJRT's Execute. A CPU program is run with no Python at all; any other is handed to Python."""

from __future__ import annotations

from collections.abc import Callable

from hlow.backends.cpu.runtime.abi import RunStatus
from hlow.backends.cpu.runtime.invocation import holding_gil, invoke
from hlow.jax.pjrt.buffers import READY, Buffer, Description, borrow, discard, duplicate, empty, new_buffer
from hlow.jax.pjrt.failures import (
    DELETED,
    INTERRUPTED,
    OUT_OF_MEMORY,
    Arguments,
    Code,
    ask_python,
    fixed_error,
    take_exception,
)
from hlow.jax.pjrt.storage import Storage, drop, hold, new_storage, object_at
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word
from hlow.llvm.structs import Bytes, Field, Struct
from hlow.llvm.values import Value

NOWHERE = -1
_MISMATCHED = fixed_error(Code.INVALID_ARGUMENT, "The arguments are not those that the program was compiled for")


class Row(Description):
    """An argument or a result."""

    place = Field()  # among the program's own inputs or outputs; NOWHERE for a token
    is_donated = Field()
    donor = Field()  # the argument whose memory a result takes over, or NOWHERE


class Table(Struct):
    """An executable. Its handle is Storage, with this as the data and a `Loaded` as the object."""

    settings = Field()  # for `invoke`; or 0, if Python runs it
    devices = Field()
    device_count = Field()
    assignment = Field()  # of the devices, serialised
    assignment_length = Field()
    logical_ids = Field()
    signature = Field()  # MLIR with the shardings, if there are several devices
    signature_length = Field()
    argument_count = Field()
    arguments = Field()  # rows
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


class Execute(Arguments):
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


def table_of(handle: Value) -> Table:
    return Table(Storage(handle).data)


def execute(k: RuntimeFunction, address: Value) -> Value:
    call = Execute(address)
    table = table_of(call.handle)
    k.return_if(call.argument_count.ne(table.argument_count) | call.device_count.ne(table.device_count), _MISMATCHED)
    # For each device, the storage of each argument and then of each result. This holds a reference to each.
    count = (table.argument_count + table.result_count) * table.device_count
    held = k.stack(count)
    k.call("memset", held, 0, count * WORD)
    error = k.variable(k.word(0))
    with k.repeat() as stop_if:
        for step in _borrow_arguments, _take_donations, _make_results, _run, _hand_over:
            error.set(k.call(step, address, held) if step is _run else _on_each_device(k, step, address, held))
            stop_if(error.get().ne(0))
        stop_if(k.word(0).eq(0))
    with k.when(error.get().eq(INTERRUPTED)):
        # The exception is raised as soon as Python has control again, which an error from here would get ahead of.
        _on_each_device(k, _drop_unfinished, address, held)
        error.set(_on_each_device(k, _hand_over, address, held))
    with k.loop(0, count) as i:
        k.call(drop, k.load(held + i * WORD))
    return error.get()


def _on_each_device(k: RuntimeFunction, step: Function, address: Value, held: Value) -> Value:
    """Emit a step for each device in turn, until one gives an error."""
    table, error = table_of(Execute(address).handle), k.variable(k.word(0))
    with k.loop(0, table.device_count) as device, k.when(error.get().eq(0)):
        error.set(k.call(step, address, held + device * (table.argument_count + table.result_count) * WORD, device))
    return error.get()


def _borrow_arguments(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    table = table_of(Execute(address).handle)
    with k.loop(0, table.argument_count) as i:
        buffer, row = _argument(k, address, device, i), Row.nth(table.arguments, i)
        k.return_if(buffer.size < row.size, _MISMATCHED)
        storage = k.call(borrow, buffer.address)
        k.return_if(storage.eq(0) & (row.place.ne(NOWHERE) | row.is_donated.ne(0)), DELETED)
        k.store(held + i * WORD, storage)


def _take_donations(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    """Delete each donated argument. One that something else can still see is copied, since it will be overwritten."""
    call = Execute(address)
    table = table_of(call.handle)
    with k.loop(0, table.argument_count) as i, k.when(Row.nth(table.arguments, i).is_donated.ne(0)):
        buffer, storage = _argument(k, address, device, i), Storage(k.load(held + i * WORD))
        with k.when(storage.references.eq(2) & k.call(_is_kept, call.options, i).eq(0)):
            k.call(empty, buffer.address)
        with k.when(storage.references.ne(1)):
            error = k.call(duplicate, buffer.address, storage.address, held + i * WORD)
            k.return_if(error.ne(0), error)
            k.call(drop, storage.address)


def _is_kept(k: RuntimeFunction, address: Value, number: Value) -> None:
    options = ExecuteOptions(address)
    with k.loop(0, options.kept_count) as i:
        k.return_if(k.load(options.kept + i * WORD).eq(number), 1)


def _make_results(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    table = table_of(Execute(address).handle)
    with k.loop(0, table.result_count) as i:
        row, place = Row.nth(table.results, i), _result_place(table, held, i)
        with k.when(row.donor.ne(NOWHERE)):
            k.store(place, k.load(held + row.donor * WORD))
            hold(k, k.load(place))
        with k.otherwise():
            k.store(place, k.call(new_storage, k.choose(table.settings.eq(0), 0, row.size)))
            k.return_if(k.load(place).eq(0), OUT_OF_MEMORY)


def _run(k: RuntimeFunction, address: Value, held: Value) -> Value:
    handle = Execute(address).handle
    table = table_of(handle)
    with k.when(table.settings.eq(0)):
        k.return_(ask_python(k, _run_in_python, handle, held))
    inputs = _addresses(k, table.arguments, table.argument_count, held)
    outputs = _addresses(k, table.results, table.result_count, _result_place(table, held, 0))
    status = k.call(invoke, table.settings, inputs, outputs)
    k.return_if(status.eq(RunStatus.OK), 0)
    k.return_if(status.eq(RunStatus.OUT_OF_MEMORY), OUT_OF_MEMORY)
    with holding_gil(k):
        error = k.call(take_exception, status.eq(RunStatus.INTERRUPTED))
    return error


def _hand_over(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    """Make a buffer of each result's storage."""
    call = Execute(address)
    table, buffers = table_of(call.handle), k.load(call.result_lists + device * WORD)
    home = k.load(table.devices + device * WORD)
    with k.loop(0, table.result_count) as i:
        place = _result_place(table, held, i)
        buffer = k.call(new_buffer, Row.nth(table.results, i).address, k.load(place), home)
        k.store(place, 0)
        k.store(buffers + i * WORD, buffer)
        with k.when(buffer.eq(0)):
            with k.loop(0, i) as made:
                k.call(discard, k.load(buffers + made * WORD))
            k.return_(OUT_OF_MEMORY)
    with k.when(call.events.ne(0)):
        k.store(call.events + device * WORD, READY)


def _drop_unfinished(k: RuntimeFunction, address: Value, held: Value, device: Value) -> None:
    table = table_of(Execute(address).handle)
    with k.loop(0, table.result_count) as i, k.when(Row.nth(table.results, i).place.ne(NOWHERE)):
        k.call(drop, k.load(_result_place(table, held, i)))
        k.store(_result_place(table, held, i), 0)


def _addresses(k: RuntimeFunction, rows: Value, count: Value, held: Value) -> Value:
    addresses = k.stack(count)
    with k.loop(0, count) as i:
        place = Row.nth(rows, i).place
        with k.when(place.ne(NOWHERE)):
            k.store(addresses + place * WORD, Storage(k.load(held + i * WORD)).data)
    return addresses


def _argument(k: RuntimeFunction, address: Value, device: Value, number: Value) -> Buffer:
    return Buffer(k.load(k.load(Execute(address).argument_lists + device * WORD) + number * WORD))


def _result_place(table: Table, held: Value, number: Word) -> Value:
    place: Value = held + (table.argument_count + number) * WORD
    return place


def _run_in_python(handle: int, held: int) -> None:
    run: Callable[[int], None] = object_at(Storage(handle).owned).run
    run(held)
