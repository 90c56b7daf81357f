"""The thread pool, the entry points and the PJRT table are machine code that one process can leave for the next."""

import ctypes
import json

import pytest
from support.processes import run_script

from hlow.llvm import runtime_functions
from hlow.llvm.processors import host_target
from hlow.llvm.runtime_functions import RuntimeUnit, addresses_of, define
from hlow.llvm.structs import Field, Struct
from hlow.llvm.symbols import function_name
from hlow.system import fingerprint, store

EVERY_FUNCTION = """
    import ctypes, hashlib, importlib, inspect, json, os, pathlib
    if os.environ["UNLIKE"]:
        os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1]) if hasattr(os, "sched_setaffinity") else None
        ctypes.CDLL(None).pthread_key_create(ctypes.byref(ctypes.c_ulong()), None)
    import hlow
    from hlow.llvm.processors import host_target
    from hlow.llvm.runtime_functions import RuntimeUnit, define

    root, texts = pathlib.Path(hlow.__file__).parent, {}
    for path in sorted(root.rglob("*.py")):
        if "k: RuntimeFunction" in path.read_text() and "export" not in path.parts:
            module = importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            for name, function in inspect.getmembers(module, inspect.isfunction):
                *kinds, result = function.__annotations__.values() or [None]
                is_emitter = kinds[:1] == ["RuntimeFunction"] and set(kinds[1:]) <= {"Value"}
                if is_emitter and result in ("Value", "Word", "None") and function.__module__ == module.__name__:
                    define(unit := RuntimeUnit(host_target()), function)
                    assert not unit.holds_address, name
                    text = f"{unit.text()} {unit.imports}"
                    texts[f"{module.__name__}.{name}"] = hashlib.sha256(text.encode()).hexdigest()
    print(json.dumps(texts))
"""
USES_ALL = """
    import jax, numpy as np
    import hlow
    from hlow.llvm import runtime_functions
    from jax.sharding import PartitionSpec as P

    defined, define = [], runtime_functions.define
    runtime_functions.define = lambda *args: defined.append(args) or define(*args)
    jax.config.update("jax_num_cpu_devices", 2)
    x = np.arange(4, dtype=np.float32)
    print(jax.jit(lambda x: jax.pure_callback(np.negative, jax.typeof(x), x))(x))
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    print(jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P()))(x))
    print(jax.jit(jax.numpy.linalg.eigvalsh)(np.diag(np.arange(40, dtype=np.float32)))[-1])
    print(hlow.compile("HloModule m ENTRY e { x = f32[4] parameter(0) ROOT y = f32[4] add(x, x) }")(x)[0])
    print(jax.devices()[1].device_kind, bool(defined))
"""


def test_every_runtime_function_has_the_same_text_in_another_process():
    first, second = (json.loads(run_script(EVERY_FUNCTION, UNLIKE=unlike)) for unlike in ("", "yes"))
    assert len(first) > 100 and first == second


def test_a_second_process_generates_no_runtime(tmp_path):
    variables = {"JAX_PLATFORMS": "hlow", "HLOW_CACHE": "on", "HLOW_CACHE_DIR": str(tmp_path)}
    results = "[-0. -1. -2. -3.]\n[2. 4.]\n39.0\n[0. 2. 4. 6.]\nhlow cpu"
    assert [run_script(USES_ALL, **variables) for _ in range(2)] == [f"{results} True\n", f"{results} False\n"]


def as_hlows(function):
    function.__module__ = "hlow.tests"
    return function


def giving(word):
    @as_hlows
    def give(k):
        return word

    return give


def calling(callee):
    @as_hlows
    def call(k):
        return k.call(callee) + 1

    return call


def result_of(function):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(addresses_of(function)[0])()


@pytest.fixture
def forget(tmp_path, monkeypatch):
    """Turns the cache on, and gives a function after which no runtime function is loaded."""
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")
    return lambda: monkeypatch.setattr(runtime_functions.symbols, "ADDRESSES", {})


def test_a_closure_is_named_by_what_it_holds():
    assert function_name(giving(1)) == function_name(giving(1)) != function_name(giving(2))
    assert function_name(calling(giving(1))) != function_name(calling(giving(2)))
    assert not any(map(function_name, [giving([1]), calling(lambda k: 1), result_of]))


def test_code_that_holds_an_address_is_not_kept(forget):
    class Local(Struct):
        word = Field()

    define(unit := RuntimeUnit(host_target()), lambda k: Local.forever().seen_by(k).word)
    assert unit.holds_address
    assert result_of(giving(id(unit))) == id(unit) and not store.files()
    assert result_of(giving(1 << 40)) == 1 << 40 and len(store.files()) == 1


def test_code_whose_callee_is_not_loaded_this_time_is_compiled_again(forget):
    forget()
    assert (result_of(giving(7)), result_of(calling(giving(7)))) == (7, 8)
    forget()
    assert result_of(calling(giving(7))) == 8


def test_the_option_keeps_the_runtime_out_of_the_cache_too(tmp_path):
    script = """
        import hlow
        hlow.compile("HloModule m ENTRY e { ROOT x = f32[4] parameter(0) }", cache=False)
    """
    run_script(script, HLOW_CACHE="on", HLOW_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.iterdir())
