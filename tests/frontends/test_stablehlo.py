"""StableHLO that JAX does not emit, or that has more than one spelling."""

import ml_dtypes
import numpy as np
import pytest
from support.texts import function, interpret, tensor

import hlow
from hlow.errors import ParseError
from hlow.frontends import parse
from hlow.frontends.text import parse_tests, split_tests
from hlow.interpreter import evaluate
from hlow.ir import Op
from hlow.ir.attributes import Alias

M = np.arange(6, dtype=np.float32).reshape(2, 3)
V = np.array([10, 20, 30], np.float32)
CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
SQUARE = np.arange(9, dtype=np.float32).reshape(3, 3)
INDICES = np.array([[2, 0], [1, 1]], np.int32)
BYTES = np.array([100, 100, 100], np.int8)
ADD = """({ ^bb0(%x: tensor<i32>, %y: tensor<i32>):
    %s = stablehlo.add %x, %y : tensor<i32>
    stablehlo.return %s : tensor<i32> })"""

CASES = {
    "broadcast": ("%r = stablehlo.broadcast %a, sizes = [2] : ($A) -> $R", [V], np.stack([V, V])),
    "stretch and permute": (
        "%r = stablehlo.broadcast_in_dim %a, dims = [2, 1, 0] : ($A) -> $R",
        [M.reshape(2, 1, 3)],
        np.broadcast_to(M.T[:, None], (3, 4, 2)),
    ),
    "old dense attributes": (
        '%r = "stablehlo.slice"(%a) {start_indices = dense<0> : tensor<2xi64>, '
        "limit_indices = dense<[2, 3]> : tensor<2xi64>, strides = dense<[1, 2]> : tensor<2xi64>} : ($A) -> $R",
        [M],
        M[:, ::2],
    ),
    "dot": ("%r = stablehlo.dot %a, %b, precision = [HIGHEST, HIGHEST] : ($A, $B) -> $R", [M, V], M @ V),
    "einsum": (
        '%r = stablehlo.einsum %a, %b, config = "abc,ab->ca" : ($A, $B) -> $R',
        [CUBE, M],
        np.einsum("abc,ab->ca", CUBE, M),
    ),
    "unary einsum": ('%r = stablehlo.unary_einsum %a, config = "abc->ca" : ($A) -> $R', [CUBE], CUBE.sum(1).T),
    "diagonal": ('%r = "stablehlo.unary_einsum"(%a) {einsum_config = "aa->a"} : ($A) -> $R', [SQUARE], np.diag(SQUARE)),
    "index select": (
        '%r = "stablehlo.torch_index_select"(%a, %b) {dim = 1 : i64, batch_dims = 0 : i64} : ($A, $B) -> $R',
        [CUBE, INDICES],
        CUBE[:, INDICES],
    ),
    "batched index select": (
        '%r = "stablehlo.torch_index_select"(%a, %b) {dim = 1 : i64, batch_dims = 1 : i64} : ($A, $B) -> $R',
        [CUBE, INDICES],
        np.stack([CUBE[i, INDICES[i]] for i in range(2)]),
    ),
    "numpy's broadcast": ("%r = chlo.broadcast_subtract %a, %b : ($A, $B) -> $R", [M[:, :1], V], M[:, :1] - V),
    "named broadcast": (
        "%r = chlo.broadcast_add %a, %b {broadcast_dimensions = array<i64: 0>} : ($A, $B) -> $R",
        [M, V[:2]],
        M + V[:2, None],
    ),
    "broadcast compare": (
        "%r = chlo.broadcast_compare %a, %b {comparison_direction = #chlo<comparison_direction GT>} : ($A, $B) -> $R",
        [M, np.float32(2)],
        M > 2,
    ),
    "constant like": ('%r = "chlo.constant_like"(%a) {value = 1.5 : f32} : ($A) -> $R', [V], V * 0 + 1.5),
    "integer like": ('%r = "chlo.constant_like"(%a) {value = -3 : i8} : ($A) -> $R', [BYTES], np.int8([-3] * 3)),
    "is inf": ("%r = chlo.is_neg_inf %a : $A -> $R", [np.array([np.inf, -np.inf])], np.array([False, True])),
    "promoting reducer": (
        "%z = stablehlo.constant dense<0> : tensor<i8>\n"
        f'%r = "stablehlo.reduce"(%a, %z) {ADD} {{dimensions = array<i64: 0>}} : ($A, tensor<i8>) -> $R',
        [BYTES],
        np.int32(300),
    ),
    "reducer that captures a constant": (
        """%z = stablehlo.constant dense<0.0> : tensor<f32>
        %limit = stablehlo.constant dense<35.0> : tensor<f32>
        %r = stablehlo.reduce(%a init: %z) across dimensions = [0] : ($A, $R) -> $R
          reducer(%x: $R, %y: $R) {
            %s = stablehlo.add %x, %y : $R
            %m = stablehlo.minimum %s, %limit : $R
            stablehlo.return %m : $R
          }""",
        [V],
        np.float32(35),
    ),
    "loop and branch that capture": (
        """%r = stablehlo.while(%x = %a) : $A
        cond {
          %go = stablehlo.compare LT, %x, %b : ($A, $A) -> tensor<i1>
          stablehlo.return %go : tensor<i1>
        } do {
          %y = "stablehlo.if"(%c) ({
            %s = stablehlo.multiply %x, %a : $A
            stablehlo.return %s : $A
          }, {
            stablehlo.return %b : $A
          }) : ($C) -> $A
          stablehlo.return %y : $A
        }""",
        [np.int32(3), np.int32(50), np.True_],
        np.int32(81),
    ),
    "scan that captures": (
        """%r, %last = chlo.scan(%a) inits (%b) dimension=0 attributes {is_reverse = true} {
        ^bb0(%x: $B, %carry: $B):
          %scaled = stablehlo.multiply %carry, %b : $B
          %s = stablehlo.add %x, %scaled : $B
          stablehlo.return %s, %s : $B, $B
        } : ($A, $B) -> ($A, $B)""",
        [V, np.float32(2)],
        np.array([186, 88, 34], np.float32),
    ),
    "sizes that fold": (
        """%n = stablehlo.get_dimension_size %a, dim = 1 : ($A) -> tensor<i32>
        %m = stablehlo.add %n, %n : tensor<i32>
        %s = stablehlo.reshape %m : (tensor<i32>) -> tensor<1xi32>
        %r = stablehlo.dynamic_reshape %a, %s : ($A, tensor<1xi32>) -> tensor<?xf32>""",
        [M],
        M.ravel(),
    ),
    "sizes that are written and also given": (
        "%r = stablehlo.dynamic_reshape %a, %b : ($A, $B) -> $R",
        [M, np.array([3, 2])],
        M.reshape(3, 2),
    ),
    "future": (
        """%f = "stablehlo.async_start"(%a) ({
          %s = stablehlo.slice %a [1:3] : ($A) -> $R
          stablehlo.return %s : $R
        }) : ($A) -> !stablehlo.future<$R>
        %r = "stablehlo.async_done"(%f) : (!stablehlo.future<$R>) -> $R""",
        [V],
        V[1:],
    ),
    "fma rounds once": (
        "%r = stablehlo.fma %a, %a, %b : $A",
        [np.float32(1 + 2**-13), np.float32(-1)],
        np.float32(2**-12 + 2**-26),
    ),
    "manual computation": (
        """%r = sdy.manual_computation(%a) in_shardings=[<@mesh, [{"x"}]>] out_shardings=[<@mesh, [{"x"}]>]
            manual_axes={"x"} (%x: $A) {
          %s = stablehlo.add %x, %a : $A
          sdy.return %s : $A
        } : ($A) -> $R""",
        [V],
        2 * V,
    ),
    "all to all": (
        '%r = "stablehlo.all_to_all"(%a) {split_dimension = 1 : i64, concat_dimension = 0 : i64, '
        "split_count = 1 : i64, replica_groups = dense<[[0]]> : tensor<1x1xi64>} : ($A) -> $R",
        [M],
        M,
    ),
    "MHLO's pretty forms": (
        """%z = mhlo.constant dense<1.0> : tensor<f32>
        %s = mhlo.slice %a [0:2, 1:3] : ($A) -> tensor<2x2xf32>
        %r = mhlo.reduce(%s init: %z) applies mhlo.multiply across dimensions = [1]
          : (tensor<2x2xf32>, tensor<f32>) -> $R""",
        [M],
        M[:, 1:].prod(1),
    ),
    "an enum in quotes": (
        '%r = "mhlo.compare"(%a, %b) {comparison_direction = #mhlo<"comparison_direction LT">} : ($A, $B) -> $R',
        [V, V[::-1]],
        np.array([True, False, False]),
    ),
    "a convolution's raw axes": (
        """%r = "stablehlo.convolution"(%a, %b) {dimension_numbers = #stablehlo.conv<raw
          input_batch_dimension = 0, input_feature_dimension = 1, kernel_input_feature_dimension = 1,
          kernel_output_feature_dimension = 0, output_batch_dimension = 1, output_feature_dimension = 0>,
          feature_group_count = 1 : i64, batch_group_count = 1 : i64} : ($A, $B) -> $R""",
        [M, SQUARE],
        SQUARE @ M.T,
    ),
    "padding that folds": (
        """%p = stablehlo.constant dense<[[1, 0]]> : tensor<1x2xi64>
        %r = "stablehlo.dynamic_conv"(%a, %b, %p) {dimension_numbers = #stablehlo.conv<[b, f, 0]x[o, i, 0]->[b, f, 0]>,
          feature_group_count = 1 : i64, batch_group_count = 1 : i64} : ($A, $B, tensor<1x2xi64>) -> $R""",
        [V[None, None], V[None, None, :2]],
        np.array([[[200, 500, 800]]], np.float32),
    ),
    "starts that vary": (
        """%n = stablehlo.constant dense<2> : $B
        %one = stablehlo.constant dense<1> : $B
        %e = stablehlo.add %b, %n : $B
        %r = stablehlo.real_dynamic_slice %a, %b, %e, %one : ($A, $B, $B, $B) -> tensor<?xf32>""",
        [V, np.array([1])],
        V[1:],
    ),
    "starts that fold": (
        """%s = stablehlo.constant dense<0> : tensor<1xi32>
        %e = stablehlo.constant dense<3> : tensor<1xi32>
        %step = stablehlo.constant dense<2> : tensor<1xi32>
        %r = stablehlo.real_dynamic_slice %a, %s, %e, %step
          : ($A, tensor<1xi32>, tensor<1xi32>, tensor<1xi32>) -> $R""",
        [V],
        V[::2],
    ),
    "tuples and a barrier": (
        """%x:2 = stablehlo.optimization_barrier %a, %b : $A, $B
        %t = stablehlo.tuple %x#0, %x#1 : tuple<$A, $B>
        %r = stablehlo.get_tuple_element %t[1] : (tuple<$A, $B>) -> $R""",
        [M, V],
        V,
    ),
    "a dot's algorithm": (
        """%r = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0], algorithm = <lhs_precision_type = bf16,
          rhs_precision_type = bf16, accumulation_type = f32, lhs_component_count = 1, rhs_component_count = 1,
          num_primitive_operations = 3, allow_imprecise_accumulation = false> : ($A, $B) -> $R""",
        [M, V],
        M @ V,
    ),
    "pretty precision": ("%r = stablehlo.reduce_precision %a, format = e8m1 : $A", [V], np.float32([8, 16, 32])),
    "generic precision": (
        '%r = "stablehlo.reduce_precision"(%a) {exponent_bits = 8 : i32, mantissa_bits = 1 : i32} : ($A) -> $R',
        [V],
        np.float32([8, 16, 32]),
    ),
    "uniform in a range of one": (
        """%s = stablehlo.constant dense<[3]> : tensor<1xi64>
        %r = stablehlo.rng %a, %b, %s, distribution = UNIFORM : ($A, $B, tensor<1xi64>) -> $R""",
        [np.int32(4), np.int32(5)],
        np.int32([4, 4, 4]),
    ),
    "promoting select-and-scatter": (
        f"""%z = stablehlo.constant dense<0> : tensor<i8>
        %r = "stablehlo.select_and_scatter"(%a, %b, %z) ({{ ^bb0(%x: tensor<i8>, %y: tensor<i8>):
          %s = stablehlo.compare GE, %x, %y : (tensor<i8>, tensor<i8>) -> tensor<i1>
          stablehlo.return %s : tensor<i1> }}, {ADD[1:]} {{window_dimensions = array<i64: 2>}}
          : ($A, $B, tensor<i8>) -> $R""",
        [np.int8([1, 9, 1]), BYTES[:2]],
        np.int32([0, 200, 0]),
    ),
    "sort along the last axis": (
        """%r = "stablehlo.sort"(%a) ({ ^bb0(%x: tensor<f32>, %y: tensor<f32>):
          %s = stablehlo.compare GT, %x, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>
          stablehlo.return %s : tensor<i1> }) : ($A) -> $R""",
        [M],
        M[:, ::-1],
    ),
    "cross-replica sum": (
        '%r = "stablehlo.cross-replica-sum"(%a) {replica_groups = dense<[[0]]> : tensor<1x1xi64>} : ($A) -> $R',
        [V],
        V,
    ),
    "collective broadcast": (
        '%r = "stablehlo.collective_broadcast"(%a) {replica_groups = dense<[[0, -1]]> : tensor<1x2xi64>} : ($A) -> $R',
        [V],
        V,
    ),
    "a result's sizes as an operand": (
        """%s = stablehlo.constant dense<[3]> : tensor<1xi32>
        %r = stablehlo.custom_call @Sharding(%a, %s) {indices_of_shape_operands = dense<1> : tensor<1xi64>}
          : ($A, tensor<1xi32>) -> tensor<?xf32>""",
        [V],
        V,
    ),
    "comments and odd spacing": ("%r=stablehlo.add  %a ,%a // twice\n :\n tensor< 3 x f32 >", [V], 2 * V),
}


