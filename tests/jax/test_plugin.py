"""Whole processes, since the plug-in is chosen as JAX starts."""

import pytest
from support.processes import run_script

pytest.importorskip("jax")


def test_other_programs_pay_nothing_until_they_ask():
    script = """
        import sys, jax
        print(jax.numpy.ones(1).device.platform, "hlow.jax.internals" in sys.modules, "hlow.ir" in sys.modules)
        print(jax.devices("hlow"), jax.default_backend())
    """
    assert run_script(script, JAX_PLATFORMS="cpu").splitlines() == ["cpu True False", "[HlowDevice(cpu)] cpu"]


@pytest.mark.parametrize("platforms", ["cpu", "hlow"])
def test_another_release_is_left_alone_until_it_asks(platforms):
    script = """
        import logging, sys, jax, hlow

        logging.basicConfig(stream=sys.stdout)
        jax.__version__ = "0.5.3"
        del jax._src.xla_bridge._nonexperimental_plugins, jax._src.compiler.backend_compile_and_load
        for ask in jax.default_backend, lambda: jax.devices("hlow"), lambda: hlow.jit(abs):
            try:
                print(ask())
            except (RuntimeError, hlow.UnsupportedError) as error:
                print("this is JAX 0.5.3" in str(error))
    """
    first = "cpu" if platforms == "cpu" else "True"
    assert run_script(script, JAX_PLATFORMS=platforms).splitlines() == [first, "True", "True"]


def test_a_release_that_finds_plug_ins_before_it_has_defined_its_functions_is_refused_by_name():
    script = """
        import jax
        from jax._src import xla_bridge

        jax.__version__ = "0.4.13"
        del xla_bridge.canonicalize_platform
        try:
            xla_bridge.backends()
        except RuntimeError as error:
            print(error)
    """
    assert "this is JAX 0.4.13" in run_script(script, JAX_PLATFORMS="hlow")


def test_a_rule_registered_for_hlow_comes_first():
    script = """
        import jax, hlow
        from jax.interpreters import mlir

        negate = hlow.jit(jax.lax.neg)
        mlir.register_lowering(jax.lax.neg_p, lambda context, x: [x], platform="hlow")
        print(negate(1), jax.lax.neg(1))
    """
    assert run_script(script).split() == ["1", "-1"]


WHO = """
import os, jax, jax.extend.backend, jax.numpy as jnp, numpy as np

def who(x):
    return "hlow" if np.asarray(x * 0.25).tobytes().strip(b"\\0") else "xla"  # which flushes subnormals

def tiny(platform=None):
    return jax.device_put(np.float32(2e-38), platform and jax.devices(platform)[0])
"""


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"JAX_PLATFORMS": "hlow"}, "cpu hlow hlow True"),
        ({"JAX_PLATFORM_NAME": "hlow"}, "cpu hlow hlow True"),
        ({"JAX_PLATFORMS": "hlow", "HLOW_DEVICE": "cuda-sim"}, "cpu hlow hlow True"),
        ({"JAX_PLATFORMS": "hlow,cpu"}, "hlow hlow xla False"),
        ({"JAX_PLATFORMS": "cpu,hlow"}, "cpu xla xla False"),
        ({"JAX_PLATFORMS": "cpu"}, "cpu xla xla False"),
    ],
)
def test_hlow_is_the_cpu_platform_unless_that_is_listed_too(variables, expected):
    script = """
print(jax.default_backend(), who(tiny()), who(tiny("cpu")), jax.devices("hlow") == jax.devices("cpu"))
assert who(tiny("hlow")) == "hlow" and "hlow" in jax.devices("hlow")[0].device_kind
assert jax.config.jax_platforms == os.environ.get("JAX_PLATFORMS")
twice = jax.jit(lambda x: jax.pure_callback(lambda x: x + x, x, x))
assert twice(tiny("hlow")).item() > 3e-38
"""
    assert run_script(WHO + script, **variables).strip() == expected


@pytest.mark.parametrize(
    "choice",
    [
        "import jax; jax.config.update('jax_platforms', 'cpu')",
        "import jax; jax.config.update('jax_platforms', None)",
        "import jax; jax.config.update('jax_platform_name', 'cpu')",
        "import os; os.environ['JAX_PLATFORMS'] = 'cpu'",
    ],
)
def test_a_script_that_chooses_the_cpu_stays_on_hlow(choice):
    script = """
print(who(tiny()))
jax.extend.backend.clear_backends()
print(who(tiny()), jax.devices("hlow") == jax.devices())
"""
    assert run_script(choice + WHO + script, JAX_PLATFORMS="hlow").split() == ["hlow", "hlow", "True"]


def test_settings_are_heeded_again_after_the_back_ends_are_cleared():
    script = """
print(who(tiny()), who(tiny("hlow")))
jax.extend.backend.clear_backends()
jax.config.update("jax_platforms", "hlow")
jax.config.update("jax_num_cpu_devices", 3)
print(who(tiny()), jax.default_backend(), jax.device_count())
"""
    assert run_script(WHO + script).splitlines() == ["xla hlow", "hlow cpu 3"]


