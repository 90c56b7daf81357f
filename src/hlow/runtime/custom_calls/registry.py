"""The custom call targets that this process knows. In XLA: CustomCallTargetRegistry."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from hlow.errors import ArgumentError, UnsupportedError
from hlow.ir import Node
from hlow.runtime.custom_calls.status import export_setters
from hlow.system.capsules import pointer_in

DEVICES = ("cpu", "cuda", "cuda-sim", "interpreter")
PYTHON_CONVENTIONS = ("python", "buffers", "views", "in-place")
C_CONVENTIONS = ("original", "status", "unified", "ffi", "stream")
STAGES = ("instantiate", "prepare", "initialize", "execute")  # of a typed handler, in the order of XLA's numbers

_C_POINTERS: Any = (ctypes.CFUNCTYPE(None).__base__, ctypes.c_void_p)
_BY_API_VERSION = {
    "API_VERSION_ORIGINAL": "original",
    "API_VERSION_STATUS_RETURNING": "status",
    "API_VERSION_STATUS_RETURNING_UNIFIED": "unified",
    "API_VERSION_TYPED_FFI": "ffi",
}


class CustomCallTarget(NamedTuple):
    function: Any  # held for a C function too, whose code may live only as long as this object
    convention: str | None
    addresses: dict[str, int]  # of a C function, by stage


_TARGETS: dict[tuple[str, str | None], CustomCallTarget] = {}
# Each finds a C function in another library's registry, by its name and whether the call is typed; or gives None.
FALLBACKS: list[Callable[[str, bool], Any]] = []


def register_custom_call(name: str, target: Any, *, device: str | None = None, convention: str | None = None) -> None:
    """Make `target` the meaning of `custom_call_target=name`, on one device or on all; None removes it.

    `target` is a Python function, or a C function: a ctypes pointer, a capsule, an address, or the `Path` of a
    shared library that defines `name`. Either is called on the host. The conventions are:

    - "python": `results = target(*operands, **attributes)`; the default for a Python function.
    - "buffers": `target(inputs, outputs, **attributes)`, on flat lists of arrays, fills the outputs.
    - "views": the same, on the program's own memory. It must neither keep the arrays nor change the inputs.
    - "in-place": as "views", but an aliased output and its operand are the same memory.
    - "original": `void target(void* out, const void** in)`.
    - "status": the same, and then `XlaCustomCallStatus* status`.
    - "unified": the same, with `const char* opaque, size_t opaque_len` before the status.
    - "ffi": a handler of XLA's typed FFI. `target` may also be a dictionary of handlers, by stage.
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
    if convention == "stream" and key[1] not in ("cuda", "cuda-sim"):
        raise ArgumentError(f'the convention "stream" needs the device "cuda" or "cuda-sim", not {device!r}')
    _TARGETS[key] = _checked(name, _load(target, name) if isinstance(target, os.PathLike) else target, convention)


def _checked(name: str, target: Any, convention: str | None) -> CustomCallTarget:
    allowed: tuple[str, ...]
    if isinstance(target, dict):
        if "execute" not in target or not target.keys() <= set(STAGES):
            raise ArgumentError(f"the stages of {name} must be among {', '.join(STAGES)}, and include the last")
        functions, kind, allowed, default = target, "a dictionary of stages", ("ffi",), "ffi"
    elif _address_of(target) is None and callable(target):
        functions, kind, allowed, default = {}, "a Python function", PYTHON_CONVENTIONS, "python"
    else:
        functions, kind, allowed, default = {"execute": target}, "a C function", C_CONVENTIONS, None
    addresses = {stage: _address_of(function) or 0 for stage, function in functions.items()}
    if not all(addresses.values()):
        raise ArgumentError(f"the target of {name} must be a function or a pointer to one, not {target!r}")
    if convention not in (None, *allowed):
        raise ArgumentError(f"the convention of {kind} is one of {', '.join(allowed)}, not {convention!r}")
    return CustomCallTarget(target, convention or default, addresses)


def find_target(node: Node, device: str) -> CustomCallTarget:
    """The target of a custom call, with its convention settled."""
    name, version = node.attrs["custom_call_target"], node.attrs["api_version"]
    asked = _BY_API_VERSION.get(version)
    # The interpreter is there to check the other devices, so it borrows the CPU's target if it must.
    kinds = (_kind_of(device), None, "cpu") if device == "interpreter" else (_kind_of(device), None)
    own = (_TARGETS[name, kind] for kind in kinds if (name, kind) in _TARGETS)
    others = (_checked(name, found, None) for find in FALLBACKS if (found := find(name, asked == "ffi")))
    if (target := next(own, None) or next(others, None)) is None:
        advice = 'give it one with hlow.register_custom_call, or with jax.ffi for the platform "cpu"'
        raise UnsupportedError(f"{name_of(node)} has no target on {device}; {advice}", node.span)
    if target.convention is None and asked is None:
        raise UnsupportedError(f"{name_of(node)} has {version}, so its target must name a convention", node.span)
    return target._replace(convention=target.convention or asked)


def name_of(node: Node) -> str:
    return f'the custom call "{node.attrs["custom_call_target"]}"'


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