@pytest.mark.parametrize(("body", "arguments", "expected"), CASES.values(), ids=CASES)
def test_op(body, arguments, expected):
    (result,) = interpret(function(body, *arguments, result=tensor(expected)), *arguments)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"0x0000803F00000040"', np.array([1, 2], np.float32)),
        ('"0x0000803F"', np.ones(3, np.float32)),
        ('"0x05"', np.array([True, False, True])),
        ('"0x010001"', np.array([True, False, True])),
        ('"0x0F01"', np.array([-1, 1], ml_dtypes.int4)),
        ("[0xFF800000, -0.0, 1.5e+01]", np.array([-np.inf, -0.0, 15], np.float32)),
        ("0x7FC1", np.array(0x7FC1, np.uint16).view(ml_dtypes.bfloat16)),
        ("[255, -128]", np.array([-1, -128], np.int8)),
        ("18446744073709551615", np.uint64(2**64 - 1)),
        ("[(1.0, -2.0), (0.5,3.0)]", np.array([1 - 2j, 0.5 + 3j], np.complex64)),
        ("(1.0, 2.0)", np.full((2, 2), 1 + 2j)),
        ("", np.zeros((0, 3), np.float32)),
    ],
)
def test_constant(text, expected):
    (result,) = interpret(function(f"%r = stablehlo.constant dense<{text}> : $R", result=tensor(expected)))
    assert (result.dtype, result.shape, result.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64])
