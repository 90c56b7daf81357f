import pytest
from support.processes import run_script

import hlow


def test_every_public_name_is_listed_and_documented():
    assert set(hlow.__all__) < set(dir(hlow))
    assert not [name for name in hlow.__all__ if not getattr(hlow, name).__doc__]
    with pytest.raises(AttributeError, match="no attribute 'nonsense'"):
        _ = hlow.nonsense


def test_without_jax_only_the_calls_that_need_it_fail():
    script = """
        import pydoc, sys
        sys.modules["jax"] = None
        import hlow
        from hlow import *
        assert "register_custom_call" in pydoc.render_doc(hlow, renderer=pydoc.plaintext)
        try:
            jit(abs)
        except UnsupportedError as error:
            print(error)
    """
    assert "need JAX" in run_script(script)


def test_a_first_compile_imports_only_what_its_program_needs():
    script = """
        import sys, hlow
        hlow.compile("x = f32[8] parameter(0)\\nROOT y = f32[8] add(x, x)", "cpu")
        print(*sys.modules)
    """
    imported = run_script(script).split()
    unwanted = """
        interpreter passes.ensembles passes.sparse_updates passes.dots passes.dynamic_shapes passes.expanders.rare
        decompositions.custom_calls.registry decompositions.complex_functions codegen.math backends.cpu.passes.fft
    """
    assert "hlow.backends.cpu.pipeline" in imported
    assert [name for name in unwanted.split() if f"hlow.{name}" in imported] == []
