import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.ffi import built_handlers

import hlow
from hlow.backends.cpu import pipeline
from hlow.errors import ArgumentError, ExecutionError, UnsupportedError
from hlow.llvm.processors import host_target
from hlow.runtime.custom_calls.ffi_api import register_type
from hlow.system import fingerprint
from hlow.system.resources import usable_threads

IN_PLACE = ", output_to_operand_aliasing={{}: (0, {})}"


@pytest.fixture(params=["interpreter", "cpu", "cuda-sim"])
def device(request):
    return request.param


@pytest.fixture
def library(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("hlow.runtime.custom_calls.registry._TARGETS", {})
    library = ctypes.CDLL(built_handlers(tmp_path_factory))
    library.last_description.restype = ctypes.c_char_p
    for function in library.last_read, library.number_type_id, library.number_type_info:
        function.restype = ctypes.c_void_p
    register_type(library.number_type_id(), library.number_type_info())
    return library


def call(operands, attributes="{}", more=""):
    config = attributes.replace('"', '\\"')
    typed = f'api_version=API_VERSION_TYPED_FFI, backend_config="{config}"'
    return f'custom-call({operands}), custom_call_target="f", {typed}{more}'


def unary(shape, *args, **kwargs):
    return f"x = {shape} parameter(0)\ny = {shape} {call('x', *args, **kwargs)}"


def looped(state, other, step, trips=5):
    """A loop that replaces `x` by `step`, which may also read `w`."""
    both = f"(s32[], {state}, {other})"
    return f"""HloModule m
    more {{ s = {both} parameter(0)  i = get-tuple-element(s), index=0  n = s32[] constant({trips})
        ROOT c = compare(i, n), direction=LT }}
    body {{ s = {both} parameter(0)  i = get-tuple-element(s), index=0  one = s32[] constant(1)
        x = get-tuple-element(s), index=1  w = get-tuple-element(s), index=2
        y = {state} {step}
        ROOT t = tuple(add(i, one), y, w) }}
    ENTRY main {{ x = {state} parameter(0)  w = {other} parameter(1)  zero = s32[] constant(0)
        s = while(tuple(zero, x, w)), condition=more, body=body
        ROOT y = get-tuple-element(s), index=1 }}"""


def results(run, *arguments):
    return [np.asarray(x).tolist() for x in run(*arguments)]


def placed(values, offset):
    """These floats, at this many bytes past a cache line."""
    memory = np.zeros(4 * len(values) + 128, np.uint8)
    array = memory[-memory.ctypes.data % 64 + offset :][: 4 * len(values)].view(np.float32)
    array[:] = values
    return array


@pytest.mark.parametrize(
    ("attributes", "seen"),
    [
        ("{}", ""),
        ("{s64 = -3, f64 = 0.1, f32 = 2.5 : f32, s8 = 255 : i8}", "f32=2.5 f64=0.1 s8=-1 s64=-3"),
        ("{u64 = 18446744073709551615 : ui64, flag = true}", "u64=18446744073709551615 flag=1"),
        ("{f32 = 0x7F800000 : f32, f64 = 1.0 : f32, s64 = 1 : i32}", "f32=inf"),
        ('{text = "a, b}", inner = {f32 = 4.0 : f32}}', "text=a, b} inner.f32=4"),
        ("{array = array<i32: 1, -2>}", "array=2:1,-2,"),
        ("{array = array<i32>}", "array=0:"),
        ("{array = dense<[[1, 2], [3, 4]]> : tensor<2x2xi32>}", "array=4:2,3,4,"),
        ("{array = dense<7> : tensor<5xi32>}", "array=5:7,7,7,"),
    ],
)
def test_attributes_keep_their_types(library, attributes, seen):
    hlow.register_custom_call("f", library.describe)
    hlow.compile(f"y = () {call('', attributes, ', custom_call_has_side_effect=true')}")()
    assert library.last_description().decode().strip() == seen


def test_tuples_are_flattened_and_a_token_is_a_buffer(library, device):
    hlow.register_custom_call("f", library.describe)
    text = f"""x = c64[2,3]{{0,1}} parameter(0)  e = bf16[0] constant({{}})  t = token[] after-all()
        y = (token[], (pred[], u16[4,1])) {call("tuple(x, t), e")}"""
    hlow.compile(text, device=device)(np.zeros((2, 3), np.complex64))
    assert library.last_description() == b"15[2,3,] 17[] 16[0,] -> 17[] 1[] 7[4,1,] "


@pytest.mark.parametrize("dtype", ["f32", "c64"])
def test_buffers_lie_in_their_layouts(library, device, dtype):
    hlow.register_custom_call("f", library.copy)
    layouts = f", operand_layout_constraints={{{dtype}[2,3,4]{{0,2,1}}, {dtype}[2,3,4]{{2,1,0}}}}"
    text = f"x = {dtype}[2,3,4] parameter(0)  y = ({dtype}[24], {dtype}[4,2,3]{{0,2,1}}) {call('x, x', more=layouts)}"
    x = (np.arange(24, dtype=np.float32) * (1 if dtype == "f32" else 1 - 2j)).reshape(2, 3, 4)
    expected = [x.transpose(1, 2, 0).ravel().tolist(), x.transpose(2, 0, 1).tolist()]
    assert results(hlow.compile(text, device=device), x) == expected


def test_an_alias_is_in_place_and_spares_an_operand_that_is_still_needed(library, device):
    hlow.register_custom_call("f", library.bump)
    text = f"""x = f32[2] parameter(0)  n = negate(x)
        a = f32[2] {call("x, n", more=IN_PLACE)}  b = f32[2] {call("n, n", more=IN_PLACE)}  t = tuple(a, b, n)"""
    x = np.float32([1, 2])
    assert results(hlow.compile(text, device=device), x) == [[0, 2], [-2, -2], [-1, -2]]
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("size", [1, 200, 5000])
@pytest.mark.parametrize("offset", [0, 4, 16])
@pytest.mark.parametrize("donate", [(), (0,)])
def test_buffers_are_aligned_wherever_the_arguments_lie(library, size, offset, donate):
    hlow.register_custom_call("f", library.bump)
    run = hlow.compile(looped(f"f32[{size}]", "f32[1000]", call("x, w", more=IN_PLACE)), donate=donate)
    x, w = placed(range(size), offset), placed([3] * 1000, offset)
    assert results(run, x, w) == [[15, *range(1, size)]]
    assert (library.last_read() == w.ctypes.data) == (offset == 0)


def test_a_small_constant_is_aligned(library):
    hlow.register_custom_call("f", library.bump)
    constants = "".join(f"c{i} = f32[] constant({i + 1})  " for i in range(6))
    text = f"x = f32[] parameter(0)  {constants} y = f32[] {call('x, c0, c1, c2, c3, c4, c5', more=IN_PLACE)}"
    assert results(hlow.compile(text), np.float32(1)) == [7]


@pytest.mark.parametrize("is_typed", [True, False])
def test_a_loop_of_calls_runs_no_python_and_copies_nothing(library, is_typed):
    hlow.register_custom_call("f", library.bump if is_typed else library.untyped_negate)
    step = call("x, w", more=IN_PLACE) if is_typed else f'custom-call(x), custom_call_target="f"{IN_PLACE}'
    run, x, events = hlow.compile(looped("f32[1]", "f32[1]", step, trips=1001)), np.float32([2]), []
    run(x, x)
    sys.setprofile(lambda frame, event, _: events.append(event))
    (y,) = run(x, x)
    sys.setprofile(None)
    assert y.tolist() == [2004 if is_typed else -2] and events.count("call") < 20
    plan = pipeline.generate(run._build.compilation, host_target()).plan
    assert [type(thunk).__name__ for thunk in plan.thunks[-1].body] == ["Launch", "Call"]  # the first counts


def test_an_error_stops_the_run_and_the_next_one_works(library, device):
    hlow.register_custom_call("f", library.scale)
    run = hlow.compile(looped("f32[2]", "f32[]", call("x", "{factor = 2.0 : f32}")), device=device)
    with pytest.raises(ExecutionError, match='"f" failed: OUT_OF_RANGE: negative'):
        run(np.float32([-1, 2]), np.float32(0))
    assert results(run, np.float32([1, 2]), np.float32(0)) == [[32, 64]]


def test_threads_may_share_a_call_site(library):
    hlow.register_custom_call("f", library.bump)
    run = hlow.compile(looped("f32[1]", "f32[1]", call("x, w", more=IN_PLACE), trips=5000))
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda i: results(run, np.float32([0]), np.float32([i])), range(8)))
    assert sums == [[[5000 * i]] for i in range(8)]