def test_base_two(dtype, device):
    def apply(op, x):
        return hlow.compile(function(f"%r = stablehlo.{op} %a : $A", x, result=tensor(x)), device=device)(x)[0]

    info = np.finfo(dtype)
    x = np.array([0.3, 0.999, 1.001, 7.5, 1000, 3 * info.smallest_subnormal], dtype)
    np.testing.assert_allclose(apply("log2", x), np.log2(x), rtol=3 * info.eps)
    np.testing.assert_allclose(apply("exp2", x[:4]), np.exp2(x[:4]), rtol=6 * info.eps)
    if info.dtype == dtype:
        whole = np.arange(info.minexp - info.nmant, info.maxexp)
        powers = np.ldexp(1.0, whole).astype(dtype)
        np.testing.assert_array_equal(apply("log2", powers), whole)
        np.testing.assert_array_equal(apply("exp2", whole.astype(dtype)), powers)
        edges = np.array([0, -0.0, np.inf, -1, np.nan], dtype)
        np.testing.assert_array_equal(apply("log2", edges), [-np.inf, -np.inf, np.inf, np.nan, np.nan])


def test_a_dots_algorithm_has_xlas_name():
    body, arguments, expected = CASES["a dot's algorithm"]
    text = function(body, *arguments, result=tensor(expected))
    assert parse(text).entry.root.attrs["algorithm"] == "dot_bf16_bf16_f32_x3"
    assert parse(text.replace("bf16", "f8E5M2")).entry.root.attrs["algorithm"] == "dot_any_f8_any_f8_f32"


