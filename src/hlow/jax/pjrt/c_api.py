"""The table of the PJRT C API's functions. In XLA: PJRT_Api, in pjrt_c_api.h."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

from hlow import __version__
from hlow.ir.dtypes import S32
from hlow.jax.pjrt import buffers, sharing, work_queue
from hlow.jax.pjrt.buffers import PjrtBuffer, QueryArgs
from hlow.jax.pjrt.devices import PjrtDevice
from hlow.jax.pjrt.errors import UNIMPLEMENTED, Args, ErrorCode, PjrtError, ask_python, destroy_error, fixed_error
from hlow.jax.pjrt.executables import LoadedExecutable
from hlow.jax.pjrt.execution import executable_of, execute
from hlow.jax.pjrt.storage import decref, incref, object_at
from hlow.llvm.runtime_functions import WORD, Function, RuntimeFunction, Word, addresses_of, c_string, immortal
from hlow.llvm.structs import Bytes, Field, Struct, Words, words_at
from hlow.llvm.symbols import Symbol
from hlow.llvm.values import Value
from hlow.system.capsules import new_capsule

_MINOR_VERSION = 80  # from some later one on, jaxlib looks inside handles
_SLOTS = 512  # jaxlib does not always check how many there are, so there are plenty
MARK = "hlow_compiled_"  # all that an executable serialises to; with a number, it names one that is ready to be loaded
_MARK = Symbol("mark", c_string(MARK))
_NO_SUCH_DEVICE = fixed_error(ErrorCode.INVALID_ARGUMENT, "There is no such device")
_DEVICE_FAILED = fixed_error(ErrorCode.INTERNAL, "A program failed on the device")


class CompileArgs(Args):
    program = Field()
    options = Bytes(2 * WORD)
    executable = Field()


class DeserialiseArgs(Args):
    start = Field()
    length = Field()
    executable = Field()


class PjrtProgram(Struct):
    head = Bytes(2 * WORD)
    start = Field()
    length = Field()
    format = Field()
    format_length = Field()


class LookupArgs(Args):
    number = Field(S32)
    device = Field()


class PjrtClient(Struct):
    name = Field()
    name_length = Field()
    version = Field()
    version_length = Field()
    process = Field()
    devices = Field()
    device_count = Field()
    own_devices = Field()  # those that this process can address
    own_device_count = Field()
    memories = Field()  # theirs
    memory_count = Field()
    load = Field()  # as `make_api` is given it


class CreateArgs(Args):
    unused = Bytes(5 * WORD)
    client = Field()


def make_api(platform: str, devices: Sequence[PjrtDevice], load: Callable[[bytes], LoadedExecutable]) -> object:
    """A capsule with the table. `load` is given MLIR bytecode to compile, or a serialised executable."""
    unimplemented, *addresses, _ = addresses_of(_unimplemented, *_FUNCTIONS.values(), work_queue.pause)
    work_queue.open_queue()
    client = _new_client(platform, devices, load)
    # The only function with no handle to tell the platform by. jaxlib calls it once, with no lock held.
    create = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(lambda x: CreateArgs(x).fill(client=client.address))
    slots = dict(zip(_FUNCTIONS, addresses))
    slots[10] = ctypes.cast(immortal(create), ctypes.c_void_p).value or 0  # Client_Create
    head = [(5 + _SLOTS) * WORD, 0, 3 * WORD, 0, _MINOR_VERSION << 32]
    table = immortal(Words(head + [slots.get(slot, unimplemented) for slot in range(_SLOTS)]))
    return immortal(new_capsule(table.address, c_string("pjrt_c_api"), None))


def _new_client(platform: str, devices: Sequence[PjrtDevice], load: Callable[[bytes], LoadedExecutable]) -> PjrtClient:
    own, version = [device for device in devices if device.is_addressable], f"hlow {__version__}"
    handles, own_handles = (immortal(Words(device.address for device in each)).address for each in (devices, own))
    memories = [memory for device in own for memory in words_at(device.memories, device.memory_count)]
    client = PjrtClient.forever(name=c_string(platform), name_length=len(platform), process=own[0].process)
    client.fill(version=c_string(version), version_length=len(version), load=id(immortal(load)))
    client.fill(devices=handles, device_count=len(devices), own_devices=own_handles, own_device_count=len(own))
    client.fill(memories=immortal(Words(memories)).address, memory_count=len(memories))
    return client


def _look_up(among: str, count: str, field: str) -> Function:
    """A function that finds a device in one of the client's lists."""

    def look_up(k: RuntimeFunction, arguments: Value) -> Word:
        call = LookupArgs(arguments)
        client = PjrtClient(call.handle)
        with k.loop(0, getattr(client, count)) as i:
            call.device = device = k.load(getattr(client, among) + i * WORD)
            k.return_if(getattr(PjrtDevice(device), field).eq(call.number), 0)
        return _NO_SUCH_DEVICE

    return look_up


