import ctypes
import gc
import re
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import hlow
from hlow.errors import ArgumentError, ExecutionError, ShapeError, UnsupportedError
from hlow.runtime.custom_calls.status import CustomCallStatus

POINTER = ctypes.c_void_p
DOC = (Path(__file__).parents[2] / "docs" / "custom-calls.md").read_text()

needs_c = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")


@pytest.fixture(params=["interpreter", "cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr("hlow.runtime.custom_calls.registry._TARGETS", {})


def program(body):
    return f"HloModule m\nENTRY main {{\n{body}\n}}"


def simple(attributes="", shape="f32[2]", name="f"):
    return program(
        f'x = {shape} parameter(0)\nROOT y = {shape} custom-call(x), custom_call_target="{name}"{attributes}'
    )


def entries(address, count):
    return (POINTER * count).from_address(address)


def floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def test_the_documented_python_example():
    exec(re.findall(r"```python\n(import.*?)```", DOC, re.DOTALL)[0], {})


def test_python_gets_tuples_tokens_and_opaque_data(device):
    def target(pair, token, *, opaque):
        assert (token, opaque) == (None, b"a\xffb")
        return (pair[0] + pair[1], (pair[1], None))

    hlow.register_custom_call("f", target)
    text = program(r"""x = f32[2] parameter(0)
        y = f32[2] negate(x)
        z = f32[2] multiply(x, x)
        pair = (f32[2], f32[2]) tuple(y, z)
        t = token[] after-all()
        ROOT r = (f32[2], (f32[2], token[])) custom-call(pair, t), custom_call_target="f", backend_config="a\377b" """)
    assert [x.tolist() for x in hlow.compile(text, device=device)(np.float32([2, 3]))] == [[2, 6], [4, 9]]


def test_a_function_cannot_spoil_its_operand(device):
    def target(inputs, outputs):
        inputs[0] *= 2
        outputs[0][...] = inputs[0]

    hlow.register_custom_call("f", target, convention="buffers")
    x = np.float32([1, 2])
    assert (hlow.compile(simple(), device=device)(x)[0].tolist(), x.tolist()) == ([2, 4], [1, 2])


def test_a_device_prefers_its_own_target(device):
    hlow.register_custom_call("f", lambda x: x)
    hlow.register_custom_call("f", lambda x: -x, device=device)
    hlow.register_custom_call("f", lambda x: x * 2, device="cuda")
    assert hlow.compile(simple(), device=device)(np.float32([1, 2]))[0].tolist() == [-1, -2]


def test_an_executable_that_follows_its_arguments_calls_each_devices_own_target():
    hlow.register_custom_call("f", lambda x: -x, device="cpu")
    hlow.register_custom_call("f", lambda x: x * 2, device="cuda-sim")
    run, x = hlow.compile(simple()), np.float32([1, 2])
    results = [np.asarray(run(each)[0]).tolist() for each in (x, hlow.device_put(x, "cuda-sim"), x)]
    assert results == [[-1, -2], [2, 4], [-1, -2]]


def test_a_capsule_is_a_target(device):
    target = ctypes.CFUNCTYPE(None, POINTER, POINTER)(lambda out, operands: floats(out, 2).fill(7))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, POINTER, POINTER, POINTER)(("PyCapsule_New", ctypes.pythonapi))
    hlow.register_custom_call("f", new_capsule(ctypes.cast(target, POINTER), None, None))
    assert hlow.compile(simple(), device=device)(np.float32([1, 2]))[0].tolist() == [7, 7]


def test_the_interpreter_borrows_the_cpus_target():
    hlow.register_custom_call("f", lambda x: -x, device="cpu")
    assert hlow.compile(simple(), device="interpreter")(np.float32([1, 2]))[0].tolist() == [-1, -2]


def test_an_unknown_target_is_refused_while_compiling(device):
    hlow.register_custom_call("f", lambda x: x)
    hlow.register_custom_call("f", None)
    with pytest.raises(UnsupportedError, match='custom call "f" has no target'):
        hlow.compile(simple(), device=device)


def test_an_exception_reaches_the_caller(device):
    hlow.register_custom_call("f", lambda x: {}["key"])
    with pytest.raises(ExecutionError, match='"f" raised KeyError') as caught:
        hlow.compile(simple(), device=device)(np.float32([1, 2]))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize("result", [np.zeros(2), np.float32(0), None, [[1], [1, 2]]])
def test_a_wrong_result_is_an_error(device, result):
    hlow.register_custom_call("f", lambda x: result)
    with pytest.raises(ExecutionError, match=r"but the program takes float32\[2\]"):
        hlow.compile(simple(), device=device)(np.float32([1, 2]))


@pytest.mark.parametrize(
    ("target", "options"),
    [("text", {}), (0, {}), (abs, {"device": "tpu"}), (abs, {"convention": "status"}), (Path("missing.so"), {})],
)
def test_a_bad_registration_is_refused(target, options):
    with pytest.raises(ArgumentError):
        hlow.register_custom_call("f", target, **options)


def test_c_gets_tables_for_tuples_and_the_declared_layouts(device):
    @ctypes.CFUNCTYPE(None, POINTER, POINTER)
    def target(out, operands):
        pair, matrix = entries(operands, 2)
        floats(entries(out, 2)[0], 6)[:] = floats(matrix, 6)
        floats(entries(out, 2)[1], 6)[:] = floats(entries(pair, 2)[1], 6)

    hlow.register_custom_call("f", target)
    text = program("""x = f32[2,3] parameter(0)
        t = token[] after-all()
        pair = (token[], f32[2,3]) tuple(t, x)
        ROOT r = (f32[6], f32[3,2]{0,1}) custom-call(pair, x), custom_call_target="f",
            operand_layout_constraints={(token[], f32[2,3]{1,0}), f32[2,3]{0,1}}""")
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    flat, transposed = hlow.compile(text, device=device)(x)
    assert (flat.tolist(), transposed.tolist()) == (x.T.ravel().tolist(), x.T.tolist())


def test_an_aliased_output_starts_as_its_operand(device):
    @ctypes.CFUNCTYPE(None, POINTER, POINTER)
    def target(out, operands):
        floats(out, 2)[0] += out == entries(operands, 1)[0]

    hlow.register_custom_call("f", target)
    x, aliasing = np.float32([1, 2]), ", output_to_operand_aliasing={{}: (0, {})}"
    assert (hlow.compile(simple(aliasing), device=device)(x)[0].tolist(), x.tolist()) == ([2, 2], [1, 2])
    with pytest.raises(ShapeError, match="alias"):
        hlow.compile(simple(aliasing.replace("(0", "(1")), device=device)


def test_an_aliased_output_of_another_type_starts_as_its_operands_bytes(device):
    hlow.register_custom_call("f", ctypes.CFUNCTYPE(None, POINTER, POINTER)(lambda out, operands: None))
    text = simple(", output_to_operand_aliasing={{}: (0, {})}").replace("y = f32[2]", "y = u16[2,2]")
    x = np.float32([1.1, -2.3])
    assert hlow.compile(text, device=device)(x)[0].tobytes() == x.tobytes()


def test_two_results_may_alias_one_operand(device):
    hlow.register_custom_call("f", ctypes.CFUNCTYPE(None, POINTER, POINTER)(lambda out, operands: None))
    text = """x = f32[2] parameter(0)
        y = (f32[2], f32[2]) custom-call(negate(x)), custom_call_target="f",
            output_to_operand_aliasing={{0}: (0, {}), {1}: (0, {})}"""
    assert [y.tolist() for y in hlow.compile(text, device=device)(np.float32([1, 2]))] == [[-1, -2]] * 2


@pytest.mark.parametrize("device", ["interpreter", "cpu", "cuda-sim"])
def test_two_results_that_alias_one_operand_stay_apart(device):
    hlow.register_custom_call("f", lambda x: (x + 1, x + 2))
    text = """x = f32[2] parameter(0)
        y = (f32[2], f32[2]) custom-call(x), custom_call_target="f",
            output_to_operand_aliasing={{0}: (0, {}), {1}: (0, {})}"""
    results = hlow.compile(text, device=device)(np.float32([1, 2]))
    assert [np.asarray(y).tolist() for y in results] == [[2, 3], [3, 4]]


@pytest.mark.parametrize("device", ["interpreter", "cpu", "cuda-sim"])
@pytest.mark.parametrize(("convention", "expected"), [("views", [2, 1]), ("in-place", [2, 2])])
def test_writing_an_aliased_output_changes_the_input_only_in_place(device, convention, expected):
    def swap(inputs, outputs):
        outputs[0][0] = inputs[0][1]
        outputs[0][1] = inputs[0][0]

    hlow.register_custom_call("f", swap, convention=convention)
    x = np.float32([1, 2])
    (y,) = hlow.compile(simple(", output_to_operand_aliasing={{}: (0, {})}"), device=device)(x)
    assert (np.asarray(y).tolist(), x.tolist()) == (expected, [1, 2])


@pytest.mark.parametrize("device", ["interpreter", "cpu", "cuda-sim"])
def test_views_are_row_major_whatever_layouts_the_call_declares(device):
    def double(inputs, outputs):
        outputs[0].reshape(-1)[:] = 2 * inputs[0].reshape(-1)

    hlow.register_custom_call("f", double, convention="views")
    text = """x = f32[2,3] parameter(0)
        y = f32[2,3]{0,1} custom-call(x), custom_call_target="f", operand_layout_constraints={f32[2,3]{0,1}}"""
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(hlow.compile(text, device=device)(x)[0], 2 * x)


@pytest.mark.parametrize(("device", "convention"), [("interpreter", None), ("cpu", None), ("cuda-sim", "stream")])
def test_an_executable_keeps_its_c_function_alive(device, convention):
    calls = []
    target = ctypes.CFUNCTYPE(None, POINTER, POINTER)(lambda *_: calls.append(1))
    hlow.register_custom_call("f", target, device=device, convention=convention)
    run, target = hlow.compile(simple(), device=device), weakref.ref(target)
    hlow.register_custom_call("f", None, device=device)
    gc.collect()
    assert target() is not None
    np.asarray(run(np.float32([1, 2]))[0])
    assert calls == [1]


@pytest.mark.parametrize("device", ["interpreter", "cpu", "cuda-sim"])
def test_python_sees_no_layout_even_in_calls_that_differ_in_nothing_else(device):
    hlow.register_custom_call("f", lambda x, empty: x + np.float32([10, 20]))
    text = """x = f32[2,2] parameter(0)  e = f32[0] constant({})  t = transpose(x), dimensions={1,0}
        a = f32[2,2]{0,1} custom-call(x, e), custom_call_target="f"
        b = f32[2,2] custom-call(x, e), custom_call_target="f", operand_layout_constraints={f32[2,2]{0,1}, f32[0]}
        c = f32[2,2] custom-call(x, e), custom_call_target="f"
        d = f32[2,2] custom-call(t, e), custom_call_target="f"
        all = tuple(a, b, c, d)"""
    results = hlow.compile(text, device=device)(np.float32([[1, 2], [3, 4]]))
    assert [np.asarray(y).tolist() for y in results] == [[[11, 22], [13, 24]]] * 3 + [[[11, 23], [12, 24]]]


def test_c_can_fill_the_status_itself(device):
    @ctypes.CFUNCTYPE(None, POINTER, POINTER, POINTER, ctypes.c_size_t, POINTER)
    def target(out, operands, opaque, length, address):
        status = CustomCallStatus.from_address(address)
        status.short_text, status.length, status.failed = ctypes.string_at(opaque, length), length, True
        status.text = address + CustomCallStatus.short_text.offset

    hlow.register_custom_call("f", target)
    text = simple(', api_version=API_VERSION_STATUS_RETURNING_UNIFIED, backend_config="no luck"')
    with pytest.raises(ExecutionError, match='"f" failed: no luck'):
        hlow.compile(text, device=device)(np.float32([1, 2]))


@needs_c
def test_the_documented_c_example(device, tmp_path):
    (tmp_path / "halve.c").write_text(re.findall(r'```c title="halve.c"\n(.*?)```', DOC, re.DOTALL)[0])
    subprocess.run(["cc", "-shared", "-fPIC", "halve.c", "-o", "halve.so"], cwd=tmp_path, check=True)
    hlow.register_custom_call("halve", tmp_path / "halve.so")
    run = hlow.compile(simple(", api_version=API_VERSION_STATUS_RETURNING", "s32[]", "halve"), device=device)
    with pytest.raises(ExecutionError, match='"halve" failed: odd'):
        run(np.int32(7))
    assert run(np.int32(8))[0] == 4