@pytest.mark.parametrize(
    "mesh",
    [
        "@mesh",
        """#stablehlo.mesh<axes = [#stablehlo.mesh_axis<name = "x", size = 2>,
            #stablehlo.mesh_axis<name = "y", size = 4>],
            device_ids = dense<[7, 6, 5, 4, 3, 2, 1, 0]> : tensor<8xi64>>""",
    ],
)
def test_replica_groups_along_a_meshs_axes(mesh):
    body = f"""%r = "stablehlo.collective_broadcast"(%a) {{replica_groups = #stablehlo.replica_group_mesh_axes<
      mesh = {mesh}, axes = [#stablehlo.axis_ref<name = "y", sub_axis_info = (1)2>]>}} : ($A) -> $R"""
    text = 'sdy.mesh @mesh = <["x"=2, "y"=4], device_ids=[7, 6, 5, 4, 3, 2, 1, 0]>\n'
    root = parse(text + function(body, V, result=tensor(V))).entry.root
    assert root.attrs["replica_groups"] == ((7, 5), (6, 4), (3, 1), (2, 0))


def test_functions_as_they_were_once_spelled():
    text = function('%r = "mhlo.negate"(%a) : ($A) -> $R', V, result=tensor(V)).replace("func.func", "func")
    assert interpret(text, V)[0].tolist() == (-V).tolist()


