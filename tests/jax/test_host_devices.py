"""What JAX does only on XLA's CPU, and knows it for by more than its platform's name."""

import numpy as np
import pytest
from support.processes import run_script

jax = pytest.importorskip("jax")


def test_strings_tokens_and_names_are_as_on_xla():
    script = """
        import jax, numpy as np

        words = np.array(["ab", "c"], np.dtypes.StringDType())
        for where in jax.devices()[1], jax.NamedSharding(jax.make_mesh([2], ["i"]), jax.P("i")):
            print(jax.device_get(jax.device_put(words, where)).tolist())
        print(jax.devices())
        token = jax.device_put(jax.lax.create_token(), jax.devices()[1])
        try:
            np.asarray(jax.block_until_ready(jax.jit(jax.lax.after_all)(token))._buf._value)
        except RuntimeError as error:
            print("token" in str(error))
    """
    printed = run_script(script, JAX_PLATFORMS="hlow", JAX_NUM_CPU_DEVICES="2").splitlines()
    assert printed == ["['ab', 'c']", "['ab', 'c']", "[CpuDevice(id=0), CpuDevice(id=1)]", "True"]


def test_strings_are_refused_a_platform_that_is_not_the_cpu():
    with pytest.raises(TypeError, match="only be sharded to CPU"):
        jax.device_put(np.array(["a"], np.dtypes.StringDType()), jax.devices("hlow")[0])


@pytest.mark.parametrize("first", ["jax.devices()", "import jax.experimental.colocated_python"])
def test_colocated_python_finds_the_devices_and_a_pass_for_xla_is_refused(first):
    script = f"""
        import jax, hlow
        {first}
        jax.devices()
        from jax.experimental.colocated_python import serialization
        from jax.extend import xla

        print(serialization._get_cpu_device_map() == dict(enumerate(jax.devices())))
        try:
            xla.register_hlo_module_transformation(print, name="mine")
        except hlow.UnsupportedError as error:
            print("jax.extend.xla" in str(error))
    """
    assert run_script(script, JAX_PLATFORMS="hlow").split() == ["True", "True"]
