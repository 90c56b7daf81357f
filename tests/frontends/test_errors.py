"""A fault is reported at its place, and no text raises anything but an HlowError."""

import re

import numpy as np
import pytest
from support.over_limits import hlo_calls

import hlow
from hlow.errors import HlowError, ParseError, ShapeError, UnsupportedError
from hlow.frontends import parse
from hlow.ir.limits import MAX_NESTING
from hlow.ir.verifier import verify

X = "x = f32[2,3] parameter(0)\n"


def mlir(line, result="tensor<2x3xf32>"):
    return f"func.func @main(%x: tensor<2x3xf32>) -> {result} {{\n{line}\nreturn %r : {result}\n}}".replace(
        "$T", "tensor<2x3xf32>"
    )


def test_the_whole_message():
    with pytest.raises(ShapeError) as caught:
        parse(X + "  t = f32[3,2] transpose(x), dimensions={1,1}", "model.hlo")
    assert str(caught.value).splitlines() == [
        "model.hlo:2:30: error: transpose: dimensions must name each axis of f32[2,3] once",
        "  t = f32[3,2] transpose(x), dimensions={1,1}",
        "                             ^^^^^^^^^^^^^^^^",
    ]


@pytest.mark.parametrize(
    ("text", "kind", "message", "marked"),
    [
        ("", ParseError, "expected an HLO or StableHLO program", ""),
        (X + "y = f32[3,2] negate(x)", ShapeError, "is f32[2,3], not f32[3,2]", "f32[3,2]"),
        (X + "y = f32[2,3] negate(z)", ParseError, "z is not defined", "z"),
        (X + "y = f32[2,3] negate(s32[2,3] x)", ShapeError, "x is f32[2,3]", "s32[2,3] x"),
        (X + "y = f32[2,3] frob(x)", UnsupportedError, "frob is not supported", "frob"),
        (X + "y = (f32[2,3], u32[], token[]) send(x)", UnsupportedError, "send is not", "send"),
        (X + "y = f32[2,3] reverse(x), dims={0}", ParseError, "reverse takes dimensions", "dims"),
        (X + "y = f32[2,3] reverse(x), dimensions={0 1}", ParseError, "expected ',' or '}'", "1"),
        (X + "x = f32[2,3] negate(x)", ParseError, "defined twice", "x"),
        (X + "y = f32[] call(x), to_apply=f", ParseError, "f is not defined", "f"),
        ("x = f33[2] parameter(0)", ParseError, "expected an element type", "f33"),
        ("x = f32[2,3]{1,1} parameter(0)", ParseError, "each axis once", "f32[2,3]{1,1}"),
        ("x = f32[?] parameter(0)", UnsupportedError, "unbounded", "f32[?]"),
        ("x = f32[] parameter(1)", ParseError, "no parameter(0)", "x"),
        ("c = s32[2,2] constant({{1,2,3},{4}})", ParseError, "brackets", "{{1,2,3},{4}}"),
        ("c = u8[] constant(256)", ParseError, "256 is out of range", "256"),
        ("x = f32[99999999,99999999] parameter(0)", UnsupportedError, "too many", "f32[99999999,99999999]"),
        ("c = f32[2] constant({1 2})", ParseError, "expected 2 numbers", "{1 2}"),
        ("c = f32[2,1] constant({1{}, {2}})", ParseError, "brackets", "{1{}, {2}}"),
        ("c = f32[] constant(nan(0x800000))", ParseError, "out of range", "nan(0x800000)"),
        ("c = (token[]) constant((1))", ShapeError, "token cannot be a constant", "constant"),
        ("x = f32[a] parameter(0)", ParseError, "whole numbers", "f32[a]"),
        ("x = parameter(0)", ParseError, "expected a shape", "parameter"),
        (X + "y = f32[] parameter(0)", ParseError, "a number of its own", "0"),
        (X + "ROOT y = negate(x) ROOT z = abs(x)", ParseError, "only one ROOT", "ROOT"),
        (X + "y = reverse(x), dimensions={} , dimensions={}", ParseError, "given twice", "dimensions"),
        (X + "y = pad(x, x), padding=1", ParseError, "such as 0_1x2_2_1", "1"),
        (X + "y = reduce-window(x, x), window={sizes=1}", ParseError, "expected one of size", "sizes"),
        (X + "y = reduce-window(x, x), window={size=1 pad=0_0x0_0}", ParseError, "window's 1 axes", "pad"),
        (X + "y = f32[] convolution(x, x), dim_labels=bb_io->bf", ParseError, "labelled once", "bb_io->bf"),
        (X + "y = f32[2,3] copy-start(x)", ShapeError, "must give a tuple", "f32[2,3]"),
        (X + "y = f32[] copy-done(x)", ShapeError, "one asynchronous op", "copy-done"),
        (f"ENTRY a {{ {X} }} ENTRY b {{ {X} }}", ParseError, "only one ENTRY", "ENTRY"),
        (f"f (x: f32[]) -> f32[] {{ {X} }}", ShapeError, "signature must say", "f"),
        ("HloModule m, input_output_alias={ {1}: 0 }\n" + X, ShapeError, "no element 1", "input_output_alias"),
        (mlir('%r = stablehlo.abs %x {"" = 1}, A : $T'), ParseError, "an attribute's name", '"'),
        (mlir("%r:2 = stablehlo.abs %x : $T"), ParseError, "has 1 results, but 2 are named", "stablehlo.abs"),
        (mlir("%r:999999 = stablehlo.abs %x : $T"), ParseError, "a type for each result", ":"),
        (mlir('%r = stablehlo.constant dense<"0xF"> : $T'), ParseError, "pairs of hexadecimal", '"0xF"'),
        (mlir('%r = stablehlo.constant dense<"0xFF"> : $T'), ParseError, "expected 24 bytes", 'dense<"0xFF">'),
        (mlir("%r = stablehlo.constant dense<1> : tensor<?xf32>"), ParseError, "known sizes", "dense<1>"),
        (mlir("%r = stablehlo.abs %x : tensor<*xf32>"), UnsupportedError, "unknown rank", "*"),
        (mlir("%r = stablehlo.abs %x {a = #b} : $T"), ParseError, "#b is not defined", "#b"),
        (mlir(f"%r = stablehlo.iota dim = {2**64} : $T"), ParseError, "wrong kind of value", "dim"),
        (mlir("%r = stablehlo.broadcast %x, sizes = [-1] : $T"), ShapeError, "be negative", "stablehlo.broadcast"),
        (mlir("%r = chlo.zeta %x : $T"), ShapeError, "expected 2 operands", "chlo.zeta"),
        (mlir('%r = stablehlo.unary_einsum %x, config = "a" : $T'), ShapeError, "formula", "stablehlo.unary_einsum"),
        (mlir("%r = stablehlo.custom_call @f() {api_version = 9} : $T"), ShapeError, "no API version", "api_version"),
        (mlir("%r = stablehlo.dot %x, %x, precision = [A] : $T"), ShapeError, "DEFAULT, HIGH", "precision"),
        (
            mlir(
                "%r = stablehlo.convolution %x, %x {dimension_numbers = #stablehlo.conv<raw "
                "kernel_spatial_dimensions = [7]>} : tensor<2x3x1xf32>"
            ).replace("2x3xf32", "2x3x1xf32"),
            ShapeError,
            "must cover each axis",
            "dimension_numbers",
        ),
        (mlir("%r = call @f(%x) : $T"), ParseError, "@f is not defined", "call"),
        ("func.func @f() { return } func.func @g() { return }", ParseError, "found @f, @g", "func.func"),
        (mlir("%r = stablehlo.negate %y : $T"), ParseError, "%y is not defined", "%y"),
        (mlir("%r = stablehlo.reverse %x, dims = [2] : $T"), ShapeError, "distinct axes", "dims"),
        (mlir('%r = stablehlo.reverse %x, dims = "a" : $T'), ParseError, "wrong kind of value", "dims"),
        (mlir("%r = stablehlo.negate %x : tensor<6xf32>"), ShapeError, "not f32[6]", "tensor<6xf32>"),
        (mlir("%r = stablehlo.negate %x : $T", "tensor<f32>"), ShapeError, "must return (f32[])", "return"),
        (mlir("%r = stablehlo.negate %x $T"), ParseError, "':' and the types", "tensor"),
        (mlir('%r = "stablehlo.recv"(%x) : ($T) -> $T'), UnsupportedError, "stablehlo.recv", "stablehlo.recv"),
        (mlir("%r = tensor.cast %x : $T to $T"), UnsupportedError, "tensor.cast is not", "tensor.cast"),
        (mlir("%r = call @main(%x) : ($T) -> $T"), UnsupportedError, "calls itself", "call"),
        (mlir("", "tensor<!quant.uniform<i8:f32, 0.1>>"), UnsupportedError, "quantised", "!quant.uniform"),
        (
            "func.func @main(%n: tensor<1xi32>) -> tensor<?xf32> {\n"
            "%r = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>\nreturn %r : tensor<?xf32> }",
            UnsupportedError,
            "unbounded dynamic shape",
            "stablehlo.dynamic_iota",
        ),
    ],
)
def test_fault(text, kind, message, marked):
    with pytest.raises(kind, match=re.escape(message)) as caught:
        parse(text)
    source, start, end = caught.value.span
    assert source.text[start:end] == marked