def test_aliases_that_cannot_be_followed_are_dropped():
    arguments = ", ".join(f"%a{i}: tensor<f32> {{tf.aliasing_output = {n}}}" for i, n in enumerate([-2, 1, 1, 2]))
    types = "tensor<f32>, tensor<f32>"
    assert parse(f"func.func @main({arguments}) -> ({types}) {{ return %a0, %a1 : {types} }}").aliases == (
        Alias((1,), 1, ()),
    )


@pytest.mark.parametrize(
    "bits",
    [
        "stablehlo.rng_bit_generator %a, algorithm = THREE_FRY : ($A) -> ($A, $R)",
        """stablehlo.custom_call @stablehlo.dynamic_rng_bit_generator(%a, %n)
          {rng_algorithm = #stablehlo<rng_algorithm THREE_FRY>} : ($A, tensor<1xi32>) -> ($A, tensor<?xui32>)""",
    ],
)
def test_random_bits_are_hlos(bits):
    state = np.uint64([1, 2])
    body = f"%n = stablehlo.constant dense<5> : tensor<1xi32>\n%s, %r = {bits}"
    hlo = "s = u64[2] parameter(0) r = (u64[2], u32[5]) rng-bit-generator(s), algorithm=rng_three_fry"
    (result,) = interpret(function(body, state, result="tensor<5xui32>"), state)
    np.testing.assert_array_equal(result, interpret(hlo, state)[1], strict=True)


def test_a_custom_calls_tuple_and_computations():
    body = """%r = stablehlo.custom_call @f(%a) {called_computations = [@twice],
      result_layouts = [dense<[0, 1]> : tensor<2xindex>]} : ($A) -> $R"""
    twice = function("%r = stablehlo.add %a, %a : $A", V, result=tensor(V)).replace("@main", "private @twice")
    root = parse(function(body, M, result=f"tuple<{tensor(M)}>") + twice).entry.root
    assert str(root.type) == "(f32[2,3]{0,1})" and [callee.root.op for callee in root.callees] == [Op.ADD]


