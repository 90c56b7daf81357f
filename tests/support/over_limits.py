"""Small programs that pass a limit, in each way of writing one. Each entry is a function that makes the module."""

import functools

import numpy as np

import hlow

DEEP = 2000
HUGE = 1 << 30  # two such axes pass the limit on elements
SCALAR = "tensor<f32>"


def hlo_calls(depth, times):
    text = "f0 { ROOT p = f32[] parameter(0) }\n"
    for i in range(depth):
        calls = " ".join(f"p{j + 1} = f32[] call(p{j}), to_apply=f{i}" for j in range(times))
        text += f"f{i + 1} {{ p0 = f32[] parameter(0) {calls} }}\n"
    return text


def _hlo_tuples(depth, times):
    tuples = (f"t{i + 1} = tuple({', '.join([f't{i}'] * times)})\n" for i in range(depth))
    return "t0 = f32[] parameter(0)\n" + "".join(tuples)


def _function(name, argument, lines, result, last):
    return f"func.func @{name}(%p0: {argument}) -> {result} {{\n{lines}\nreturn %p{last} : {result} }}\n"


def _mlir_calls(depth, times):
    text = _function(f"f{depth}", SCALAR, "", SCALAR, 0)
    for i in range(depth):
        calls = "\n".join(f"%p{j + 1} = call @f{i + 1}(%p{j}) : ({SCALAR}) -> {SCALAR}" for j in range(times))
        text += _function(f"f{i}" if i else "main", SCALAR, calls, SCALAR, times)
    return text


def _mlir_regions(depth):
    regions = '"stablehlo.case"(%i) ({\n' * depth + "stablehlo.return\n}) : (tensor<i32>) -> ()\n" * depth
    return f"func.func @main(%i: tensor<i32>) {{\n{regions}return\n}}"


def _mlir_splat(result):
    return _function("main", SCALAR, f"%p1 = stablehlo.constant dense<1.0> : {result}", result, 1)


def _built(make):
    b = hlow.Builder()
    return b.build(make(b, b.parameter("f32")))


def _traced_calls(b, x, depth=DEEP):
    return b.call(x, to_apply=lambda y: _traced_calls(b, y, depth - 1)) if depth else x


def _called_modules(depth, times):
    module = _built(lambda b, x: x)
    for _ in range(depth):
        module = _built(lambda b, x, f=module: functools.reduce(lambda y, _: b.call(y, to_apply=f), range(times), x))
    return module


def _python_tuples(depth, times):
    return lambda b, x: functools.reduce(lambda inner, _: (inner,) * times, range(depth), x)


def _built_tuples(depth, times):
    return lambda b, x: functools.reduce(lambda inner, _: b.tuple(*[inner] * times), range(depth), x)


def _parsed(text):
    return lambda: hlow.parse(text)


NESTING, RANK, ELEMENTS, PARTS, EXPANSION, MEMORY = "64 levels", "is 32", r"2\^48", "250,000", "5,000,000", r"2\^50"

# For each, the limit that its error must name.
PROGRAMS = {
    "HLO calls": (NESTING, _parsed(hlo_calls(DEEP, 1))),
    "HLO tuples": (NESTING, _parsed(_hlo_tuples(DEEP, 1))),
    "HLO tuple type": (NESTING, _parsed(f"x = {'(' * DEEP}f32[]{')' * DEEP} parameter(0)")),
    "HLO rank": (RANK, _parsed(f"x = f32[{','.join('1' * 33)}] parameter(0)")),
    "HLO vast rank": (RANK, _parsed(f"x = f32[{','.join('9' * 100_000)}] parameter(0)")),
    "HLO elements": (ELEMENTS, _parsed(f"x = f32[{HUGE},0,{HUGE}] parameter(0)")),
    "HLO inferred elements": (
        ELEMENTS,
        _parsed(f"x = f32[{1 << 48}] parameter(0) y = concatenate(x, x), dimensions={{0}}"),
    ),
    "HLO doubling tuples": (PARTS, _parsed(_hlo_tuples(50, 2))),
    "HLO doubling calls": (EXPANSION, _parsed(hlo_calls(40, 2))),
    "HLO memory": (MEMORY, _parsed(f"ROOT x = f64[{1 << 48}] iota(), iota_dimension=0")),
    "StableHLO calls": (NESTING, _parsed(_mlir_calls(DEEP, 1))),
    "StableHLO regions": (NESTING, _parsed(_mlir_regions(DEEP))),
    "StableHLO tuple type": (NESTING, _parsed(_mlir_splat(f"{'tuple<' * DEEP}{SCALAR}{'>' * DEEP}"))),
    "StableHLO rank": (RANK, _parsed(_mlir_splat(f"tensor<{'1x' * 33}f32>"))),
    "StableHLO vast rank": (RANK, _parsed(_mlir_splat(f"tensor<{'9x' * 100_000}f32>"))),
    "StableHLO elements": (ELEMENTS, _parsed(_mlir_splat(f"tensor<{HUGE}x{HUGE}xf32>"))),
    "StableHLO doubling calls": (EXPANSION, _parsed(_mlir_calls(40, 2))),
    "StableHLO memory": (MEMORY, _parsed(_mlir_splat(f"tensor<{1 << 48}xf64>"))),
    "Builder traced calls": (NESTING, lambda: _built(_traced_calls)),
    "Builder called modules": (NESTING, lambda: _called_modules(DEEP, 1)),
    "Builder tuples": (NESTING, lambda: _built(_built_tuples(DEEP, 1))),
    "Builder Python tuples": (NESTING, lambda: _built(_python_tuples(DEEP, 1))),
    "Builder rank": (RANK, lambda: _built(lambda b, x: b.reshape(x, dims=[1] * 33))),
    "Builder constant's rank": (RANK, lambda: _built(lambda b, x: b.constant(np.ones([1] * 33)))),
    "Builder elements": (ELEMENTS, lambda: _built(lambda b, x: b.broadcast(x, dims=[HUGE] * 2, dimensions=[]))),
    "Builder inferred elements": (
        ELEMENTS,
        lambda: _built(lambda b, x: b.pad(b.reshape(x, dims=[1]), x, padding=[(1 << 47, 1 << 47)])),
    ),
    "Builder doubling tuples": (PARTS, lambda: _built(_built_tuples(50, 2))),
    "Builder doubling Python tuples": (PARTS, lambda: _built(_python_tuples(50, 2))),
    "Builder doubling calls": (EXPANSION, lambda: _called_modules(40, 2)),
    "Builder memory": (MEMORY, lambda: _built(lambda b, x: b.iota(dtype="f64", dims=[1 << 48], iota_dimension=0))),
}
