"""What hlow relies on in llvmlite, in NumPy and in the system is checked before it is used."""

import ctypes
import tomllib
from pathlib import Path

import llvmlite
import numpy as np
import pytest
from support.processes import run_script

import hlow
from hlow.backends.cpu.runtime import numpy_abi
from hlow.backends.cpu.runtime.numpy_abi import NumpyArray
from hlow.llvm import binding
from hlow.llvm.structs import Words


@pytest.mark.parametrize("version", ["0.47.0", "0.51.0rc1", "0.5.0", "1.50.0"])
def test_an_untried_llvmlite_is_refused(monkeypatch, version):
    monkeypatch.setattr(llvmlite, "__version__", version)
    with pytest.raises(hlow.UnsupportedError, match=f"needs llvmlite .* found {version}"):
        binding._library.__wrapped__()


def test_pip_installs_only_the_releases_that_were_tried():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    after = int(binding.RELEASES[-1].partition(".")[2]) + 1
    assert f"llvmlite>={binding.RELEASES[0]},<0.{after}" in project["dependencies"]


@pytest.mark.parametrize(("slot", "message"), [(0, "ABI version"), (2, "table"), (3, "table")])
def test_another_table_of_numpy_s_is_refused(monkeypatch, slot, message):
    version_3 = ctypes.CFUNCTYPE(ctypes.c_uint)(lambda: 0x03000000)
    slots = list(numpy_abi.api_table())
    slots[slot] = ctypes.cast(version_3, ctypes.c_void_p).value
    table = Words(slots)
    monkeypatch.setattr(numpy_abi, "pointer_in", lambda capsule: table.address)
    with pytest.raises(hlow.UnsupportedError, match=f"{message}.* of NumPy {np.__version__}"):
        numpy_abi.api_table.__wrapped__()


@pytest.mark.parametrize("field", ["type", "data", "rank", "dims", "dtype", "flags"])
def test_another_array_structure_is_refused(monkeypatch, field):
    monkeypatch.setattr(getattr(NumpyArray, field), "offset", NumpyArray.strides.offset)
    with pytest.raises(hlow.UnsupportedError, match="array structure"):
        numpy_abi.api_table.__wrapped__()


def test_a_compile_makes_both_checks():
    script = """
        import hlow, llvmlite, numpy

        def attempt():
            try:
                hlow.compile("x = f32[] parameter(0)", "cpu")
            except hlow.UnsupportedError as error:
                print(error)

        real, llvmlite.__version__ = llvmlite.__version__, "0.47.0"
        attempt()
        llvmlite.__version__ = real
        del numpy._core._multiarray_umath._ARRAY_API
        attempt()
    """
    first, second = run_script(script).splitlines()
    assert "found 0.47.0" in first and "table of C functions" in second


def test_on_windows_the_package_imports_and_any_use_says_why_not():
    script = """
        import importlib, os, sys
        import numpy, typer  # each would look for Windows' own modules
        sys.platform = "win32"
        del os.register_at_fork
        import hlow, hlow.__main__

        for use in lambda: hlow.parse, lambda: importlib.import_module("hlow.runtime.devices"), hlow.__main__.main:
            try:
                use()
            except (hlow.UnsupportedError, SystemExit) as error:
                print(error)
    """
    assert run_script(script).count("does not support Windows") == 3
