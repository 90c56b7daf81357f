"""PJRT's devices, and the device assignment and shardings of a program that runs on several."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from hlow.ir import Shape
from hlow.ir.dtypes import DType
from hlow.ir.sharding import WHOLE, Partitioning, Sharding
from hlow.llvm.runtime_functions import c_string, immortal
from hlow.llvm.structs import Field, Struct, Words
from hlow.runtime.collectives.joining import JobDevice
from hlow.runtime.devices import backend_of

if TYPE_CHECKING:
    from hlow.runtime.collectives.spread import Spread

MEMORY_KINDS = "device", "pinned_host", "unpinned_host"
MEMORY_NAMES = {kind: c_string(kind) for kind in MEMORY_KINDS}


class PjrtDevice(Struct):
    """One of a device's memories. The handle of the first serves as the device and its description too."""

    itself = Field()  # the device
    list_of_itself = Field()
    memories = Field()  # the device's, in the order of `MEMORY_KINDS`
    memory_count = Field()
    memory_id = Field()
    kind = Field()
    kind_length = Field()
    kind_id = Field()
    is_gpu_memory = Field()
    one = Field()
    number = Field()
    hardware_id = Field()
    process = Field()
    is_addressable = Field()  # by this process
    label = Field()  # its `str`
    label_length = Field()
    text = Field()  # its `repr`
    text_length = Field()
    model = Field()  # its `device_kind`
    model_length = Field()
    wait = Field()  # see `Backend.waiter`; or 0
    wait_argument = Field()

    name: str  # hlow's
    in_job: JobDevice


def new_devices(platform: str, job: Sequence[JobDevice], process: int) -> list[PjrtDevice]:
    devices, counts = [], Counter[int]()
    is_distributed = any(each.process != process for each in job)
    model = f"hlow {job[0].name}"
    for number, each in enumerate(job):
        name, is_addressable = each.name, each.process == process
        hardware_id = int(name.partition(":")[2] or counts[each.process])
        counts[each.process] += 1
        if platform.startswith("hlow"):
            label = text = f"HlowDevice({name})" if len(job) == 1 else f"HlowDevice({name}, id={number})"
        else:  # as XLA's, since checkpoints and libraries know a device by these
            shown = number if is_distributed else hardware_id
            label, text = f"{platform}:{shown}", f"{platform.capitalize()}Device(id={shown})"
        wait, wait_argument = (is_addressable and backend_of(name).waiter(name)) or (0, 0)
        device, *_ = memories = [
            PjrtDevice.forever(one=1, number=number, hardware_id=hardware_id) for _ in MEMORY_KINDS
        ]
        listed = immortal(Words(memory.address for memory in memories))
        for i, (memory, kind) in enumerate(zip(memories, MEMORY_KINDS)):
            suffix = f":{kind}" if i else ""
            memory.fill(itself=device.address, list_of_itself=device.field_address("itself"))
            memory.fill(memories=listed.address, memory_count=len(memories), memory_id=number * len(memories) + i)
            memory.fill(kind=MEMORY_NAMES[kind], kind_length=len(kind), kind_id=i)
            memory.fill(text=c_string(text + suffix), text_length=len(text + suffix))
            memory.fill(label=c_string(label + suffix), label_length=len(label + suffix))
            memory.fill(wait=wait, wait_argument=wait_argument)
        device.fill(process=each.process, is_addressable=is_addressable, is_gpu_memory=name.startswith("cuda:"))
        device.fill(model=c_string(model), model_length=len(model))
        device.name, device.in_job = name, each
        devices.append(device)
    return devices


def spread_over(devices: Sequence[PjrtDevice]) -> Spread | None:
    """How they lie on the job's ranks, unless all are this process's."""
    if all(device.is_addressable for device in devices):
        return None
    from hlow.runtime.collectives.mpi import Member, world
    from hlow.runtime.collectives.spread import Spread

    members = [Member(device.in_job.rank, device.number) for device in devices]
    return Spread(world(), members, [device.in_job.gpu for device in devices])


def partitioned_signature(arguments: Sequence[Shape], results: Sequence[Shape], partitioning: Partitioning) -> bytes:
    """MLIR for a partition's program with no body to speak of. From it jaxlib learns how each array is sharded."""
    inputs = list(map(_as_hlo, partitioning.inputs))
    outputs = list(map(_as_hlo, partitioning.outputs))
    listed = ", ".join(f'"{sharding}"' for sharding in inputs)
    output = outputs[0] if len(outputs) == 1 else "{" + (", ".join(outputs) or "{replicated}") + "}"
    parameters = ", ".join(f"%x{i}: {_as_mlir(shape)}" for i, shape in enumerate(arguments))
    types = ", ".join(map(_as_mlir, results))
    names = ", ".join(f"%y{i}" for i in range(len(results)))
    body = (
        f"{names} = stablehlo.custom_call @hlow() : () -> ({types})\n return {names} : {types}" if results else "return"
    )
    return f"""
        module attributes {{mhlo.spmd_parameters_shardings = [{listed}], mhlo.spmd_output_sharding = "{output}"}} {{
          func.func @main({parameters}) -> ({types}) {{ {body} }}
        }}""".encode()


def _as_mlir(shape: Shape) -> str:
    if shape.dtype is DType.TOKEN:
        return "!stablehlo.token"
    return f"tensor<{''.join(f'{n}x' for n in shape.dims)}{shape.dtype.mlir}>"


def _as_hlo(sharding: Sharding) -> str:
    return str(sharding._replace(manual=WHOLE))
