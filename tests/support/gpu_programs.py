"""A program for each kind of GPU kernel, and ways to compile and run them.

Arguments are small whole numbers, so that every order of summing is exact and results are compared for equality.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from support.pipeline import compilation_of

import hlow
from hlow.backends.gpu import backend, pipeline
from hlow.backends.gpu.simulator.driver import Simulator
from hlow.backends.gpu.targets import SM_80
from hlow.backends.gpu.tuning import Tuning

# Two multiprocessors fill up so soon that small arrays reach wide loads and blocks that stride.
SMALL = {"multiprocessors": 2, "resident_threads": 1024, "tuning": Tuning(waves=4, radix_blocks=6)}
_EDGES = [n + d for n in (2, 16, 32, 64) for d in (-1, 0, 1)]
_EDGES += [36, 100, 128, 255, 256, 260, 1023, 2048, 2049, 4100, 16385, 70001]


def _combiner(name, op, dtype):
    return f"{name} {{\n a = {dtype}[] parameter(0)\n b = {dtype}[] parameter(1)\n ROOT c = {dtype}[] {op}\n}}\n"


_LIBRARY = {
    **{
        f"{op}_{dtype}": _combiner(f"{op}_{dtype}", f"{op}(a, b)", dtype)
        for op in ("add", "maximum", "minimum", "multiply", "subtract", "or", "xor")
        for dtype in ("f32", "f64", "f16", "bf16", "s32", "u32", "s64", "s8", "s4", "u16", "pred")
    },
    "second_f32": _combiner("second_f32", "copy(b)", "f32"),
    # Associative, but not commutative, and with no identity: the last element that is not zero.
    "last_set": """last_set {
      a = s32[] parameter(0)
      b = s32[] parameter(1)
      zero = s32[] constant(0)
      unset = pred[] compare(b, zero), direction=EQ
      ROOT c = s32[] select(unset, a, b)
    }""",
    # Of equal elements it keeps the left, so it finds the first only if the order is kept.
    "first_greatest": """first_greatest {
      a = f32[] parameter(0)
      i = s32[] parameter(1)
      b = f32[] parameter(2)
      j = s32[] parameter(3)
      keep = pred[] compare(a, b), direction=GE
      c = f32[] select(keep, a, b)
      k = s32[] select(keep, i, j)
      ROOT r = (f32[], s32[]) tuple(c, k)
    }""",
    "at_least": """at_least {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      ROOT c = pred[] compare(a, b), direction=GE
    }""",
    "by_key": """by_key {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      i = s32[] parameter(2)
      j = s32[] parameter(3)
      ROOT c = pred[] compare(a, b), direction=GT, type=TOTALORDER
    }""",
    "by_first_of_four": "by_first_of_four {\n"
    + "".join(
        f"p{i} = {dtype}[] parameter({i})\n" for i, dtype in enumerate(np.repeat(["f32", "s32", "f64", "s64"], 2))
    )
    + "ROOT c = pred[] compare(p0, p1), direction=LT\n}",
    "by_difference": """by_difference {
      a = f32[] parameter(0)
      b = f32[] parameter(1)
      i = s32[] parameter(2)
      j = s32[] parameter(3)
      d = f32[] subtract(a, b)
      zero = f32[] constant(0)
      ROOT c = pred[] compare(d, zero), direction=LT
    }""",
}


class Case(NamedTuple):
    body: str
    strategies: set[str]
    fills_device: bool = False  # whether it is meant for a device of `SMALL` size
    options: dict = {}  # noqa: RUF012
    magnitude: int = 4  # arguments lie from -magnitude to magnitude

    @property
    def text(self):
        used = [text for name, text in _LIBRARY.items() if f"={name}" in self.body]
        return "HloModule m\n" + "\n".join(used) + "\nENTRY main {\n" + self.body.replace("; ", "\n") + "\n}"

    def target(self, gpu):
        return dataclasses.replace(gpu, **SMALL) if self.fills_device else gpu


def _shape(dtype, dims):
    return f"{dtype}[{','.join(map(str, dims))}]"


def _reduce(dtype, dims, axes, reducer, strategy, initial=3, **more):
    kept = _shape(dtype, [n for d, n in enumerate(dims) if d not in axes])
    body = f"""x = {_shape(dtype, dims)} parameter(0); start = {dtype}[] constant({initial})
        ROOT y = {kept} reduce(x, start), dimensions={{{str(axes)[1:-1]}}}, to_apply={reducer}"""
    return Case(body, {strategy}, **more)


def _argmax(dims, axis, strategy):
    x, places, kept = _shape("f32", dims), _shape("s32", dims), [dims[1 - axis]]
    body = f"""x = {x} parameter(0); i = {places} iota(), iota_dimension={axis}
        low = f32[] constant(-inf); none = s32[] constant(-1)
        ROOT y = ({_shape("f32", kept)}, {_shape("s32", kept)}) reduce(x, i, low, none), dimensions={{{axis}}},
            to_apply=first_greatest"""
    return Case(body, {strategy})


def _softmax(rows, length, strategies=frozenset({"row pipeline"}), **more):
    """Its shape, in exact arithmetic."""
    full = f"f32[{rows},{length}]"
    body = f"""x = {full} parameter(0); low = f32[] constant(-inf); zero = f32[] constant(0)
        m = f32[{rows}] reduce(x, low), dimensions={{1}}, to_apply=maximum_f32
        ms = {full} broadcast(m), dimensions={{0}}; d = {full} subtract(x, ms); e = {full} multiply(d, d)
        s = f32[{rows}] reduce(e, zero), dimensions={{1}}, to_apply=add_f32
        ss = {full} broadcast(s), dimensions={{0}}; ROOT y = {full} divide(e, ss)"""
    return Case(body, set(strategies), **more)


def _transpose(dtype, dims, order, strategy="transpose", **more):
    result = _shape(dtype, [dims[d] for d in order])
    body = f"x = {_shape(dtype, dims)} parameter(0); ROOT y = {result} transpose(x), dimensions={{{str(order)[1:-1]}}}"
    return Case(body, {strategy}, **more)


def _transposes(count, strategy):
    lines = [
        f"x{i} = f64[20,40] parameter({i}); t{i} = f64[40,20] transpose(x{i}), dimensions={{1,0}}" for i in range(count)
    ]
    lines += [f"s{i} = f64[40,20] add({'s' if i > 1 else 't'}{i - 1}, t{i})" for i in range(1, count)]
    return Case("; ".join(lines), {strategy})


def _scatter(dtype, count, combiner, strategy, window=1, rows=9, **more):
    """Windows of `window` rows, which overlap and partly fall outside."""
    body = f"""x = {dtype}[{rows},3] parameter(0); i = s32[{count},1] parameter(1)
        u = {dtype}[{count},{window},3] parameter(2)
        ROOT y = {dtype}[{rows},3] scatter(x, i, u), update_window_dims={{1,2}}, inserted_window_dims={{}},
            scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply={combiner}"""
    return Case(body, {strategy}, **{"magnitude": 9} | more)


def _sort(dims, axis, comparator, strategy, **more):
    keys, places = _shape("f32", dims), _shape("s32", dims)
    body = f"""x = {keys} parameter(0); i = {places} iota(), iota_dimension={axis}
        ROOT y = ({keys}, {places}) sort(x, i), dimensions={{{axis}}}, is_stable=true, to_apply={comparator}"""
    return Case(body, {strategy}, magnitude=300, **more)


def _top_k(dtype, lines, length, random):
    k = min(length, random.choice([1, 2, 5, 16, 100, 512, 513]))
    body = f"""x = {dtype}[{lines},{length}] parameter(0)
        ROOT y = ({dtype}[{lines},{k}], s32[{lines},{k}]) topk(x), k={k}, largest={random.choice(["true", "false"])}"""
    return Case(body, set(), magnitude=random.choice([1, 100, 30000]))


def _scan(dtype, dims, axis, reducer, strategy, reverse=False, **more):
    n, full = dims[axis], _shape(dtype, dims)
    size = "x".join(str(n if d == axis else 1) for d in range(len(dims)))
    pad = "x".join((f"0_{n - 1}" if reverse else f"{n - 1}_0") if d == axis else "0_0" for d in range(len(dims)))
    body = f"""x = {full} parameter(0); zero = {dtype}[] constant(0)
        ROOT y = {full} reduce-window(x, zero), window={{size={size} pad={pad}}}, to_apply={reducer}"""
    return Case(body, {strategy}, **more)


def _dot(given, made, rows, depth, columns, strategy, **more):
    body = f"""a = {given}[2,{rows},{depth}] parameter(0); b = {given}[2,{columns},{depth}] parameter(1)
        d = {made}[2,{rows},{columns}] dot(a, b), lhs_batch_dims={{0}}, rhs_batch_dims={{0}},
            lhs_contracting_dims={{2}}, rhs_contracting_dims={{2}}
        ROOT y = {made}[2,{rows},{columns}] multiply(d, d)"""
    return Case(body, {strategy}, **{"magnitude": 2} | more)


CASES = {
    "loop": Case(
        """x = f32[300,100] parameter(0); y = f32[300,100] parameter(1); s = f32[300,100] add(x, y)
        p = f32[300,100] multiply(s, y); ROOT r = (f32[300,100], f32[300,100]) tuple(s, p)""",
        {"loop"},
        True,
    ),
    "loop of bytes": Case("x = s8[64,80] parameter(0); ROOT y = s8[64,80] multiply(x, x)", {"loop"}, True),
    "loop by rows": Case(
        """x = f32[70,768] parameter(0); b = f32[768] parameter(1); c = f32[70,768] broadcast(b), dimensions={1}
        ROOT y = f32[70,768] add(x, c)""",
        {"loop"},
        True,
    ),
    "loop of odd size": Case(
        """x = f32[71,99] parameter(0); b = f32[99] parameter(1); c = f32[71,99] broadcast(b), dimensions={1}
        i = f32[71,99] iota(), iota_dimension=0; s = f32[71,99] add(x, c); ROOT y = f32[71,99] multiply(s, i)""",
        {"loop"},
        True,
    ),
    "loop over short rows": _reduce("f32", [2000, 12], [1], "add_f32", "loop", fills_device=True),
    "loop that gathers": Case(
        """x = f64[500] parameter(0); i = s32[40,32] parameter(1)
        ROOT y = f64[40,32] gather(x, i), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0},
            index_vector_dim=2, slice_sizes={1}""",
        {"loop"},
        True,
        magnitude=600,
    ),
    "rows": _reduce("f32", [37, 4100], [1], "add_f32", "row reduce"),
    "rows that share a warp": _reduce("f64", [1003, 34], [1], "maximum_f64", "row reduce", fills_device=True),
    "rows of bf16": _reduce("bf16", [5, 3, 520], [0, 2], "add_bf16", "row reduce"),
    "rows in two stages": _reduce("f32", [3, 70001], [1], "add_f32", "row reduce in two stages"),
    "rows with atomics": _reduce("s32", [70001], [0], "add_s32", "row reduce with atomics"),
    "rows with narrow atomics": _reduce("s8", [3, 70001], [1], "add_s8", "row reduce with atomics"),
    "rows in order": _reduce("s32", [9, 777], [1], "last_set", "row reduce", magnitude=1),
    "rows of argmax": _argmax([2, 50021], 1, "row reduce in two stages"),
    "columns": _reduce("f32", [3, 100, 132], [1], "add_f32", "column reduce"),
    "columns that stride": _reduce("f16", [40, 5001], [0], "minimum_f16", "column reduce", fills_device=True),
    "columns in two stages": _reduce("f32", [20011, 3], [0], "add_f32", "column reduce in two stages"),
    "columns with atomics": _reduce("u32", [2100, 64], [0], "maximum_u32", "column reduce with atomics"),
    "columns of argmax": _argmax([333, 70], 0, "column reduce"),
    "side output": Case(
        """x = f32[90,70] parameter(0); y = f32[90,70] multiply(x, x); zero = f32[] constant(0)
        s = f32[70] reduce(y, zero), dimensions={0}, to_apply=add_f32; ROOT r = (f32[90,70], f32[70]) tuple(y, s)""",
        {"column reduce"},
    ),
    "transposed output": Case(
        """x = f32[50,7,36] parameter(0); zero = f32[] constant(0)
        s = f32[7,36] reduce(x, zero), dimensions={0}, to_apply=add_f32
        ROOT t = f32[36,7] transpose(s), dimensions={1,0}""",
        {"column reduce"},
    ),
    "group": Case(
        """x = f32[50,200] parameter(0); y = s32[70,300] parameter(1); zero = f32[] constant(0); z = s32[] constant(0)
        s = f32[50] reduce(x, zero), dimensions={1}, to_apply=add_f32
        t = s32[70] reduce(y, z), dimensions={1}, to_apply=maximum_s32; ROOT r = (f32[50], s32[70]) tuple(s, t)""",
        {"horizontal fusion"},
    ),
    "softmax": _softmax(35, 1000),
    "softmax of short rows": _softmax(1001, 37, fills_device=True),
    "softmax of long rows": _softmax(16, 20000, {"row reduce", "loop"}, magnitude=2),
    "transpose": _transpose("f32", [3, 45, 70], [0, 2, 1]),
    "transpose of bytes": _transpose("s8", [132, 3, 260], [2, 1, 0]),
    "transpose of merged axes": _transpose("f16", [20, 6, 7, 50], [0, 3, 1, 2], fills_device=True),
    "transpose too thin to tile": _transpose("f32", [100, 5], [1, 0], "loop"),
    "transposes in smaller tiles": _transposes(8, "transpose"),
    "transposes with no room for tiles": _transposes(24, "loop"),
    "transposes within a fusion": Case(
        """x = f32[50,70] parameter(0); y = f64[50,70] parameter(1); z = f32[70,50] parameter(2)
        a = f32[70,50] transpose(x), dimensions={1,0}; b = f64[70,50] transpose(y), dimensions={1,0}
        s = f32[70,50] add(a, z); c = f32[70,50] convert(b); p = f32[70,50] multiply(s, c)
        ROOT r = (f32[70,50], f32[70,50]) tuple(s, p)""",
        {"transpose"},
    ),
    "slices": Case(
        """x = f32[50,96] parameter(0); a = f32[50,32] slice(x), slice={[0:50], [0:32]}
        b = f32[16,72] slice(x), slice={[3:50:3], [24:96]}; ROOT r = (f32[50,32], f32[16,72]) tuple(a, b)""",
        {"slices"},
        True,
    ),
    "update": Case(
        """x = f32[30,64] parameter(0); u = f32[9,64] parameter(1); i = s32[] parameter(2)
        ROOT y = f32[30,64] dynamic-update-slice(x, u, i, i)""",
        {"update in place"},
        True,
        magnitude=40,
    ),
    "scatter of a window to each batch": Case(
        """x = f32[40,9,16] parameter(0); i = s32[40,1] parameter(1); u = f32[40,4,16] parameter(2)
        ROOT y = f32[40,9,16] scatter(x, i, u), update_window_dims={1,2}, inserted_window_dims={},
            input_batching_dims={0}, scatter_indices_batching_dims={0}, scatter_dims_to_operand_dims={1},
            index_vector_dim=1, to_apply=subtract_f32""",
        {"scatter"},
        True,
        magnitude=7,
    ),
    "scatter by empty indices": Case(
        """x = s32[5] parameter(0); i = s32[7,0] parameter(1); u = s32[7,5] parameter(2)
        ROOT y = s32[5] scatter(x, i, u), update_window_dims={1}, inserted_window_dims={},
            scatter_dims_to_operand_dims={}, index_vector_dim=1, to_apply=add_s32""",
        {"scatter with atomics"},
    ),
    "scatter in turn": _scatter("f32", 10, "second_f32", "scatter in turn", window=2),
    "scatter-add": _scatter("f32", 300, "add_f32", "scatter with atomics", window=2),
    "histogram": _scatter("s32", 9001, "add_s32", "histogram"),
    "histogram of floats": _scatter("f32", 5000, "add_f32", "histogram", window=2),
    "histogram of maxima": _scatter("f64", 5000, "maximum_f64", "histogram"),
    "scatter-add of f16": _scatter("f16", 100, "add_f16", "scatter with atomics"),
    "scatter-max of floats": _scatter("f64", 100, "maximum_f64", "scatter with atomics"),
    "scatter-min": _scatter("s64", 100, "minimum_s64", "scatter with atomics"),
    "scatter-add of s4": _scatter("s4", 100, "add_s4", "scatter with atomics"),
    "scatter-or": _scatter("pred", 20, "or_pred", "scatter with atomics"),
    "scatter that overwrites": _scatter("f32", 1300, "second_f32", "scatter by sorted segments", window=2),
    "deterministic scatter": _scatter(
        "f32", 17000, "add_f32", "scatter by sorted segments", rows=300, magnitude=300, options={"deterministic": True}
    ),
    "scatter that crowds one place": _scatter(
        "f64", 40000, "add_f64", "scatter by sorted segments", rows=1, magnitude=1, options={"deterministic": True}
    ),
    "scatter that misses most places": _scatter(
        "f32", 600, "add_f32", "scatter by sorted segments", rows=900, magnitude=1, options={"deterministic": True}
    ),
    "scatter of scalars in order": Case(
        """x = s32[3,700] parameter(0); i = s32[3,6000,1] parameter(1); u = s32[3,6000] parameter(2)
        ROOT y = s32[3,700] scatter(x, i, u), update_window_dims={}, inserted_window_dims={1}, input_batching_dims={0},
            scatter_indices_batching_dims={0}, scatter_dims_to_operand_dims={1}, index_vector_dim=2,
            to_apply=last_set""",
        {"scatter by sorted segments"},
        magnitude=800,
    ),
    "scatter-add in batches": _scatter("f32", 1001, "add_f32", "scatter with atomics", rows=99, fills_device=True),
    "select-and-scatter along features": Case(
        """x = f32[17,20,16] parameter(0); g = f32[9,10,16] parameter(1); s = f32[9,10,16] multiply(g, g)
        one = f32[] constant(1); ROOT y = f32[17,20,16] select-and-scatter(x, s, one),
            window={size=3x3x1 stride=2x2x1 pad=1_1x0_1x0_0}, select=at_least, scatter=subtract_f32""",
        {"select-and-scatter"},
        True,
    ),
    "select-and-scatter": Case(
        """x = f32[3,17,20] parameter(0); s = f32[3,9,7] parameter(1); one = f32[] constant(1)
        ROOT y = f32[3,17,20] select-and-scatter(x, s, one), window={size=1x3x4 stride=1x2x3 pad=0_0x1_1x0_2},
            select=at_least, scatter=subtract_f32""",
        {"select-and-scatter"},
    ),
    "sort": _sort([37, 45], 0, "by_difference", "bitonic sort"),
    "sort of long rows": _sort([2, 9001], 1, "by_difference", "tiled bitonic sort", fills_device=True),
    "sort of long keys": _sort([2, 17001], 1, "by_key", "radix sort", fills_device=True),
    "sort of wide records": Case(
        """x = f32[16500] parameter(0); i = s32[16500] parameter(1); a = f64[16500] parameter(2)
        b = s64[16500] parameter(3); ROOT y = (f32[16500], s32[16500], f64[16500], s64[16500]) sort(x, i, a, b),
            dimensions={0}, is_stable=true, to_apply=by_first_of_four""",
        {"radix sort"},
        magnitude=3000,
    ),
    "top-k of most of a long line": Case(
        "x = s8[2,5000] parameter(0); ROOT y = (s8[2,4000], s32[2,4000]) topk(x), k=4000, largest=true",
        {"radix sort"},
        magnitude=127,
    ),
    "top-k": Case(
        "x = bf16[3,2500] parameter(0); ROOT y = (bf16[3,7], s32[3,7]) topk(x), k=7, largest=true",
        {"top-k by tournament"},
        magnitude=200,
    ),
    "top-k in three rounds": Case(
        "x = u8[2,10241] parameter(0); ROOT y = (u8[2,500], s32[2,500]) topk(x), k=500, largest=false",
        {"top-k by tournament"},
        magnitude=100,
    ),
    "top-k of equal elements that have padding's key": Case(
        "x = u8[2050] parameter(0); ROOT y = (u8[9], s32[9]) topk(x), k=9, largest=true",
        {"top-k by tournament"},
        magnitude=0,
    ),
    "top-k of most of a line": Case(
        "x = f32[2500] parameter(0); ROOT y = (f32[900], s32[900]) topk(x), k=900, largest=true",
        {"tiled bitonic sort"},
        magnitude=200,
    ),
    "scan": _scan("f32", [5, 1100], 1, "add_f32", "scan"),
    "scan of short rows": _scan("s32", [70, 21], 1, "maximum_s32", "scan", reverse=True),
    "scan in chunks": _scan("s32", [4501], 0, "add_s32", "chunked scan", reverse=True),
    "scan of columns": _scan("f64", [300, 40], 0, "add_f64", "chunked scan"),
    "dot": _dot("f32", "f32", 130, 37, 70, "tiled gemm", fills_device=True),
    "dot of doubles": _dot("f64", "f64", 65, 20, 64, "tiled gemm", fills_device=True),
    "dot of bytes": _dot("s8", "s32", 5, 50, 33, "tiled gemm"),
    "dot with a long sum": _dot("bf16", "f32", 9, 1001, 12, "split-k gemm", magnitude=1),
    "convolution": Case(
        """x = f32[2,6,9,11] parameter(0); k = f32[10,3,3,2] parameter(1)
        ROOT y = f32[2,10,9,9] convolution(x, k), dim_labels=bf01_oi01->bf01, feature_group_count=2,
            window={size=3x2 stride=2x1 pad=5_5x0_0 rhs_dilate=1x2 rhs_reversal=0x1}""",
        {"tiled gemm"},
    ),
    "depthwise convolution": Case(
        """x = bf16[2,9,11,16] parameter(0); k = bf16[3,2,1,16] parameter(1)
        c = bf16[2,9,5,16] convolution(x, k), dim_labels=b01f_01io->b01f, feature_group_count=16,
            window={size=3x2 stride=1x2 pad=1_1x0_0 rhs_reversal=1x0}; ROOT y = bf16[2,9,5,16] abs(c)""",
        {"direct convolution"},
        True,
    ),
    "depthwise convolution along rows": Case(
        """x = f32[3,4,9,8] parameter(0); k = f32[8,1,3,3] parameter(1)
        ROOT y = f32[3,8,9,16] convolution(x, k), dim_labels=bf01_oi01->bf01, feature_group_count=4,
            window={size=3x3 pad=1_1x6_4}""",
        {"direct convolution"},
        True,
    ),
    "random state": Case(
        """a = u64[2] rng-get-and-update-state(), delta=9223372036854775807
        b = u64[2] rng-get-and-update-state(), delta=9223372036854775807
        c = u64[2] rng-get-and-update-state(), delta=1; ROOT r = (u64[2], u64[2], u64[2]) tuple(a, b, c)""",
        {"random state"},
    ),
    "dynamic shapes": Case(
        """x = f32[6,50] parameter(0); n = s32[] constant(4); m = s32[] constant(33)
        d = f32[<=6,<=50] custom-call(x, n, m), custom_call_target="SliceToDynamic"; zero = f32[] constant(0)
        ROOT y = f32[] reduce(d, zero), dimensions={0,1}, to_apply=add_f32""",
        {"row reduce"},
    ),
}


def arguments_for(module, magnitude=4):
    random = np.random.default_rng(0)
    shapes = module.entry.parameter_shapes
    return [random.integers(-magnitude, magnitude + 1, shape.dims).astype(shape.dtype.numpy) for shape in shapes]


def code_for(text, gpu=SM_80, donated=(), dialect=None, **options):
    """With no vendor's libraries, so that every kernel is generated."""
    compilation = compilation_of(hlow.parse(text) if isinstance(text, str) else text, donated, "cuda", **options)
    return pipeline.generate(compilation, gpu, pipeline.VendorLibraries(accepts=lambda _: False), dialect)