def _compile(k: RuntimeFunction, arguments: Value) -> Value:
    return ask_python(k, _compile_in_python, arguments)


def _compile_in_python(arguments: int) -> None:
    call = CompileArgs(arguments)
    code, load = PjrtProgram(call.program), object_at(PjrtClient(call.handle).load)
    call.executable = load(ctypes.string_at(code.start, code.length)).new_handle()


def _deserialise(k: RuntimeFunction, arguments: Value) -> Value:
    return ask_python(k, _deserialise_in_python, arguments)


def _deserialise_in_python(arguments: int) -> None:
    call = DeserialiseArgs(arguments)
    load = object_at(PjrtClient(call.handle).load)
    call.executable = load(ctypes.string_at(call.start, call.length)).new_handle()


def _device_of(buffer: Value) -> PjrtDevice:
    return PjrtDevice(PjrtBuffer(buffer).device)


def _ready_event(k: RuntimeFunction, arguments: Value) -> None:
    query = QueryArgs(arguments)
    device = _device_of(query.handle)
    with k.when(device.wait.ne(0)):
        k.return_if(k.call(device.wait, device.wait_argument, returns=S32).ne(0), _DEVICE_FAILED)
    query.answer = k.call(buffers.ready_event, query.handle)


def _assignment(k: RuntimeFunction, arguments: Value) -> None:
    query = QueryArgs(arguments)
    native = executable_of(query.handle)
    for i, word in enumerate((native.assignment, native.assignment_length, 0, k.address_of(_nothing))):
        k.store(query.field_address("answer") + i * WORD, word)


def _optimised_program(k: RuntimeFunction, arguments: Value) -> None:
    """It is called twice: for the length, and then with memory for the text."""
    call = CompileArgs(arguments)
    native, program = executable_of(call.handle), PjrtProgram(call.program)
    k.return_if(native.signature.eq(0), UNIMPLEMENTED)
    program.fill(length=native.signature_length, format=k.string("mlir"), format_length=len("mlir"))
    with k.when(program.start.ne(0)):
        k.call("memcpy", program.start, native.signature, native.signature_length)


@functools.cache
def _constant(*answers: int | Function, skipping: int = 1) -> Function:
    """A function that always gives the same words, after `skipping` words of input. Narrower ones are padded."""

    def answer(k: RuntimeFunction, arguments: Value) -> None:
        for i, word in enumerate(answers):
            place = Args(arguments).field_address("handle") + (skipping + i) * WORD
            k.store(place, word if isinstance(word, int) else k.address_of(word))

    return answer


def _getter(view: Callable[[Value], Struct], *fields: str) -> Function:
    """A function that gives these fields of its handle."""

    def relay(k: RuntimeFunction, arguments: Value) -> None:
        query = QueryArgs(arguments)
        record = view(query.handle)
        for i, field in enumerate(fields):
            k.store(query.field_address("answer") + i * WORD, getattr(record, field))

    return relay


def _nothing(k: RuntimeFunction, arguments: Value) -> None:
    pass


def _unimplemented(k: RuntimeFunction, arguments: Value) -> Word:
    return UNIMPLEMENTED


def _drop_handle(k: RuntimeFunction, arguments: Value) -> None:
    k.call(decref, Args(arguments).handle)


def _share_handle(k: RuntimeFunction, arguments: Value) -> None:
    query = QueryArgs(arguments)
    incref(k, query.handle)
    query.answer = query.handle


_MEMORY_USE = "code_bytes", "argument_bytes", "result_bytes", "aliased_bytes", "scratch_bytes"
_HOST_MEMORY_USE = ("zero",) * 5

