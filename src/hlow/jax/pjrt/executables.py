"""PJRT's loaded executable: a compiled program, and what Execute must know of it."""

from __future__ import annotations

import copy
import ctypes
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import jax

from hlow.analysis.dynamic_shapes import has_dynamic_shapes
from hlow.backends.backend import Runner
from hlow.backends.cpu import tuning
from hlow.backends.cpu.backend import BACKEND, Image
from hlow.backends.cpu.runtime import interception
from hlow.backends.cpu.runtime.abi import CpuProgram
from hlow.backends.cpu.runtime.allocator import LARGEST
from hlow.backends.cpu.runtime.context import ProgramSettings
from hlow.driver import Build, Input
from hlow.ir import Computation, DType, Module, Shape
from hlow.jax.cache import CacheSlot
from hlow.jax.modules import Lowered
from hlow.jax.pjrt.buffers import ELEMENT_TYPES, move_to_host, on_device, set_contents
from hlow.jax.pjrt.devices import (
    MEMORY_KINDS,
    MEMORY_NAMES,
    PjrtDevice,
    partitioned_signature,
    spread_over,
)
from hlow.jax.pjrt.execution import NOWHERE, Leaf, PjrtExecutable
from hlow.jax.pjrt.protobuf import encoded
from hlow.jax.pjrt.storage import Storage, decref, from_python, incref, make_storage, own
from hlow.jax.pjrt.tiering import Reviews
from hlow.jax.pjrt.work_queue import ROOM
from hlow.jax.watching import WATCHERS, Program
from hlow.llvm.runtime_functions import WORD, address_in, addresses_of, immortal
from hlow.llvm.structs import Words, words_at
from hlow.options import Options
from hlow.runtime.cache import keys
from hlow.runtime.devices import backend_of
from hlow.runtime.host import Host
from hlow.system import store
from hlow.system.compiling import compiling

if TYPE_CHECKING:
    from hlow.backends.code import Code
    from hlow.runtime.collectives.replicas import Replicas

_TYPE_NUMBERS = {dtype: ELEMENT_TYPES.index(dtype) for dtype in ELEMENT_TYPES}
_host_of = cache(Host)  # JAX's programs have no feeds, and keep their other state with their code


