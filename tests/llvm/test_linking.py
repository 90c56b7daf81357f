import ctypes
import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import run_script

from hlow import ArgumentError, DeviceError, UnsupportedError
from hlow.backends.cpu.runtime.invocation import call_host, invoke, poll
from hlow.backends.cpu.runtime.thread_pool import parallel_for
from hlow.llvm import compile_queue
from hlow.llvm.linker import Library, link
from hlow.llvm.machine_code import emit_assembly, emit_object
from hlow.llvm.processors import host_features, host_target
from hlow.llvm.runtime_functions import RuntimeUnit, define
from hlow.llvm.target import Target, describe_cpu

on_x86 = pytest.mark.skipif(not host_target().is_x86, reason="names x86 processors")


def adding(n):
    return f"define i64 @f(i64 %x) {{\n%y = add i64 %x, {n}\nret i64 %y\n}}"


def call(library, x):
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("f"))(x)


def test_a_split_module_does_the_same(monkeypatch):
    def function(name, last):
        chain = "".join(f"%x{i + 1} = add i64 %x{i}, 1\n" for i in range(200))
        return f"define internal i64 @{name}(i64 %x0) nounwind {{\n{chain}%y = {last}\nret i64 %y\n}}"

    items = [
        '@table = private constant [8 x i8] c"\\07\\00\\00\\00\\00\\00\\00\\00"',
        "define internal i64 @small(i64 %x) {\n%t = load i64, ptr @table\n%y = mul i64 %x, %t\nret i64 %y\n}",
        "declare i64 @labs(i64)",
        function("a", "call i64 @small(i64 %x200) alwaysinline"),
        function("b", "call i64 @a(i64 %x200)"),
        function("c", "call i64 @small(i64 %x200) alwaysinline"),
        "define i64 @f(i64 %x) {\n%a = call i64 @labs(i64 %x)\n%b = call i64 @b(i64 %a)\n%c = call i64 @c(i64 %b)",
        "ret i64 %c\n}",
    ]
    for most in 1, 2, 3:
        monkeypatch.setattr(compile_queue, "usable_threads", lambda most=most: most)
        objects = compile_queue.object_files("\n".join(["", *items]), host_target())
        assert len(objects) == most
        assert call(Library(objects, ["f"]), -5) == (405 * 7 + 200) * 7


def test_threads_link_at_once():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: call(link(adding(n), host_target(), ["f"]), 1), range(32))) == list(range(1, 33))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mappings")
def test_dropped_code_is_unmapped():
    def is_executable(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(x, 16) for x in line.split()[0].split("-"))
            if start <= address < end:
                return "x" in line.split()[1]
        return False

    library = link(adding(1), host_target(), ["f"])
    address = library.address("f")
    assert is_executable(address)
    del library
    gc.collect()
    assert not is_executable(address)


def test_an_unresolved_function_is_refused_by_name(capfd):
    text = "declare void @absent()\ndefine void @f() {\ncall void @absent()\nret void\n}"
    with pytest.raises(UnsupportedError, match="lacks"):
        link(text, host_target(), ["f"])
    assert "absent" in capfd.readouterr().err


@pytest.mark.parametrize(
    "triple, processor, intrinsic",
    [
        ("x86_64-unknown-linux-gnu", "x86-64", "llvm.x86.avx512.rcp14.ps.512"),
        ("x86_64-unknown-linux-gnu", "x86-64", "llvm.nvvm.ex2.approx.f"),
        ("aarch64-unknown-linux-gnu", "generic", "llvm.x86.sse.rcp.ps"),
        ("nvptx64-nvidia-cuda", "sm_90", "llvm.sin.f32"),
    ],
)
def test_an_intrinsic_that_would_abort_is_refused(triple, processor, intrinsic):
    text = f"define float @f(float %x) {{\n%y = call float @{intrinsic}(float %x)\nret float %y\n}}"
    with pytest.raises(UnsupportedError, match=intrinsic):
        emit_object(text, Target(triple=triple, processor=processor, is_gpu="nvptx" in triple))


@on_x86
@pytest.mark.parametrize("cpu, register", [("x86-64", "xmm"), ("haswell", "ymm"), ("skylake-avx512", "zmm")])
def test_a_named_processor_has_its_own_registers(cpu, register):
    target = host_target(cpu)
    vector = f"<{target.vector_bytes} x i8>"
    text = f"define void @f(ptr %p) {{\n%x = load {vector}, ptr %p\n%y = add {vector} %x, %x\nstore {vector} %y, ptr %p"
    assert register in emit_assembly(text + "\nret void\n}", target)


def test_an_unknown_processor_is_refused():
    with pytest.raises(ArgumentError, match="z80"):
        host_target("z80")


