"""The library of typed handlers in ffi_handlers.cc."""

import shutil
import subprocess
from pathlib import Path

import pytest


def built_handlers(tmp_path_factory):
    """Its path. It is built once in a session."""
    headers = Path(pytest.importorskip("jaxlib").__file__).parent / "include"
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    source, library = Path(__file__).with_name("ffi_handlers.cc"), tmp_path_factory.getbasetemp() / "ffi_handlers.so"
    if not library.exists():
        subprocess.run(
            ["g++", "-std=c++17", "-w", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True
        )
    return library