class LoadedExecutable:
    """jaxlib may ask about its `native` side at once, and run it after `compile`."""

    def __init__(
        self, lowered: Lowered, devices: Sequence[PjrtDevice], options: Options, saved_code: bytes, *, is_hot: bool
    ) -> None:
        """It is looked up in the cache, and parsed if it is not there. See `generic_program` for `is_hot`."""
        self.device_ids = [device.number for device in devices]
        self._devices = [device.name for device in devices if device.is_addressable]
        if WATCHERS:  # a tool reports on the code that lasts
            options = replace(options, generic_kernels=False)
        self.lowered, self._options, self._is_hot = lowered, options, is_hot
        self._slot = CacheSlot(lowered, options, self.device_ids, len(self._devices) < len(devices))
        hit = self._slot.lookup(saved_code) if set(self._devices) == {"cpu"} else None
        lowered.read(hit.interface if hit else None)
        self._is_cached = hit is not None
        self._may_be_generic = options.generic_kernels and len(devices) == 1 and not saved_code
        self._image: Image | None = hit.image if hit else None
        self.envelope = hit.envelope if hit else b""
        self._spread = spread_over(devices)
        self._pjrt_devices = devices
        self._arrays = _arrays_among(lowered.arguments), _arrays_among(lowered.results)
        self._describe(devices)

    def compile(self) -> None:
        lowered, native, options = self.lowered, self.native, self._options
        inputs, outputs = self._arrays
        donated = frozenset(place for place, number in enumerate(inputs) if number in lowered.donated)
        donations: dict[int, int] = {}
        self._donated = donated
        if not self._devices:  # JAX has every process compile and call it, with no arrays here
            return
        if self._image or (set(self._devices) == {"cpu"} and not has_dynamic_shapes(lowered.module)):
            build = self._build()
            image = self._image or self._new_image(build)
            program, donations = build.linked(image), image.donations
            self._choose_launch(image.program)
            self._image = image._replace(program=replace(image.program, text="")) if image.program.text else image
            native.fill(settings=program.settings.address, scratch_bytes=program.settings.scratch_bytes)
            native.own_run = program.settings.run
            if image.program.generic_calls:
                self._reviews = Reviews(image.program)
                native.fill(calls_left=self._reviews.calls_to_next() + 1, loss=image.program.generic_loss)
            self._watchable = Program(lowered, self._devices, donated, options, program)
        else:
            self._runners = _runners(lowered.module, self._devices, donated, options, self._replicas())
            self._watchable = Program(lowered, self._devices, donated, options, self._runners)
        donors = {outputs[output]: inputs[given] for output, given in donations.items()}
        native.arguments = self._leaves(lowered.arguments, lowered.argument_memories, lowered.donated, {})
        native.results = self._leaves(lowered.results, lowered.result_memories, frozenset(), donors)
        native.aliased_bytes = sum(lowered.results[number].nbytes for number in donors)
        new_bytes = native.result_bytes - native.aliased_bytes
        native.peak_bytes = native.argument_bytes + new_bytes + native.scratch_bytes
        if self._image and native.may_be_queued:
            cost, nbytes = self._image.program.cost, new_bytes + native.scratch_bytes
            cost *= max(1, len(self._devices) / program.settings.processors)
            nbytes *= len(self._devices)
            share = max(cost / tuning.MOST_QUEUED_COST, nbytes / tuning.MOST_QUEUED_BYTES, 1 / tuning.MOST_QUEUED_CALLS)
            native.fill(is_long=cost >= tuning.LEAST_QUEUED_COST, weight=int(min(share, 2) * ROOM))

    def _new_image(self, build: Build) -> Image:
        """One that its slot cannot keep may yet be in the cache by its partitioned form."""
        if self._may_be_generic and (image := BACKEND.generic_image(build.compilation, is_hot=self._is_hot)):
            return image
        return BACKEND.image(build.compilation) if self._slot.can_keep else build.cpu_image()

    def keep(self, envelope: bytes) -> None:
        """Put it in the cache, if it belongs there."""
        self.envelope = envelope
        if self._image and not self._is_cached and self._slot.can_keep:
            self._slot.keep(self._image, envelope)

    def review(self) -> None:
        if self._reviews.is_due():
            self.specialise()
        else:
            self.native.calls_left = self._reviews.calls_to_next()

    def specialise(self) -> Image | None:
        """Give a generic program code of its own, which also takes its place in the cache.

        That belongs to a new executable, since queued calls may still be using this one.
        """
        if not (self._image and self._image.program.generic_calls):
            return self._image
        with compiling(), store.switched(keys.is_wanted(self._options)):
            successor = copy.copy(self)
            successor._image = image = BACKEND.image(self._build().compilation)
            successor._describe(self._pjrt_devices)
            successor.compile()
            handle = successor.new_handle()
            weakref.finalize(self, from_python(decref), handle).atexit = False
            self._image = successor._image
            self.native.fill(successor=handle, calls_left=0)
            if self._slot.can_keep:
                self._slot.keep(image, self.envelope)
        return image

    def _choose_launch(self, program: CpuProgram) -> None:
        needs_python = bool(program.requests) and (self._spread is not None or not _are_collectives(program.requests))
        self.native.runs_alone = len(self._devices) == 1 and not (self._spread and needs_python)
        self.native.may_be_queued = not needs_python and _may_be_queued(program)
        if len(self._devices) > 1 and not needs_python:
            from hlow.runtime.collectives.device_threads import has_threads, launch

            self.native.launch, self.native.has_threads = addresses_of(launch, has_threads)

    def saved_code(self) -> bytes:
        """Empty if there is no machine code that can be kept."""
        image = self.specialise()
        return self._slot.packed(image) if image else b""

    def text(self) -> str:
        """The HLO that the passes leave; or on several devices the partitioner, while collectives are still HLO's."""
        code = self._code() if len(self.device_ids) == 1 else None
        return str(Module(self.lowered.module.name, code.fused) if code else self.lowered.module)

    def costs(self) -> dict[str, float]:
        from hlow.tools.inspection.xla_costs import costs_of

        code = self._code()
        return costs_of(self.lowered.module, code.plan if code else None)

    def new_handle(self) -> int:
        storage = make_storage(0)
        storage.data = self.native.address
        own(storage, self)
        return int(storage.address)

    def run(self, held: int) -> None:
        """Run from Python, given for each device the storage of each argument and each result."""
        count = len(self.lowered.arguments) + len(self.lowered.results)
        storage = [Storage(address) for address in words_at(held, count * len(self._devices))]
        if len(self.device_ids) == 1:
            self._run_on(self._devices[0], storage)
        else:
            # After one replica fails, another may outlast this call; so each has references of its own.
            by_device = [_References(storage[i * count :][:count]) for i in range(len(self._devices))]
            self._run_together([partial(self._run_on, device, its) for device, its in zip(self._devices, by_device)])

    def _replicas(self) -> Replicas | None:
        if (count := len(self.device_ids)) == 1:
            return None
        from hlow.runtime.collectives.replicas import Replicas  # a program on one device imports no collectives

        return Replicas(self.lowered.interface, count, self._spread)

    def _run_together(self, jobs: Sequence[Callable[[], None]]) -> None:
        from hlow.runtime.collectives.threads import run_together

        (self._spread.run if self._spread else run_together)(jobs)

    def run_code(self, held: int, addresses: int) -> None:
        """Run the machine code on a Python thread for each device, given too the addresses of its arrays."""
        count = len(self.lowered.arguments) + len(self.lowered.results)

        def job(first: int) -> Callable[[], None]:
            storage = _References([Storage(address) for address in words_at(held + first * WORD, count)])
            return partial(self._call_code, storage, Words(words_at(addresses + first * WORD, count)))

        self._run_together([job(i * count) for i in range(len(self._devices))])

    def _call_code(self, _: _References, addresses: Words) -> None:
        """After one device fails, another may outlast the call; so each holds all that it uses."""
        outputs = addresses.address + len(self.lowered.arguments) * WORD
        interception.call(ProgramSettings(self.native.settings), addresses.address, outputs)

    def _build(self) -> Build:
        return Build(self.lowered.input, self._options, _host_of(self._devices[0]), self._donated, self._replicas())

    def _code(self) -> Code | None:
        """The pipeline is run again, since what it leaves is too large to keep."""
        if not self._devices or self._devices[0] == "interpreter":
            return None
        with compiling():
            return backend_of(self._devices[0]).generate(self._build().compilation)

    def _run_on(self, device: str, storage: Sequence[Storage]) -> None:
        arguments = self.lowered.arguments
        inputs, outputs = self._arrays
        stays = [kind == "device" for kind in self.lowered.argument_memories]
        values = self._runners[device](*[on_device(storage[i], arguments[i], device, stays=stays[i]) for i in inputs])
        for number, value in zip(outputs, values, strict=True):
            result = storage[len(arguments) + number]
            result.data = address_in(value) if device == "cpu" else 0
            set_contents(result, value)
            if self.lowered.result_memories[number] != "device":
                move_to_host(result)

    def _leaves(
        self, shapes: Sequence[Shape], memories: Sequence[str], donated: frozenset[int], donors: dict[int, int]
    ) -> int:
        memory = self._kept([0] * (len(shapes) * Leaf.nbytes // WORD))
        places = {number: place for place, number in enumerate(_arrays_among(shapes))}
        for number, shape in enumerate(shapes):
            Leaf.nth(memory, number).fill(
                type=_TYPE_NUMBERS[shape.dtype],
                size=min(shape.nbytes, LARGEST + 1),
                rank=shape.rank,
                dims=self._kept(shape.dims),
                place=places.get(number, NOWHERE),
                memory=MEMORY_KINDS.index(memories[number]),
                is_donated=number in donated,
                donor=donors.get(number, NOWHERE),
            )
        return memory

    def _describe(self, devices: Sequence[PjrtDevice]) -> None:
        module, arguments, results = self.lowered.interface, self.lowered.arguments, self.lowered.results
        self._memory: list[object] = []
        self.native = native = PjrtExecutable.new(argument_count=len(arguments), result_count=len(results))
        own = {partition: device.address for partition, device in enumerate(devices) if device.is_addressable}
        native.fill(devices=self._kept([*own.values()]), device_count=len(own), partition_count=len(devices))
        # Each is two 32-bit numbers: the replica, and then the partition.
        native.logical_ids = self._kept([partition << 32 for partition in own])
        native.assignment, native.assignment_length = _assignment_of(tuple(self.device_ids))
        if len(devices) > 1:
            signature = partitioned_signature(arguments, results, module.partitioning)
            native.signature, native.signature_length = self._kept_bytes(signature)
        native.name, native.name_length = self._kept_bytes(module.name.encode())
        native.fill(
            memory_kinds=self._kept([MEMORY_NAMES[kind] for kind in self.lowered.result_memories]),
            memory_kind_lengths=self._kept([len(kind) for kind in self.lowered.result_memories]),
            argument_bytes=sum(shape.nbytes for shape in arguments),
            result_bytes=sum(shape.nbytes for shape in results),
        )

    def _kept(self, numbers: Sequence[int]) -> int:
        words = Words(numbers)
        self._memory.append(words)
        return words.address

    def _kept_bytes(self, data: bytes) -> tuple[int, int]:
        self._memory.append(memory := ctypes.create_string_buffer(data))
        return ctypes.addressof(memory), len(data)


class _References(list[Storage]):
    """Storage that lasts as long as this list does."""

    def __init__(self, storage: Sequence[Storage]) -> None:
        super().__init__(storage)
        for address in filter(None, (each.address for each in storage)):
            from_python(incref)(address)
            weakref.finalize(self, from_python(decref), address).atexit = False


@cache
def _assignment_of(device_ids: tuple[int, ...]) -> tuple[int, int]:
    """The address and length of a serialised DeviceAssignmentProto: one replica, with a partition on each device."""
    data = encoded({1: 1, 2: len(device_ids), 3: [{1: number} for number in device_ids]})
    return ctypes.addressof(immortal(ctypes.create_string_buffer(data))), len(data)


def _are_collectives(requests: Sequence[Computation]) -> bool:
    from hlow.passes.sharding.primitives import COLLECTIVE, NUMBER

    return all(x.root.attrs.get("custom_call_target") in (COLLECTIVE, NUMBER) for x in requests)


def _may_be_queued(program: CpuProgram) -> bool:
    """Ctrl-C could not stop a long loop there, and BLAS's threads might be taken away from under it."""
    is_bounded = program.cost < (tuning.MOST_QUEUED_COST if program.has_loops else math.inf)
    is_wanted = bool(jax.config.read("jax_cpu_enable_async_dispatch"))  # type: ignore[no-untyped-call]
    return is_wanted and is_bounded and not program.imports


def _runners(
    module: Module, devices: Sequence[str], donated: frozenset[int], options: Options, replicas: Replicas | None
) -> dict[str, Runner]:
    from hlow.api.executable import Executable, replica_on

    if devices[0] == "cpu":
        donated = frozenset()  # its arguments are views of storage, which a result must not outlive
    if replicas is None:
        return {devices[0]: Executable(Input.of(module), devices[0], donated, options)}
    return {device: replica_on(module, device, donated, options, replicas) for device in dict.fromkeys(devices)}


def _arrays_among(shapes: Sequence[Shape]) -> list[int]:
    """The indices of those that are not tokens."""
    return [number for number, shape in enumerate(shapes) if shape.dtype is not DType.TOKEN]