def test_each_part_of_a_test_file_gives_its_programs():
    def constant(name, value):
        return function(f"%r = stablehlo.constant dense<{value}> : $R", result="tensor<i32>").replace("main", name)

    parts = split_tests(f"{constant('a', 1)}{constant('b', 2)}// -----\n{constant('main', 3)}", "tests.mlir")
    assert [[interpret(module)[0] for module in parse_tests(*part)] for part in parts] == [[1, 2], [3]]


def test_a_splat_takes_no_memory():
    root = parse(function("%r = stablehlo.constant dense<1.0> : $R", result="tensor<100000x100000xf32>")).entry.root
    assert root.op is Op.BROADCAST and root.operands[0].attrs["value"].shape == ()


def test_aliases_of_types_and_attributes():
    body = "%r = stablehlo.reverse %a, dims = #axes : !vector"
    text = "!vector = tensor<3xf32>\n#axes = array<i64: 0>\n" + function(body, V, result="!vector")
    assert interpret(text, V)[0].tolist() == [30, 20, 10]


def test_resource_constant():
    text = function("%r = stablehlo.constant dense_resource<w> : $R", result="tensor<2xi16>")
    (result,) = interpret(text + '{-#\n dialect_resources: { builtin: { w: "0x0200000001000201" } }\n#-}\n')
    assert result.tolist() == [1, 258]
    assert interpret(parse(text, resources={"w": b"\1\0\2\1"}))[0].tolist() == [1, 258]


def test_lines_that_are_alike_keep_their_own_operands_and_places():
    body = """%x = stablehlo.subtract %a, %b : $A loc(#one)
    %y = stablehlo.subtract %b, %x : $A loc(#two)
    %r = stablehlo.subtract %y, %x : $A"""
    text = function(body, V, V, result=tensor(V)) + '#one = loc("f.py":1:1)\n#two = loc("f.py":2:1)'
    assert interpret(text, V, 2 * V)[0].tolist() == (4 * V).tolist()
    assert [(x.origin.source_line, x.span.line) for x in parse(text).entry.nodes[2:]] == [(1, 2), (2, 3), (0, 4)]


def test_names_aliases_and_locations():
    module = parse("""
        #arg = loc("params['w']")
        module @jit_f {
          func.func public @main(%arg0: tensor<f32> {tf.aliasing_output = 1 : i32} loc(#arg), %arg1: tensor<f32>)
              -> (tensor<f32> {jax.result_info = "result[0]"}, tensor<f32>) {
            %0 = stablehlo.sine %arg0 : tensor<f32> loc(#op)
            return %0, %arg1 : tensor<f32>, tensor<f32> loc(unknown)
          }
        }
        #inner = loc("caf\\C3\\A9.py":7:2 to :9)
        #outer = loc("main.py":1:1)
        #stack = loc(callsite("f"(#inner) at #outer))
        #op = loc("jit(f)/sin"(#stack))
    """)
    assert (module.name, module.input_names, module.output_names) == ("jit_f", ("params['w']", ""), ("result[0]", ""))
    assert module.aliases == (Alias((1,), 0, ()),)
    assert module.entry.results[0].origin[2:5] == ("jit(f)/sin", "café.py", 7)


def test_custom_call():
    body = """%r = stablehlo.custom_call @mine(%a) {has_side_effect = true,
        mhlo.backend_config = {n = 3 : ui8, eps = 0.5 : f32, tag = "x", sizes = array<i64: 1, 2>, inner = {on = true}},
        operand_layouts = [dense<[0, 1]> : tensor<2xindex>], result_layouts = [dense<[0, 1]> : tensor<2xindex>],
        output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 0,
        operand_tuple_indices = []>]} : ($A) -> $R"""
    module = parse(function(body, M, result=tensor(M)))
    for call in (module.entry.root, parse(str(module)).entry.root):
        config = {"n": 3, "eps": 0.5, "tag": "x", "sizes": (1, 2), "inner": {"on": True}}
        assert call.attrs["backend_config"].as_dict() == config
        assert call.shape.layout == call.attrs["operand_layout_constraints"][0].layout == (0, 1)
        assert call.attrs["output_to_operand_aliasing"] == (Alias((), 0, ()),)
        assert call.has_effects


