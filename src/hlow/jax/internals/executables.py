"""What JAX asks of a compiled program: its text, costs, layouts and serialised form. Nothing is done until it asks.

jaxlib would want XLA's protobufs of these, so its methods are wrapped, and hand anything of XLA's back to it.
"""

from __future__ import annotations

import functools
import io
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src import compiler
from jax._src.interpreters import mlir, pxla
from jaxlib import xla_client
from jaxlib.mlir import ir

from hlow.errors import ArgumentError, UnsupportedError
from hlow.ir.records import dataclass
from hlow.jax.modules import Lowered
from hlow.jax.pjrt.executables import LoadedExecutable
from hlow.system import store

_FORMAT = "hlow executable 1"


@dataclass
class _Origin:
    """What one of jaxlib's executables was made from."""

    loaded: LoadedExecutable
    chosen: dict[str, Any]  # its compiler options
    traceback: Any  # jaxlib's own is of the thread that handed it the stub


_origins: weakref.WeakValueDictionary[int, _Origin] = weakref.WeakValueDictionary()  # by the executable's `id`


def remember(executable: Any, loaded: LoadedExecutable, chosen: dict[str, Any]) -> None:
    origin = _origins[id(executable)] = _Origin(loaded, chosen, xla_client.Traceback.get_traceback())
    executable.keep_alive(origin)  # it takes no weak references itself


def open_envelope(client: Any, devices: Any, envelope: bytes) -> Any:
    """jaxlib's executable, from what its own `serialize` gave."""
    return xla_client.Client.deserialize_executable.__wrapped__(client, envelope, devices, None)


def install(is_hlows: Callable[[Any], bool]) -> None:
    """`is_hlows` tells hlow's clients from others."""
    executable, client = xla_client.LoadedExecutable, xla_client.Client
    _answer(executable, "get_hlo_text", _is_known, lambda x: _origins[id(x)].loaded.text())
    _answer(executable, "cost_analysis", _is_known, lambda x: _origins[id(x)].loaded.costs())
    _answer(executable, "get_parameter_layouts", _is_known, lambda x: _layouts(x, "arguments"))
    _answer(executable, "get_output_layouts", _is_known, lambda x: _layouts(x, "results"))
    _answer(executable, "serialize", _is_known, _serialise)
    _answer(client, "serialize_executable", is_hlows, lambda _, x: x.serialize())
    _answer(client, "deserialize_executable", is_hlows, _deserialise)
    _answer(pxla.MeshComputation, "cost_analysis", lambda x: is_hlows(x.compile_args["backend"]), _costs_of_lowering)
    kind: Any = executable
    jax_traceback = kind.traceback
    kind.traceback = property(lambda x: _origins[id(x)].traceback if _is_known(x) else jax_traceback.__get__(x))


def _answer(kind: Any, name: str, applies: Callable[[Any], bool], ours: Callable[..., Any]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (ours if applies(self) else original)(self, *args, **kwargs)

    setattr(kind, name, method)


def _is_known(executable: Any) -> bool:
    return id(executable) in _origins


def _layouts(executable: Any, which: str) -> list[Any]:
    """Each is the default one, row-major."""
    device, shapes = executable.client.local_devices()[0], getattr(_origins[id(executable)].loaded.lowered, which)
    return [device.client.get_default_layout(np.dtype(np.float32), shape.dims, device) for shape in shapes]


def _costs_of_lowering(lowering: Any) -> dict[str, float]:
    from hlow.tools.inspection.xla_costs import costs_of

    module = lowering.stablehlo()
    partitions = ir.IntegerAttr(module.operation.attributes["mhlo.num_partitions"]).value
    return costs_of(Lowered(module, partitions=partitions).module)


def _serialise(executable: Any) -> bytes:
    """The program as MLIR's bytecode, and any machine code as an entry of the compilation cache."""
    origin, bytecode = _origins[id(executable)], io.BytesIO()
    if origin.loaded.lowered.callbacks:
        raise UnsupportedError("a program that calls back into Python cannot be serialised")
    origin.loaded.lowered.mlir.write_bytecode(bytecode)
    code = origin.loaded.saved_code()
    header = {"devices": origin.loaded.device_ids, "options": origin.chosen}
    return b"".join(store.packed(_FORMAT, store.CacheEntry(header, [bytecode.getvalue(), code])))


def _deserialise(
    client: Any,
    serialized: bytes,
    executable_devices: Any,
    compile_options: Any = None,
    host_callbacks: Sequence[Any] = (),
) -> Any:
    if (entry := store.unpacked(_FORMAT, serialized)) is None:
        raise ArgumentError("this is not an executable that hlow serialised, or it is damaged")
    header, (bytecode, code) = entry
    devices = list(executable_devices)
    if compile_options is None:  # then the devices are all that it may use
        by_id = {device.id: device for device in devices}
        if not by_id.keys() >= set(header["devices"]):
            raise ArgumentError(f"the executable needs the devices {header['devices']}, and is given {list(by_id)}")
        devices = [by_id[number] for number in header["devices"]]
        compile_options = compiler.get_compile_options(
            1, len(devices), np.array([header["devices"]]), header["options"]
        )
    module = ir.Module.parse(bytes(bytecode), mlir.make_ir_context())
    return client.compile_and_load(module, devices, compile_options, host_callbacks, saved_code=bytes(code))