def test_xla_stays_within_reach_and_its_devices_have_the_same_names():
    script = """
from hlow.jax.internals.backends import xla_cpu_client

theirs = xla_cpu_client().devices()
print(who(jax.device_put(tiny(), theirs[1])), who(tiny()), len(theirs), str(theirs[1]) == str(jax.devices()[1]))
print(jax.device_count())
"""
    flags = "--xla_force_host_platform_device_count=2 --xla_force_host_platform_device_count=3"
    assert run_script(WHO + script, JAX_PLATFORMS="hlow", XLA_FLAGS=flags).splitlines() == ["xla hlow 3 True", "3"]


def test_a_job_of_several_processes_needs_mpiexec():
    script = """
        import jax
        from jax._src import distributed

        distributed.global_state.num_processes = 2
        try:
            jax.devices()
        except RuntimeError as error:
            print(error)
    """
    assert "start it with `mpiexec -n 2 python ...`" in run_script(script, JAX_PLATFORMS="hlow")


def test_only_waiting_for_a_result_waits_for_a_device_that_queues():
    script = """
        import ctypes, jax, hlow
        from hlow.backends.interpreter import BACKEND

        wait = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)(lambda queue: print("waiting for", queue) or 0)
        BACKEND.waiter = lambda device: (ctypes.cast(wait, ctypes.c_void_p).value, 7)
        step = hlow.jit(lambda x: x + 1, device="interpreter")
        y = step(step(step(0)))
        print("queued")
        y.block_until_ready()
    """
    assert run_script(script).splitlines() == ["queued", "waiting for 7"]


def test_an_unmodified_program_runs_is_interrupted_and_exits():
    script = """
        import os, signal, threading
        import jax, jax.numpy as jnp

        x = jnp.arange(3.0)
        y = jax.vmap(jax.grad(lambda x: x**3))(x)
        print(y.device.platform, y.dtype, y)
        jax.jit(lambda x: jax.debug.print("{}", x + 1))(x)
        print(jax.export.export(jax.jit(jnp.negative))(x).call(x + 1))
        device, text = y.device, jax.jit(jnp.square).lower(x).as_text()
        print(device.client.compile_and_load(text, [device]).execute([x])[0])

        endless = jax.jit(lambda n: jax.lax.while_loop(lambda i: i != 0, lambda i: i + 2, n))
        endless(-2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            endless(1)
        except KeyboardInterrupt:
            print("stopped", endless(-2))
    """
    lines = run_script(script, JAX_PLATFORMS="hlow", JAX_ENABLE_X64="1").splitlines()
    assert lines == ["cpu float64 [ 0.  3. 12.]", "[1. 2. 3.]", "[-1. -2. -3.]", "[0. 1. 4.]", "stopped 0"]


def test_a_hundred_processes_in_a_row_exit_cleanly():
    """Each starts the plug-in and ends with arrays, views and executables alive. Forking makes them start sooner."""
    script = """
        import os, sys
        import jax, numpy as np
        import hlow.backends.cpu.pipeline, hlow.frontends  # or each child would
        from hlow.jax.platforms import JobDevice, Platform

        Platform("spare", "cpu", [JobDevice("cpu")], 0)  # compiles the runtime functions that platforms share
        for _ in range(100):
            if os.fork() == 0:
                step = jax.jit(lambda x: x + 1)
                kept = step(np.zeros(3, np.float32))
                view = np.asarray(step(kept))
                sys.exit(int(view[0] != 2 or kept.device.device_kind != "hlow cpu"))
            print(os.wait()[1], flush=True)
    """
    assert run_script(script, JAX_PLATFORMS="hlow").split() == ["0"] * 100


def test_starting_leaves_what_jax_has_traced():
    """`jax.extend` imports Pallas, whose settings are part of the key of every trace. So hlow must not import it."""
    script = """
        import sys, jax
        traces = []
        f = jax.jit(lambda: traces.append(1) or jax.numpy.ones(2))
        f(), f()
        print(len(traces), "jax.extend" in sys.modules)
    """
    assert run_script(script, JAX_PLATFORMS="hlow").split() == ["1", "False"]


def test_a_release_may_cause_another_under_a_tracer():
    """Python 3.11 spins for ever if a pending call is asked for while one runs traced code, as under a profiler."""
    script = """
        import faulthandler, sys
        from hlow.jax.pjrt.storage import decref, from_python, make_storage, own

        faulthandler.dump_traceback_later(100, exit=True)
        drop, released = from_python(decref), []

        def note(n):
            released.append(n)

        class Owner:
            def __init__(self, n):
                self.n, self.inner = n, n and stored(n - 1)

            def __del__(self):
                drop(self.inner)
                note(self.n)

        def stored(n):
            own(storage := make_storage(0), Owner(n))
            return storage.address

        sys.settrace(lambda *_: None)
        for _ in range(2):
            drop(stored(2))
            note("dropped")
        print(*released)
    """
    assert run_script(script).split() == ["2", "1", "0", "dropped"] * 2
