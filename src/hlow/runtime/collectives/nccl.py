"""Collectives between the GPUs of MPI ranks, which NCCL queues on the program's own stream. In XLA: NcclCommunicator.

The ranks still have a rendezvous first, on the host, so that nothing is queued that would wait for ever.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import platform
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlow.errors import HlowError
from hlow.ir import Dims, DType, Op
from hlow.passes.sharding.primitives import Collective
from hlow.runtime.collectives import mpi_transfers
from hlow.runtime.collectives.communicator import current
from hlow.runtime.collectives.mpi import Member
from hlow.runtime.collectives.spread import RankCommunicator
from hlow.runtime.custom_calls.registry import register_custom_call
from hlow.runtime.custom_calls.status import set_failure

TARGET = "hlow.nccl"
# The numbers in nccl.h.
_BYTE = 1
_TYPES = {"s32": 2, "u32": 3, "s64": 4, "u64": 5, "f32": 7, "f64": 8}
_REDUCTIONS = {"add": 0, "multiply": 1, "maximum": 2, "minimum": 3}
_ID_BYTES = 128
_communicators: dict[tuple[tuple[Member, ...], int], Any] = {}  # by a group, and a place in it


def reduces(op: Op, dtype: DType) -> bool:
    return op.text in _REDUCTIONS and mpi_transfers.reduces(op, dtype)


def gpu_behind(device: str) -> str | None:
    """A name that no other GPU of the job has, if NCCL can use this device."""
    is_usable = device.startswith("cuda:") and _bindings()
    return f"{platform.node()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {device}" if is_usable else None


def joins(gpus: Sequence[str | None]) -> bool:
    """Whether each replica has NCCL, and a GPU of its own, as NCCL demands."""
    return len(set(gpus) - {None}) == len(gpus)


@functools.cache
def _bindings() -> Any:
    try:
        nccl = importlib.import_module("nccl.bindings.nccl")
        nccl.get_version()  # loads the library itself
    except (ImportError, RuntimeError):
        return None
    return nccl


def _communicator(host: RankCommunicator, group: Dims) -> Any:
    """Made on first use, when the GPU is current and the whole group is here."""
    nccl, place = _bindings(), group.index(host.number)
    if (key := (host.spread.group(group).members, place)) not in _communicators:
        name = np.frombuffer(bytearray(nccl.get_unique_id() if place == 0 else _ID_BYTES), np.uint8)
        name = host.run(Collective("", "broadcast", (group,), "u8", _ID_BYTES), name, np.empty_like(name))
        _communicators[key] = nccl.comm_init_rank(len(group), bytearray(name), place)
    return _communicators[key]


def _queue(collective: Collective, operand: int, result: int, stream: int) -> None:
    """Where the collective leaves zeros, `result` holds them already."""
    host, nccl = current(), _bindings()
    assert isinstance(host, RankCommunicator)
    if not (group := collective.group_of.get(host.number)):
        return
    host.meet(collective, group, None, lambda *_: None)
    place, nbytes = group.index(host.number), collective.size * collective.result.dtype.itemsize
    where = _communicator(host, group), stream
    if collective.kind == "all-reduce":
        dtype, reducer = _TYPES[collective.dtype], _REDUCTIONS[collective.reducer]
        nccl.all_reduce(operand, result, collective.size, dtype, reducer, *where)
    elif collective.kind == "all-gather":
        nccl.all_gather(operand, result, nbytes, _BYTE, *where)
    elif collective.kind == "all-to-all":
        nccl.allto_all(operand, result, nbytes // len(group), _BYTE, *where)
    elif collective.kind == "broadcast":
        nccl.broadcast(operand, result, nbytes, _BYTE, 0, *where)
    else:
        is_ring = group[0] in collective.rings
        nccl.group_start()
        if is_ring or place + 1 < len(group):
            nccl.send(operand, nbytes, _BYTE, (place + 1) % len(group), *where)
        if is_ring or place > 0:
            nccl.recv(result, nbytes, _BYTE, (place - 1) % len(group), *where)
        nccl.group_end()


def _on_stream(stream: int, buffers: Any, opaque: int, length: int, status: int) -> None:
    try:
        _queue(Collective.read(ctypes.string_at(opaque, length)), buffers[0], buffers[1], stream)
    except BaseException as error:  # C lies between this and the caller
        text = ctypes.create_string_buffer((error.message if isinstance(error, HlowError) else repr(error)).encode())
        set_failure(status, ctypes.addressof(text), len(text.value))


_WORD = ctypes.c_size_t
_SIGNATURE = ctypes.CFUNCTYPE(None, _WORD, ctypes.POINTER(_WORD), _WORD, _WORD, _WORD)
for _device in "cuda", "cuda-sim":
    register_custom_call(TARGET, _SIGNATURE(_on_stream), device=_device, convention="stream")
