"""The custom call targets that this process knows. In XLA: CustomCallTargetRegistry."""

from __future__ import annotations

import ctypes
import os
from typing import Any, NamedTuple

from hlow.errors import ArgumentError, UnsupportedError
from hlow.ir import Node
from hlow.runtime.custom_calls.status import export_setters
from hlow.system.capsules import pointer_in

DEVICES = ("cpu", "cuda", "cuda-sim", "interpreter")
PYTHON_CONVENTIONS = ("python", "buffers", "views")
C_CONVENTIONS = ("original", "status", "unified", "stream")

_C_POINTERS: Any = (ctypes.CFUNCTYPE(None).__base__, ctypes.c_void_p)
_BY_API_VERSION = {
    "API_VERSION_ORIGINAL": "original",
    "API_VERSION_STATUS_RETURNING": "status",
    "API_VERSION_STATUS_RETURNING_UNIFIED": "unified",
}


class CustomCallTarget(NamedTuple):
    function: Any  # held for a C function too, whose code may live only as long as this object
    convention: str | None
    address: int | None


_TARGETS: dict[tuple[str, str | None], CustomCallTarget] = {}


def register_custom_call(name: str, target: Any, *, device: str | None = None, convention: str | None = None) -> None:
    """Make `target` the meaning of `custom_call_target=name`, on one device or on all; None removes it.

    `target` is a Python function, or a C function: a ctypes pointer, a capsule, an address, or the `Path` of a
    shared library that defines `name`. Either is called on the host. The conventions are:

    - "python": `results = target(*operands, **attributes)`; the default for a Python function.
    - "buffers": `target(inputs, outputs, **attributes)`, on flat lists of arrays, fills the outputs.
    - "views": the same, on the program's own memory. It must neither keep the arrays nor change the inputs.
    - "original": `void target(void* out, const void** in)`.
    - "status": the same, and then `XlaCustomCallStatus* status`.
    - "unified": the same, with `const char* opaque, size_t opaque_len` before the status.
    - "stream": `void target(CUstream, void** buffers, const char* opaque, size_t opaque_len)`, and then the status if
      it wants one. The buffers are device memory, so `device` must be "cuda" or "cuda-sim".

    By default a C function has the convention that each call's `api_version` names.
    """
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a custom call's name must be a string that is not empty, not {name!r}")
    if device is not None and _kind_of(device) not in DEVICES:
        raise ArgumentError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
    key = name, device and _kind_of(device)
    if target is None:
        _TARGETS.pop(key, None)
        return
    if isinstance(target, os.PathLike):
        target = _load(target, name)
    address = _address_of(target)
    if address == 0 or (address is None and not callable(target)):
        raise ArgumentError(f"the target of {name} must be a function or a pointer to one, not {target!r}")
    language, allowed = ("Python", PYTHON_CONVENTIONS) if address is None else ("C", C_CONVENTIONS)
    if convention not in (None, *allowed):
        raise ArgumentError(f"a {language} function's convention is one of {', '.join(allowed)}, not {convention!r}")
    if convention == "stream" and key[1] not in ("cuda", "cuda-sim"):
        raise ArgumentError(f'the convention "stream" needs the device "cuda" or "cuda-sim", not {device!r}')
    _TARGETS[key] = CustomCallTarget(target, convention or (None if address else "python"), address)


def find_target(node: Node, device: str) -> CustomCallTarget:
    """The target of a custom call, with its convention settled."""
    name, version = node.attrs["custom_call_target"], node.attrs["api_version"]
    # The interpreter is there to check the other devices, so it borrows the CPU's target if it must.
    kinds = (_kind_of(device), None, "cpu") if device == "interpreter" else (_kind_of(device), None)
    target = next((_TARGETS[name, kind] for kind in kinds if (name, kind) in _TARGETS), None)
    if target is None:
        message = f'the custom call "{name}" has no target on {device}; give it one with hlow.register_custom_call'
        raise UnsupportedError(message, node.span)
    if target.convention is None and version not in _BY_API_VERSION:
        raise UnsupportedError(f'the custom call "{name}" has {version}, which no C function can serve', node.span)
    return target._replace(convention=target.convention or _BY_API_VERSION[version])


def _kind_of(device: str) -> str:
    return str(device).partition(":")[0]


def _load(library: os.PathLike[str], name: str) -> Any:
    export_setters()
    try:
        return ctypes.CDLL(os.path.abspath(library))[name]
    except (OSError, AttributeError) as error:
        raise ArgumentError(f"cannot load the target of {name}: {error}") from None


def _address_of(target: Any) -> int | None:
    """Where a C function is; None for anything else."""
    if isinstance(target, int) and not isinstance(target, bool):
        return max(target, 0)
    if isinstance(target, _C_POINTERS):
        return ctypes.cast(target, ctypes.c_void_p).value or 0
    return pointer_in(target) if type(target).__name__ == "PyCapsule" else None