def mlir_calls(depth):
    head = "func.func @{}(%p: tensor<f32>) -> tensor<f32> {{\n{}\nreturn %p : tensor<f32> }}\n"
    call = "%q = call @f{}(%p) : (tensor<f32>) -> tensor<f32>"
    callers = [head.format(f"f{i}" if i else "main", call.format(i + 1)) for i in range(depth)]
    return "".join(callers) + head.format(f"f{depth}", "")


def mlir_branches(depth):
    opened = '"stablehlo.case"(%i) ({\n' * depth + "stablehlo.return\n}) : (tensor<i32>) -> ()\n" * depth
    return f"func.func @main(%i: tensor<i32>) {{\n{opened}return\n}}"


NESTED = {
    "tuples": lambda n: f"x = {'(' * n}f32[]{')' * n} parameter(0)",
    "tuples made one by one": lambda n: (
        "t0 = f32[] parameter(0)\n" + "".join(f"t{i + 1} = tuple(t{i})\n" for i in range(n))
    ),
    "operands": lambda n: f"x = {'f32[] negate(' * n}f32[] constant(1){')' * n}",
    "HLO calls": lambda n: hlo_calls(n, 1),
    "MLIR calls": mlir_calls,
    "regions": mlir_branches,
    "attributes": lambda n: mlir(f"%r = stablehlo.abs %x {{a = {'[' * n}{']' * n}}} : $T"),
}