@on_x86
def test_code_that_this_machine_cannot_run_is_not_loaded():
    lacking = next(name for name, has in host_features().items() if not has)
    with pytest.raises(DeviceError, match=lacking):
        link(adding(1), describe_cpu(host_target().triple, "x86-64", frozenset({lacking})), ["f"])


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-macosx13.0"])
def test_the_runtime_compiles_for_arm(triple, monkeypatch):
    monkeypatch.setattr("hlow.llvm.runtime_functions._loaded", lambda _: 0)
    unit = RuntimeUnit(describe_cpu(triple, "generic", frozenset({"neon"})))
    for function in parallel_for, invoke, call_host, poll:
        define(unit, function)
    assert "fpcr" in emit_assembly(unit.text(), unit.target).lower()


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts mappings")
def test_code_may_land_on_both_sides_of_a_huge_array():
    """Each child leaves a few more pages free above 8 GB, so that in turn every piece of code is the first below."""
    script = """
        import ctypes, mmap, os
        import llvmlite.binding
        import numpy as np
        import hlow, hlow.backends.cpu.pipeline, hlow.backends.cpu.backend

        libc, word = ctypes.CDLL(None), ctypes.c_int64
        libc.mmap.restype = word
        reserve = lambda n: libc.mmap(word(0), word(n), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, word(0))
        module = hlow.parse("HloModule m ENTRY e { x = f32[999] parameter(0) ROOT y = f32[999] exponential(x) }")
        hlow.llvm.compile_queue.usable_threads = lambda: 2
        for pages in range(1, 7):
            if os.fork() == 0:
                spare, wall, size = reserve(pages * mmap.PAGESIZE), reserve(8 << 30), 1 << 26
                while size >= mmap.PAGESIZE:
                    if (plug := reserve(size)) < wall:
                        libc.munmap(word(plug), word(size))
                        size //= 2
                libc.munmap(word(spare), word(pages * mmap.PAGESIZE))
                os._exit(int(hlow.compile(module, cache=False)(np.zeros(999, np.float32))[0].sum()) - 999)
            print(os.wait()[1])
    """
    assert run_script(script).split() == ["0"] * 6


def test_ctrl_c_leaves_no_thread_at_work():
    script = """
        import signal, threading, time
        from hlow.system.background import in_background

        def work():
            time.sleep(pause)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
            print("finished")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for pause in 0, 0.05:
            try:
                with in_background(work, goes_first=True):
                    pass
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert run_script(script).split() == ["finished", "interrupted"] * 2


def test_an_interrupted_compile_starts_no_more_parts(monkeypatch):
    caller, interrupted, emitted = threading.get_ident(), threading.Event(), []

    def emit(text, target, optimise):
        if threading.get_ident() == caller:
            interrupted.set()
            raise KeyboardInterrupt
        interrupted.wait()
        emitted.append(text)
        time.sleep(0.01)  # LLVM lets go of the GIL too

    monkeypatch.setattr(compile_queue, "emit_object", emit)
    monkeypatch.setattr(compile_queue, "usable_threads", lambda: 2)
    monkeypatch.setattr(compile_queue, "balanced", lambda functions, _: [[x] for x in functions])
    with pytest.raises(KeyboardInterrupt):
        compile_queue.object_files("".join("\n" + adding(i).replace("@f", f"@f{i}") for i in range(200)), host_target())
    assert len(emitted) < 199


def test_unoptimised_vectors_compile_for_arm():
    """Broadcasts of three elements, on which LLVM's quickest instruction selector aborts or spins."""
    script = """
        import signal
        from hlow.llvm.machine_code import emit_object
        from hlow.llvm.target import describe_cpu

        signal.setitimer(signal.ITIMER_VIRTUAL, 20)
        for lanes, element in (18, "i16"), (12, "i32"):
            three, picks = f"<3 x {element}>", ", ".join(f"i32 {i % 3}" for i in range(lanes))
            text = f'''define void @f(ptr %p) noinline optnone {{
                %x = load {three}, ptr %p, align 2
                %y = shufflevector {three} %x, {three} poison, <{lanes} x i32> <{picks}>
                store <{lanes} x {element}> %y, ptr %p, align 2
                ret void
            }}'''
            target = describe_cpu("arm64-apple-macosx13.0", "apple-m1", frozenset({"neon"}))
            print(emit_object(text, target, optimise=False)[:4].hex())
    """
    assert run_script(script).split() == ["cffaedfe"] * 2


def test_ctrl_c_at_any_call_in_a_link_frees_nothing_twice():
    script = f"""
        import gc, itertools, sys
        from hlow.llvm.linker import link
        from hlow.llvm.processors import host_target

        def interrupt_at_last(frame, event, argument):
            if event in ("call", "c_return") and next(events) == last:
                raise KeyboardInterrupt

        def link_and_drop():
            link({adding(1)!r}, host_target(), ["f"])

        sys.unraisablehook = lambda _: None  # Python drops what a finaliser raises
        link_and_drop()
        gc.freeze()
        for last in itertools.count():
            events = itertools.count()
            try:
                sys.setprofile(interrupt_at_last)
                link_and_drop()
                sys.setprofile(None)
            except KeyboardInterrupt:
                pass
            gc.collect()
            link_and_drop()
            if next(events) <= last:
                break
        print(last)
    """
    assert int(run_script(script)) > 100