# By their places in `PJRT_Api`.
_FUNCTIONS: dict[int, Function] = {
    0: destroy_error,  # Error_Destroy
    1: _getter(PjrtError, "message", "length"),  # Error_Message
    2: _getter(PjrtError, "code"),  # Error_GetCode
    3: _nothing,  # Plugin_Initialize
    4: _constant(0, 0, skipping=0),  # Plugin_Attributes
    **dict.fromkeys((5, 7), _nothing),  # Event_{Destroy,Error}
    6: work_queue.is_ready,  # Event_IsReady
    8: work_queue.await_event,  # Event_Await
    9: work_queue.on_ready,  # Event_OnReady
    11: _nothing,  # Client_Destroy
    12: _getter(PjrtClient, "name", "name_length"),  # Client_PlatformName
    13: _getter(PjrtClient, "process"),  # Client_ProcessIndex
    14: _getter(PjrtClient, "version", "version_length"),  # Client_PlatformVersion
    15: _getter(PjrtClient, "devices", "device_count"),  # Client_Devices
    16: _getter(PjrtClient, "own_devices", "own_device_count"),  # Client_AddressableDevices
    17: _look_up("devices", "device_count", "number"),  # Client_LookupDevice
    18: _look_up("own_devices", "own_device_count", "hardware_id"),  # Client_LookupAddressableDevice
    19: _getter(PjrtClient, "memories", "memory_count"),  # Client_AddressableMemories
    20: _compile,  # Client_Compile
    22: buffers.from_host,  # Client_BufferFromHostBuffer
    23: _getter(PjrtDevice, "number"),  # DeviceDescription_Id
    24: _getter(PjrtDevice, "process"),  # DeviceDescription_ProcessIndex
    25: _constant(0, 0),  # DeviceDescription_Attributes
    26: _getter(PjrtDevice, "model", "model_length"),  # DeviceDescription_Kind
    **dict.fromkeys((27, 37), _getter(PjrtDevice, "label", "label_length")),  # {DeviceDescription,Memory}_DebugString
    **dict.fromkeys((28, 38), _getter(PjrtDevice, "text", "text_length")),  # {DeviceDescription,Memory}_ToString
    **dict.fromkeys((29, 33), _getter(PjrtDevice, "itself")),  # Device_{GetDescription,DefaultMemory}
    30: _getter(PjrtDevice, "is_addressable"),  # Device_IsAddressable
    31: _getter(PjrtDevice, "hardware_id"),  # Device_LocalHardwareId
    32: _getter(PjrtDevice, "memories", "memory_count"),  # Device_AddressableMemories
    35: _getter(PjrtDevice, "memory_id"),  # Memory_Id
    36: _getter(PjrtDevice, "kind", "kind_length"),  # Memory_Kind
    39: _getter(PjrtDevice, "list_of_itself", "one"),  # Memory_AddressableByDevices
    40: _drop_handle,  # Executable_Destroy
    41: _getter(executable_of, "name", "name_length"),  # Executable_Name
    42: _constant(1),  # Executable_NumReplicas
    43: _getter(executable_of, "partition_count"),  # Executable_NumPartitions
    44: _getter(executable_of, "result_count"),  # Executable_NumOutputs
    45: _getter(executable_of, "code_bytes"),  # Executable_SizeOfGeneratedCodeInBytes
    47: _getter(executable_of, "result_count", "memory_kinds", "memory_kind_lengths"),  # Executable_OutputMemoryKinds
    48: _optimised_program,  # Executable_OptimizedProgram
    49: _constant(_MARK, len(MARK), 0, _nothing),  # Executable_Serialize
    50: _drop_handle,  # LoadedExecutable_Destroy
    51: _share_handle,  # LoadedExecutable_GetExecutable
    52: _getter(executable_of, "devices", "device_count"),  # LoadedExecutable_AddressableDevices
    53: _nothing,  # LoadedExecutable_Delete
    54: _constant(False),  # LoadedExecutable_IsDeleted
    55: execute,  # LoadedExecutable_Execute
    56: _deserialise,  # Executable_DeserializeAndLoad
    58: buffers.destroy,  # Buffer_Destroy
    59: _getter(PjrtBuffer, "type"),  # Buffer_ElementType
    **dict.fromkeys((60, 61), _getter(PjrtBuffer, "dims", "rank")),  # Buffer_{,Unpadded}Dimensions
    62: _constant(0, 0),  # Buffer_DynamicDimensionIndices
    64: _getter(PjrtBuffer, "size"),  # Buffer_OnDeviceSizeInBytes
    65: _getter(_device_of, "itself"),  # Buffer_Device
    66: _getter(PjrtBuffer, "device"),  # Buffer_Memory
    67: buffers.delete,  # Buffer_Delete
    68: buffers.is_deleted,  # Buffer_IsDeleted
    **dict.fromkeys((69, 92), buffers.copy),  # Buffer_CopyTo{Device,Memory}
    70: buffers.to_host,  # Buffer_ToHostBuffer
    # Said of a GPU's buffers too, which are copied when viewed: jaxlib's other way to the host is not safe from Python.
    71: _constant(True),  # Buffer_IsOnCpu
    72: _ready_event,  # Buffer_ReadyEvent
    73: sharing.device_pointer,  # Buffer_UnsafePointer
    74: buffers.add_external_reference,  # Buffer_IncreaseExternalReferenceCount
    75: buffers.drop_external_reference,  # Buffer_DecreaseExternalReferenceCount
    76: buffers.pointer,  # Buffer_OpaqueDeviceMemoryDataPointer
    93: sharing.view,  # Client_CreateViewOfDeviceBuffer
    96: _getter(executable_of, *_MEMORY_USE, *_HOST_MEMORY_USE, "peak_bytes"),  # Executable_GetCompiledMemoryStats
    97: _getter(PjrtDevice, "kind_id"),  # Memory_Kind_Id
    117: _assignment,  # LoadedExecutable_GetDeviceAssignment
    128: _constant(0, 0, 0, _nothing),  # Device_GetAttributes
    130: _getter(executable_of, "logical_ids", "device_count"),  # LoadedExecutable_AddressableDeviceLogicalIds
    132: _nothing,  # Error_ForEachPayload
}
