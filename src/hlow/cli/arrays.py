"""Arrays in files: .npy, .npz and .safetensors."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path

import numpy as np

from hlow.cli.output import show_notice
from hlow.errors import ArgumentError
from hlow.frontends.files import read_bytes
from hlow.ir import DType
from hlow.ir.trees import Array, in_numpy_type

WIDEN = "convert the array to float64 or int64 before saving it"

_COMMENT = b"Written by hlow run"
_SAFETENSORS_TYPES = {
    "BOOL": DType.PRED,
    "F8_E4M3": DType.F8E4M3FN,
    "F8_E5M2": DType.F8E5M2,
    "F8_E8M0": DType.F8E8M0FNU,
    **{name: DType[name] for name in ("BF16", "F16", "F32", "F64", "C64", "U8", "U16", "U32", "U64")},
    **{f"I{bits}": DType[f"S{bits}"] for bits in (8, 16, 32, 64)},
}


def load(path: Path) -> Array | dict[str, Array]:
    """One array, or several by name. The content says which kind of file it is."""
    data = read_bytes(path)
    try:
        if data.startswith(b"\x93NUMPY"):
            return _load_npy(data)
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                return {name.removesuffix(".npy"): _load_npy(archive.read(name)) for name in archive.namelist()}
        if data[8:9] == b"{":
            return _load_safetensors(data)
    except Exception as error:  # each library has errors of its own for a damaged file
        hint = f"; NumPy cannot read the f8e5m2 that it writes, so {WIDEN}" if "'<f1'" in str(error) else ""
        raise ArgumentError(f"cannot read {path}: {error}{hint}") from None
    raise ArgumentError(f"{path} is not a .npy, .npz or .safetensors file")


def _load_npy(data: bytes) -> Array:
    """NumPy writes the byte order of a type that it cannot name, but ignores it on reading."""
    if not data.startswith(b"\x93NUMPY"):  # a zip file may hold anything
        return np.asarray(data)
    array: Array = np.load(io.BytesIO(data), allow_pickle=False)
    is_big_endian_bf16 = data.startswith(b"{'descr': '>V2'", data.index(b"{", 10))
    return array.view(np.uint16).byteswap().view(array.dtype) if is_big_endian_bf16 else array


def _load_safetensors(data: bytes) -> dict[str, Array]:
    from safetensors import deserialize  # its NumPy reader lacks bf16 and the 8-bit floats

    arrays = {}
    for name, tensor in deserialize(data):  # type: ignore[no-untyped-call]
        if tensor["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name} has the type {tensor['dtype']}, which is not supported")
        arrays[name] = np.frombuffer(tensor["data"], _SAFETENSORS_TYPES[tensor["dtype"]].numpy).reshape(tensor["shape"])
    return arrays


def check_format(path: Path) -> None:
    if path.suffix.lower() not in (".npz", ".safetensors"):
        raise ArgumentError(f"results are saved to a .npz or .safetensors file, not {path}")


def save(path: Path, arrays: dict[str, Array]) -> None:
    write = _write_npz if path.suffix.lower() == ".npz" else _write_safetensors
    write(path, arrays)


def is_saved_by_hlow(data: bytes) -> bool:
    """By a zip file's comment, or a safetensors file's metadata. Saving the arrays anew drops either."""
    return data.endswith(_COMMENT) or data.startswith(b'{"__metadata__":{"comment":"%s"}' % _COMMENT, 8)


def _in_wider_type(name: str, array: Array) -> Array:
    wide = in_numpy_type(array)
    if wide is not array:
        show_notice(f"{name} is saved as {wide.dtype}, since this format has no {DType.of(array.dtype)}")
    return wide


def _write_npz(path: Path, arrays: dict[str, Array]) -> None:
    # Not np.savez, which would take a result named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = _COMMENT
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _in_wider_type(name, array), allow_pickle=False)


def _write_safetensors(path: Path, arrays: dict[str, Array]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save as serialize

    if "__metadata__" in arrays:  # it would be written, and the file could not be read
        raise ArgumentError("safetensors keeps the name __metadata__ for itself, so save these results to .npz")
    held = {
        name: np.asarray(x if DType.of(x.dtype) in _SAFETENSORS_TYPES.values() else _in_wider_type(name, x), order="C")
        for name, x in arrays.items()
    }
    try:
        path.write_bytes(serialize(held, {"comment": _COMMENT.decode()}))
    except SafetensorError as error:
        raise ArgumentError(f"safetensors cannot hold these results, so save them to .npz: {error}") from None