@pytest.mark.parametrize("nested", NESTED.values(), ids=NESTED)
def test_nesting_has_a_limit(nested):
    verify(parse(nested(MAX_NESTING - 4)))
    with pytest.raises(UnsupportedError, match="nested too deeply"):
        parse(nested(2000))


def test_calls_and_tuples_that_would_explode_are_refused():
    with pytest.raises(UnsupportedError, match="expand to over"):
        parse(hlo_calls(40, 2))
    with pytest.raises(UnsupportedError, match="arrays"):
        parse("t0 = f32[] parameter(0)\n" + "".join(f"t{i + 1} = tuple(t{i}, t{i})\n" for i in range(50)))


def test_calls_that_would_each_be_specialised_are_counted_first(monkeypatch):
    def level(i):
        return f"""func.func private @f{i}(%n: tensor<i64>) -> tensor<i64> {{
          %one = stablehlo.constant dense<1> : tensor<i64>
          %even = stablehlo.add %n, %n : tensor<i64>
          %odd = stablehlo.add %even, %one : tensor<i64>
          %a = call @f{i + 1}(%even) : (tensor<i64>) -> tensor<i64>
          %b = call @f{i + 1}(%odd) : (tensor<i64>) -> tensor<i64>
          %r = stablehlo.add %a, %b : tensor<i64>
          return %r : tensor<i64> }}
        """

    def program(depth):
        return f"""{"".join(map(level, range(depth)))}
        func.func private @f{depth}(%n: tensor<i64>) -> tensor<i64> {{ return %n : tensor<i64> }}
        func.func @main(%x: tensor<?xf32>) -> tensor<i64> {{
          %n = stablehlo.constant dense<1> : tensor<i64>
          %r = call @f0(%n) : (tensor<i64>) -> tensor<i64>
          return %r : tensor<i64> }}"""

    x = np.ones(2, np.float32)
    assert hlow.compile(program(3), "interpreter")(x)[0] == sum(range(8, 16))
    monkeypatch.setattr("hlow.frontends.stablehlo.importer.Importer.enter", lambda *_: pytest.fail("it was converted"))
    with pytest.raises(UnsupportedError, match="expand to over"):
        hlow.compile(program(40), "interpreter")(x)


