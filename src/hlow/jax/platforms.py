"""One of hlow's kinds of device as a platform of JAX's."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from jax.errors import JaxRuntimeError
from jax.interpreters.mlir import make_ir_context
from jaxlib import _jax

from hlow.errors import DeviceError
from hlow.ir.trees import Array
from hlow.jax.envelopes import Envelopes
from hlow.jax.modules import Callback, Lowered, PartitionCall, stub_module
from hlow.jax.pjrt.c_api import MARK, make_api
from hlow.jax.pjrt.devices import new_devices, spread_over
from hlow.jax.pjrt.executables import LoadedExecutable
from hlow.jax.watching import COMPILED_BY_AUTHORS
from hlow.options import Options
from hlow.runtime.cache import keys
from hlow.runtime.collectives.joining import JobDevice
from hlow.runtime.devices import backend_of
from hlow.system import store
from hlow.system.background import in_background
from hlow.system.compiling import compiling

_MARK = re.compile(rf"{MARK}(\d+)_".encode())
_OPTIONS = frozenset(option.name for option in dataclasses.fields(Options))


def local_devices(device: str, count: int, visible: str) -> list[str]:
    """`count` of a device that runs on the host; or, for the first GPU, the `visible` ones, which may be `all`."""
    gpus = [name for name in backend_of(device).devices() if name.startswith("cuda:")]
    if device not in gpus:
        return [device] * count
    if device != "cuda:0":
        return [device]
    names = gpus if visible == "all" else [f"cuda:{number.strip()}" for number in visible.split(",")]
    if missing := [name for name in names if name not in gpus]:
        message = f"JAX gives this process {missing[0]}, but it sees only {', '.join(gpus)}"
        raise DeviceError(f"{message}; set JAX_LOCAL_DEVICE_IDS")
    return names


class Platform:
    partition_call: PartitionCall | None = None  # see `Lowered`

    def __init__(self, name: str, device: str, devices: Sequence[JobDevice], process: int) -> None:
        self.device = device
        self._devices = new_devices(name, devices, process)
        self._ready: dict[int, LoadedExecutable] = {}
        self._envelopes = Envelopes()
        self._numbers = itertools.count()
        self.api = make_api(name, self._devices, self._load_bytecode)

    def compile(
        self,
        mlir: Any,
        device_ids: Sequence[int],
        callbacks: Sequence[Callback],
        chosen: Mapping[str, Any],
        hand_to_jaxlib: Callable[[Any], Any],
        open_envelope: Callable[[bytes], Any],
        saved_code: bytes = b"",
    ) -> tuple[Any, LoadedExecutable]:
        """Compile a module, while jaxlib makes its executable of a stub that the plug-in will know.

        Through jaxlib, the program would be rewritten twice over, lose its CHLO ops and its callbacks, and have its
        errors made into jaxlib's.

        Even a stub takes jaxlib longer than all the rest of a small program, so where it can it opens an envelope.
        """
        options = _options_among(chosen)
        number = next(self._numbers)
        with compiling(), store.switched(keys.is_wanted(options)):
            loaded = self._ready[number] = self._read(mlir, device_ids, callbacks, options, saved_code)
            try:
                if envelope := loaded.envelope or self._envelopes.written_for(loaded.lowered, device_ids):
                    loaded.compile()
                    try:
                        executable = open_envelope(envelope + f"{number}_".encode())
                    except JaxRuntimeError:  # what jaxlib cannot read back, it can still make of a stub
                        executable = hand_to_jaxlib(stub_module(mlir, f"{MARK}{number}_"))
                else:
                    # An MLIR context is not for two threads at once; from here on, this one has no need of it.
                    stub = stub_module(mlir, f"{MARK}{number}_")
                    with in_background(partial(hand_to_jaxlib, stub), goes_first=True) as handed:
                        loaded.compile()
                    executable = handed.result()
                    envelope = self._envelopes.taken_from(executable, loaded.lowered, device_ids)
                loaded.keep(envelope)
                return executable, loaded
            finally:
                del self._ready[number]

    def send(self, x: Array, source: int, target: int) -> Array:
        """The source's array. Both devices' processes call this, the target's with one like it."""
        spread = spread_over([self._devices[source], self._devices[target]])
        assert spread
        return spread.broadcast(x)

    def _load_bytecode(self, code: bytes) -> LoadedExecutable:
        if (mark := _MARK.search(code)) and int(mark[1]) in self._ready:
            return self._ready[int(mark[1])]
        with make_ir_context() as context:
            mlir, options = _jax.mlir.deserialize_portable_artifact(code, context), Options.resolve()
            with compiling():
                first = next(device for device in self._devices if device.is_addressable)
                loaded = self._read(mlir, [first.number], (), options)
                loaded.compile()
        return loaded

    def _read(
        self, mlir: Any, ids: Sequence[int], callbacks: Sequence[Callback], options: Options, saved_code: bytes = b""
    ) -> LoadedExecutable:
        lowered = Lowered(
            mlir,
            callbacks,
            with_locations=bool(options.dump) or options.trap_nans,
            partitions=len(ids),
            partition_call=self.partition_call,
        )
        devices = [self._devices[number] for number in ids]
        return LoadedExecutable(lowered, devices, options, saved_code, is_hot=mlir in COMPILED_BY_AUTHORS)


def _options_among(chosen: Mapping[str, Any]) -> Options:
    """XLA's own options mean nothing here. Any other name is a mistake, and gets the error that it gets on XLA."""
    for name in chosen:
        if name not in _OPTIONS and not name.startswith("xla_"):
            raise JaxRuntimeError(f"No such compile option: {name!r}; hlow's are {', '.join(sorted(_OPTIONS))}")
    return Options.resolve(**{name: value for name, value in chosen.items() if name in _OPTIONS})