def strategies_in(code):
    return [kernels.strategy.name for kernels in code.kernels.values()] + ["persistent loop"] * len(code.loops)


@functools.cache
def simulator(gpu):
    return Simulator(gpu)


def run_on(driver, module, arguments, **options):
    """The results; those of a program with dynamic shapes have one more at the end, which tells of faults."""
    run = backend.load(driver, compilation_of(module, device=driver.name, **options)).run
    return [np.asarray(x) for x in run(*arguments)]


def check(case, driver):
    module = hlow.parse(case.text)
    arguments = arguments_for(module, case.magnitude)
    wanted = hlow.compile(module, "interpreter")(*arguments)
    for got, want in zip(run_on(driver, module, arguments, **case.options)[: len(wanted)], wanted, strict=True):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got, want)


def random_case(random):
    """One of the tiled kernels, at sizes on and around the edges of its tiles."""

    def sizes(count, most=150_000):
        while np.prod(dims := [random.choice(_EDGES) for _ in range(count)]) > most:
            pass
        return dims

    rank, more = random.randint(1, 3), {"fills_device": random.random() < 0.5}
    dims, axis, dtype = sizes(rank), random.randrange(rank), random.choice(["f32", "f64", "s32", "s8", "u16"])
    reducer = "last_set" if dtype == "s32" else f"{random.choice(['add', 'maximum'])}_{dtype}"
    order = random.sample(range(rank + 1), rank + 1)
    makers = [
        lambda: _reduce(dtype, dims, sorted({axis, random.randrange(rank)}), reducer, "", **more),
        lambda: _argmax(sizes(2), random.randrange(2), "")._replace(**more),
        lambda: _softmax(*sizes(2), magnitude=2, **more),
        lambda: _transpose(dtype, sizes(rank + 1), order, **more),
        lambda: _scan(
            dtype, sizes(rank, 5000), axis, reducer.replace("last_set", "add_s32"), "", random.random() < 0.5
        ),
        lambda: _sort(sizes(rank, 40_000), axis, random.choice(["by_key", "by_difference"]), "", **more),
        lambda: _top_k(dtype, *sizes(2), random),
        lambda: _scatter(
            "f32",
            *sizes(1, 20_000),
            random.choice(["add_f32", "second_f32", "subtract_f32"]),
            "",
            rank,
            rows=random.choice([3, 9, 5000]),
            magnitude=random.choice([1, 9, 300]),
            options={"deterministic": random.random() < 0.5},
            **more,
        ),
        lambda: _dot(
            *random.choice([("f32", "f32"), ("f64", "f64"), ("s8", "s32")]), *sizes(3, 10**6), "", magnitude=1
        ),
    ]
    return random.choice(makers)()