def test_sizes_are_not_folded_from_a_call_that_may_never_end():
    text = """
    func.func private @spin() -> tensor<1xi32> {
      %c = stablehlo.constant dense<1> : tensor<1xi32>
      %r = stablehlo.while(%x = %c) : tensor<1xi32> cond {
        %go = stablehlo.constant dense<true> : tensor<i1>
        stablehlo.return %go : tensor<i1>
      } do { stablehlo.return %x : tensor<1xi32> }
      return %r : tensor<1xi32>
    }
    func.func @main() -> tensor<?xf32> {
      %n = call @spin() : () -> tensor<1xi32>
      %r = stablehlo.dynamic_iota %n, dim = 0 : (tensor<1xi32>) -> tensor<?xf32>
      return %r : tensor<?xf32>
    }"""
    with pytest.raises(UnsupportedError, match="must follow from constants"):
        parse(text)


def test_a_program_for_too_many_devices_is_refused():
    with pytest.raises(UnsupportedError, match="limit is 1,048,576"):
        parse(f"HloModule m, replica_count=2048, num_partitions=1024\n{X}")


LONG = 300_000
HOSTILE = {
    "comments that never end": "c = f32[1] constant({" + "/* " * LONG + "})",
    "escaped quotes": X + "y = negate(x), sharding={" + '\\"' * LONG,
    "spaces in a size": "x = f32[" + " " * LONG + "a] parameter(0)",
    "spaces after a name": "x =" + " " * LONG + "?",
    "sizes": "x = f32[" + "99999999999," * LONG + "1] parameter(0)",
    "bounded sizes": mlir("", f"tensor<{'?x' * 70_000}f32, #stablehlo.bounds<{'2,' * 70_000}>>"),
    "a long word in a table": "StackFrames\n1 {" + "a" * LONG + "}\n",
    "mesh axes": "sdy.mesh @m = <[" + '"a"=999999999,' * LONG + "]>\n" + mlir(""),
    "names of results": mlir("%r:999999 = stablehlo.abs %x : $T\n" * 40_000),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_text_that_invites_quadratic_work_is_refused(name):
    """Each would take from minutes to days if a search went back over it."""
    with pytest.raises(HlowError):
        parse(HOSTILE[name])


def test_a_long_chain_needs_no_recursion():
    text = "x0 = f32[] parameter(0)\n" + "".join(f"x{i + 1} = f32[] negate(x{i})\n" for i in range(5000))
    assert len(parse(str(parse(text))).entry.nodes) == 5001