def test_each_stage_passes_state_to_the_next(library, device):
    stages = {name: library[name] for name in ("instantiate", "prepare", "initialize")}
    hlow.register_custom_call("f", {**stages, "execute": library.report})
    gc.collect()
    before = library.numbers_alive()
    run = hlow.compile(f"y = s32[] {call('', '{start = 7 : i32}')}", device=device)
    assert (results(run), results(run), library.numbers_alive()) == ([712], [712], before + 1)
    del run
    gc.collect()
    assert library.numbers_alive() == before


def test_each_call_site_is_instantiated_once(library, device):
    hlow.register_custom_call("f", {"instantiate": library.instantiate, "execute": library.count})
    first, second = (call("", f"{{start = {n} : i32}}") for n in (10, 20))
    run = hlow.compile(f"a = s32[] {first}  b = s32[] {second}  t = tuple(a, b)", device=device)
    assert (results(run), results(run)) == ([10, 20], [11, 21])


def test_a_loop_that_alternates_its_buffers_has_one_state(library, device):
    hlow.register_custom_call("f", {"instantiate": library.instantiate, "execute": library.count})
    run = hlow.compile(looped("s32[2000]", "s32[]", call("x", "{start = 0 : i32}")), device=device)
    assert results(run, np.zeros(2000, np.int32), np.int32(0))[0][0] == 4


