"""The table of the C API's functions."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

from hlow import __version__
from hlow.ir.dtypes import S32
from hlow.jax.pjrt import buffers
from hlow.jax.pjrt.buffers import READY, Buffer, Query
from hlow.jax.pjrt.executables import MEMORY_KIND, Loaded
from hlow.jax.pjrt.execution import execute, table_of
from hlow.jax.pjrt.failures import UNIMPLEMENTED, Arguments, Code, Error, ask_python, destroy_error, fixed_error
from hlow.jax.pjrt.placement import Device
from hlow.jax.pjrt.storage import drop, hold
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word, addresses_of, c_string, immortal
from hlow.llvm.structs import Bytes, Field, Struct, Words
from hlow.llvm.values import Value

_MINOR_VERSION = 80  # from some later one on, jaxlib looks inside handles
_SLOTS = 512  # jaxlib does not always check how many there are, so there are plenty
_MLIR = c_string("mlir")
_NO_SUCH_DEVICE = fixed_error(Code.INVALID_ARGUMENT, "There is no such device")
_DEVICE_FAILED = fixed_error(Code.INTERNAL, "A program failed on the device")


class Compile(Arguments):
    program = Field()
    options = Bytes(2 * WORD)
    executable = Field()


class Program(Struct):
    head = Bytes(2 * WORD)
    start = Field()
    length = Field()
    format = Field()
    format_length = Field()


class Lookup(Arguments):
    number = Field(S32)
    device = Field()


class OnReady(Arguments):
    callback = Field()
    argument = Field()


def make_table(platform: str, devices: Sequence[Device], load: Callable[[bytes], Loaded]) -> object:
    """A capsule with the table. `load` compiles MLIR bytecode."""
    functions = {**_SHARED, **_describing(platform, devices), 20: _compiling(load)}  # Client_Compile
    unimplemented, *addresses = addresses_of(_unimplemented, *functions.values())
    slots = dict(zip(functions, addresses))
    head = [(5 + _SLOTS) * WORD, 0, 3 * WORD, 0, _MINOR_VERSION << 32]
    table = immortal(Words(head + [slots.get(slot, unimplemented) for slot in range(_SLOTS)]))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(("PyCapsule_New", ctypes.pythonapi))
    return immortal(new_capsule(table.address, c_string("pjrt_c_api"), None))


def _describing(platform: str, devices: Sequence[Device]) -> dict[int, Function]:
    """The functions that say what the platform is."""
    handles = immortal(Words(device.address for device in devices)).address

    def look_up(k: RuntimeFunction, arguments: Value) -> None:
        call = Lookup(arguments)
        k.return_if((call.number < 0) | (call.number >= len(devices)), _NO_SUCH_DEVICE)
        call.device = k.load(handles + call.number * WORD)

    return {
        10: _answering(handles, skipping=6),  # Client_Create
        12: _saying(platform),  # Client_PlatformName
        14: _saying(f"hlow {__version__}"),  # Client_PlatformVersion
        # Client_{Devices,AddressableDevices,AddressableMemories}
        **dict.fromkeys((15, 16, 19), _answering(handles, len(devices))),
        **dict.fromkeys((17, 18), look_up),  # Client_Lookup{,Addressable}Device
        26: _saying(f"hlow {devices[0].name}"),  # DeviceDescription_Kind
    }


def _compiling(load: Callable[[bytes], Loaded]) -> Function:
    def in_python(arguments: int) -> None:
        call = Compile(arguments)
        code = Program(call.program)
        call.executable = load(ctypes.string_at(code.start, code.length)).new_handle()

    return lambda k, arguments: ask_python(k, in_python, arguments)


def _ready_event(k: RuntimeFunction, arguments: Value) -> None:
    query = Query(arguments)
    device = Device(Buffer(query.handle).device)
    with k.when(device.wait.ne(0)):
        k.return_if(k.call(device.wait, device.wait_argument, returns=S32).ne(0), _DEVICE_FAILED)
    query.answer = READY


def _assignment(k: RuntimeFunction, arguments: Value) -> None:
    query = Query(arguments)
    table = table_of(query.handle)
    for i, word in enumerate((table.assignment, table.assignment_length, 0, k.address_of(_nothing))):
        k.store(query.field_address("answer") + i * WORD, word)


def _optimised_program(k: RuntimeFunction, arguments: Value) -> None:
    """It is called twice: for the length, and then with memory for the text."""
    call = Compile(arguments)
    table, program = table_of(call.handle), Program(call.program)
    k.return_if(table.signature.eq(0), UNIMPLEMENTED)
    program.fill(length=table.signature_length, format=_MLIR, format_length=len("mlir"))
    with k.when(program.start.ne(0)):
        k.call("memcpy", program.start, table.signature, table.signature_length)


@functools.cache
def _answering(*answers: int | Function, skipping: int = 1) -> Function:
    """A function that always gives the same words, after `skipping` words of input. Narrower ones are padded."""

    def answer(k: RuntimeFunction, arguments: Value) -> None:
        for i, word in enumerate(answers):
            place = Arguments(arguments).field_address("handle") + (skipping + i) * WORD
            k.store(place, word if isinstance(word, int) else k.address_of(word))

    return answer


def _saying(text: str) -> Function:
    return _answering(c_string(text), len(text))


def _relaying(view: Callable[[Value], Struct], *fields: str) -> Function:
    """A function that gives these fields of its handle."""

    def relay(k: RuntimeFunction, arguments: Value) -> None:
        query = Query(arguments)
        record = view(query.handle)
        for i, field in enumerate(fields):
            k.store(query.field_address("answer") + i * WORD, getattr(record, field))

    return relay


def _nothing(k: RuntimeFunction, arguments: Value) -> None:
    pass


def _unimplemented(k: RuntimeFunction, arguments: Value) -> Word:
    return UNIMPLEMENTED


def _on_ready(k: RuntimeFunction, arguments: Value) -> None:
    call = OnReady(arguments)
    k.call(call.callback, 0, call.argument)


def _drop_handle(k: RuntimeFunction, arguments: Value) -> None:
    k.call(drop, Arguments(arguments).handle)


def _share_handle(k: RuntimeFunction, arguments: Value) -> None:
    query = Query(arguments)
    hold(k, query.handle)
    query.answer = query.handle


_MEMORY_USE = "code_bytes", "argument_bytes", "result_bytes", "aliased_bytes", "scratch_bytes"
_HOST_MEMORY_USE = ("zero",) * 5

# By their places in `PJRT_Api`.
_SHARED: dict[int, Function] = {
    0: destroy_error,  # Error_Destroy
    1: _relaying(Error, "message", "length"),  # Error_Message
    2: _relaying(Error, "code"),  # Error_GetCode
    3: _nothing,  # Plugin_Initialize
    4: _answering(0, 0, skipping=0),  # Plugin_Attributes
    **dict.fromkeys((5, 7, 8), _nothing),  # Event_{Destroy,Error,Await}
    6: _answering(True),  # Event_IsReady
    9: _on_ready,  # Event_OnReady
    11: _nothing,  # Client_Destroy
    13: _answering(0),  # Client_ProcessIndex
    22: buffers.from_host,  # Client_BufferFromHostBuffer
    **dict.fromkeys((23, 31, 35), _relaying(Device, "number")),  # {DeviceDescription_,Device_LocalHardware,Memory_}Id
    24: _answering(0),  # DeviceDescription_ProcessIndex
    25: _answering(0, 0),  # DeviceDescription_Attributes
    # {DeviceDescription,Memory}_{DebugString,ToString}
    **dict.fromkeys((27, 28, 37, 38), _relaying(Device, "text", "text_length")),
    **dict.fromkeys((29, 33), _relaying(Device, "itself")),  # Device_{GetDescription,DefaultMemory}
    30: _answering(True),  # Device_IsAddressable
    # Device_AddressableMemories, Memory_AddressableByDevices
    **dict.fromkeys((32, 39), _relaying(Device, "list_of_itself", "one")),
    36: _saying(MEMORY_KIND),  # Memory_Kind
    40: _drop_handle,  # Executable_Destroy
    41: _relaying(table_of, "name", "name_length"),  # Executable_Name
    42: _answering(1),  # Executable_NumReplicas
    43: _relaying(table_of, "device_count"),  # Executable_NumPartitions
    44: _relaying(table_of, "result_count"),  # Executable_NumOutputs
    45: _relaying(table_of, "code_bytes"),  # Executable_SizeOfGeneratedCodeInBytes
    47: _relaying(table_of, "result_count", "memory_kinds", "memory_kind_lengths"),  # Executable_OutputMemoryKinds
    48: _optimised_program,  # Executable_OptimizedProgram
    50: _drop_handle,  # LoadedExecutable_Destroy
    51: _share_handle,  # LoadedExecutable_GetExecutable
    52: _relaying(table_of, "devices", "device_count"),  # LoadedExecutable_AddressableDevices
    53: _nothing,  # LoadedExecutable_Delete
    54: _answering(False),  # LoadedExecutable_IsDeleted
    55: execute,  # LoadedExecutable_Execute
    58: buffers.destroy,  # Buffer_Destroy
    59: _relaying(Buffer, "type"),  # Buffer_ElementType
    **dict.fromkeys((60, 61), _relaying(Buffer, "dims", "rank")),  # Buffer_{,Unpadded}Dimensions
    62: _answering(0, 0),  # Buffer_DynamicDimensionIndices
    64: _relaying(Buffer, "size"),  # Buffer_OnDeviceSizeInBytes
    **dict.fromkeys((65, 66), _relaying(Buffer, "device")),  # Buffer_{Device,Memory}
    67: buffers.delete,  # Buffer_Delete
    68: buffers.is_deleted,  # Buffer_IsDeleted
    **dict.fromkeys((69, 92), buffers.copy),  # Buffer_CopyTo{Device,Memory}
    70: buffers.to_host,  # Buffer_ToHostBuffer
    # Said of a GPU's buffers too, which are copied when lent: jaxlib's other way to the host is not safe from Python.
    71: _answering(True),  # Buffer_IsOnCpu
    72: _ready_event,  # Buffer_ReadyEvent
    **dict.fromkeys((73, 76), buffers.pointer),  # Buffer_{UnsafePointer,OpaqueDeviceMemoryDataPointer}
    74: buffers.lend,  # Buffer_IncreaseExternalReferenceCount
    75: buffers.take_back,  # Buffer_DecreaseExternalReferenceCount
    96: _relaying(table_of, *_MEMORY_USE, *_HOST_MEMORY_USE, "peak_bytes"),  # Executable_GetCompiledMemoryStats
    97: _answering(0),  # Memory_Kind_Id
    117: _assignment,  # LoadedExecutable_GetDeviceAssignment
    128: _answering(0, 0, 0, _nothing),  # Device_GetAttributes
    130: _relaying(table_of, "logical_ids", "device_count"),  # LoadedExecutable_AddressableDeviceLogicalIds
    132: _nothing,  # Error_ForEachPayload
}