def test_effects_with_no_users_stay_in_order():
    body = """%t = stablehlo.create_token : !stablehlo.token
    stablehlo.custom_call @first(%a) {has_side_effect = true} : ($A) -> ()
    %x, %u = "stablehlo.infeed"(%t) {infeed_config = ""} : (!stablehlo.token) -> ($A, !stablehlo.token)
    %w = "stablehlo.outfeed"(%x, %u) : ($A, !stablehlo.token) -> !stablehlo.token
    stablehlo.custom_call @pure(%a) : ($A) -> ()
    %r = stablehlo.negate %a : $A"""
    entry = parse(function(body, V, result=tensor(V))).entry
    assert [x.op for x in entry.effects] == [Op.CUSTOM_CALL, Op.INFEED, Op.OUTFEED]
    assert sum(x.op is Op.CUSTOM_CALL for x in entry.nodes) == 1


def test_a_reshape_to_bounded_sizes():
    body = "%r = stablehlo.dynamic_reshape %a, %b : ($A, $B) -> $R"
    text = function(body, M, np.array([6]), result="tensor<?xf32, #stablehlo.bounds<6>>")
    assert hlow.compile(text, device="interpreter")(M, np.array([6]))[0].tolist() == M.ravel().tolist()


def test_bounded_sizes():
    body = "%r = stablehlo.set_dimension_size %a, %b, dim = 1 : ($A, $B) -> $R"
    module = parse(function(body, M, np.int32(2), result="tensor<2x?xf32, #stablehlo.bounds<?, 3>>"))
    assert str(module.entry.result_shape) == "f32[2,<=3]" and module.specialize is None


@pytest.mark.parametrize(("name", "expected"), [("mine.twice", 2 * V), ("chlo.square", V * V)])
def test_a_composite_is_its_decomposition_unless_it_is_a_chlo_op(name, expected):
    body = f'%r = stablehlo.composite "{name}" %a {{decomposition = @twice}} : ($A) -> $R'
    twice = function("%r = stablehlo.add %a, %a : $A", V, result=tensor(V)).replace("@main", "private @twice")
    assert interpret(function(body, V, result=tensor(V)) + twice, V)[0].tolist() == expected.tolist()


def test_a_line_that_another_program_had_keeps_its_meaning_here():
    def result(lines, *, head="", shape="2xi32", **options):
        body = f"{lines}\n return %r : tensor<{shape}>\n}}"
        module = parse(f"{head}\nfunc.func @main() -> tensor<{shape}> {{\n{body}", **options)
        return evaluate(module.entry, []).tolist()

    by_alias = '%r = "stablehlo.constant"() {value = #c} : () -> tensor<2xi32>'
    by_resource = "%r = stablehlo.constant dense_resource<c> : tensor<2xi32>"
    for n in 1, 2:
        assert result(by_alias, head=f"#c = dense<{n}> : tensor<2xi32>") == [n, n]
        assert result(by_resource, resources={"c": np.int32([n, 5]).tobytes()}) == [n, 5]
        assert result("%r = stablehlo.iota dim = 0 : !t", head=f"!t = tensor<{n}xi32>", shape=f"{n}xi32") == [0, 1][:n]
        assert result(f"%r = stablehlo.iota dim = 0 : tensor<{n}xi32>", shape=f"{n}xi32") == [0, 1][:n]
        callee = f"func.func private @f() -> tensor<2xi32> {{\n %r = stablehlo.constant dense<{n}> : tensor<2xi32>\n"
        assert result("%r = call @f() : () -> tensor<2xi32>", head=callee + "return %r : tensor<2xi32> }") == [n, n]
    with pytest.raises(ParseError, match="#c is not defined"):
        result(by_alias)