def test_a_failure_to_instantiate_stops_the_compile(library, device):
    hlow.register_custom_call("f", {"instantiate": library.instantiate, "execute": library.count})
    with pytest.raises(ExecutionError, match="INVALID_ARGUMENT: no such start"):
        hlow.compile(f"y = s32[] {call('', '{start = -1 : i32}')}", device=device)


def test_a_future_is_awaited_while_the_pool_works(library, device):
    hlow.register_custom_call("f", library.negate_later)
    run, x = hlow.compile(looped("f32[20]", "f32[]", call("x")), device=device), np.arange(20, dtype=np.float32)
    with pytest.raises(ExecutionError, match="INTERNAL: a zero"):
        run(x, x[0])
    assert results(run, x + 1, x[0]) == [(-x - 1).tolist()]


def test_the_context_has_a_run_id_threads_and_scratch(library):
    hlow.register_custom_call("f", library.context)
    run = hlow.compile(f"a = s32[4] {call('', '{i = 0}')}  b = s32[4] {call('', '{i = 1}')}  t = tuple(a, b)")
    (a, b), (later, _) = results(run), results(run)
    assert a == b and a[0] != later[0] and a[1:] == [0, usable_threads(), 0]


@pytest.mark.parametrize(
    ("handler", "text", "error", "message"),
    [
        ("from_the_future", unary("f32[]"), UnsupportedError, r"version 0\.99 of XLA's FFI"),
        ("needs_internals", unary("f32[]"), ExecutionError, "needs XLA's internal API"),
        ("needs_stream", unary("f32[]"), ExecutionError, "there is no stream"),
        ("count", unary("f32[]"), ExecutionError, "no stage has set a state"),
        ("scale", unary("f32[]", "{factor = 2.0 : f64}"), ExecutionError, "Wrong scalar data type"),
        ("copy", unary("f32[]", "{sizes = [1, 2]}"), UnsupportedError, "attribute sizes"),
        ("copy", unary("f32[]", "opaque"), UnsupportedError, "must be a dictionary"),
        ("copy", f"x = f32[] parameter(0)  y = s4[2] {call('x')}", UnsupportedError, "takes s4"),
    ],
    ids=range(8),
)
def test_what_cannot_be_served_is_a_clear_error(library, device, handler, text, error, message):
    hlow.register_custom_call("f", library[handler])
    with pytest.raises(error, match=message):
        hlow.compile(text, device=device)(np.float32(1))


@pytest.mark.parametrize("stages", [{}, {"prepare": 8}, {"execute": 8, "finish": 8}, {"execute": abs}])
def test_bad_stages_are_refused(stages):
    with pytest.raises(ArgumentError):
        hlow.register_custom_call("f", stages)


def test_a_target_that_hlow_has_a_meaning_for_goes_to_no_handler(library, device):
    hlow.register_custom_call("lapack_spotrf_ffi", library.needs_stream)
    factor = call("x", "{uplo = 76 : ui8}").replace('"f"', '"lapack_spotrf_ffi"')
    run = hlow.compile(f"x = f32[1,1] parameter(0)  y = (f32[1,1], s32[]) {factor}", device=device)
    assert results(run, np.float32([[9]])) == [[[3]], 0]


def test_a_cache_hit_calls_what_is_registered_now(library, tmp_path, monkeypatch):
    monkeypatch.setenv("HLOW_CACHE", "on")
    monkeypatch.setenv("HLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fingerprint, "compiler_digest", lambda: "this code")
    text = unary("f32[2,2]", "{factor = 3.0 : f32}", ", operand_layout_constraints={f32[2,2]{0,1}}")
    x = np.float32([[1, 2], [3, 4]])
    hlow.register_custom_call("f", lambda x, factor: x + np.float32(factor))
    assert results(hlow.compile(text), x) == [(x + 3).tolist()]
    monkeypatch.setattr(pipeline, "generate", None)
    for handler, expected in (library.scale, 3 * x.T), (library.copy, x.T):
        hlow.register_custom_call("f", handler)
        assert results(hlow.compile(text), x) == [expected.tolist()]
