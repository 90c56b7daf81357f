"""A library call's settings are understood however protobuf spells them, or refused by name."""

import json

import numpy as np
import pytest
from scipy.special import erf
from support.calls import ffi, program

import hlow

X = np.float32([[-2, 1], [3, -4]])
DOT = {"dot_dimension_numbers": {"lhs_contracting_dimensions": [1], "rhs_contracting_dimensions": [0]}, "alpha_real": 1}


def config(settings):
    return f", backend_config={json.dumps(json.dumps(settings))}"


def conv(settings, more=""):
    attributes = f", window={{size=1}}, dim_labels=b0f_0io->b0f{more}{config(settings)}"
    operands = ["f32[1,2,2]", "f32[1,2,2]", "f32[2]", "f32[1,2,2]"]
    return program("(f32[1,2,2], u8[0])", "__cudnn$convBiasActivationForward", operands, attributes)


def gemm(settings, operands=2):
    return program("f32[2,2]", "__cublas$lt$matmul", ["f32[2,2]"] * operands, config(settings))


def run(text, *arrays):
    return hlow.compile(text, "interpreter")(*arrays)


@pytest.mark.parametrize(
    ("name", "number", "function"),
    [
        ("kNone", 0, lambda x: x),
        ("kSigmoid", 1, lambda x: 1 / (1 + np.exp(-x))),
        ("kRelu", 2, lambda x: np.maximum(x, 0)),
        ("kRelu6", 3, lambda x: np.clip(x, 0, 6)),
        ("kTanh", 5, np.tanh),
        ("kElu", 7, lambda x: np.where(x > 0, x, np.expm1(x))),
        ("kLeakyRelu", 8, lambda x: np.where(x > 0, x, x / 4)),
        ("kGeluExact", 9, lambda x: x * (1 + erf(x / np.sqrt(2))) / 2),
    ],
)
def test_every_spelling_of_a_convolution(name, number, function):
    snake = {"conv_result_scale": 0.5, "side_input_scale": 2, "leakyrelu_alpha": 0.25, "algorithm": {"algo_id": "3"}}
    camel = {"convResultScale": "0.5", "sideInputScale": 2, "leakyreluAlpha": 0.25, "tensorOpsEnabled": True}
    for mode in (name, number, str(number)):
        for settings in (
            {"cudnn_conv_backend_config": snake | {"activation_mode": mode}, "operation_queue_id": "2"},
            {"cudnnConvBackendConfig": camel | {"activationMode": mode}, "waitOnOperationQueues": ["1"]},
            camel | {"activationMode": mode, "reorderedInt8NchwVect": False, "aLaterField": "0"},
        ):
            y, _ = run(conv(settings), X[None], X[None], X[0], X[None])
            np.testing.assert_allclose(y[0], function(X @ X / 2 + 2 * X + X[0]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("epilogue", ["RELU", 2])
def test_a_gemm_in_camel_case(epilogue):
    settings = {
        "alphaReal": 2,
        "beta": "-1",
        "dotDimensionNumbers": {"lhsContractingDimensions": ["0"], "rhsContractingDimensions": [0]},
        "precisionConfig": {"operandPrecision": ["DEFAULT", 2], "algorithm": "ALG_UNSET"},
        "epilogue": epilogue,
        "selectedAlgorithm": "7",
        "lhsStride": "4",
        "damaxOutput": False,
    }
    (y,) = run(gemm({"gemmBackendConfig": settings, "deviceType": "DEVICE_TYPE_INVALID"}, 3), X, X, X)
    np.testing.assert_array_equal(y, np.maximum(2 * X.T @ X - X, 0))


def test_a_solve_in_camel_case():
    settings = {"leftSide": True, "lower": "false", "unitDiagonal": True, "transposeA": 2}
    (y,) = run(program("f32[2,2]", "__cublas$triangularSolve", ["f32[2,2]"] * 2, config(settings)), X, X)
    np.testing.assert_array_equal(np.float32([[1, 0], [1, 1]]) @ y, X)


def test_attributes_that_a_dump_wraps_in_json():
    settings = {"operation_queue_id": "0", "custom_call_backend_config": {"attributes": "{lower = true}"}}
    attributes = f", api_version=API_VERSION_TYPED_FFI{config(settings)}"
    factor, _ = run(program("(f32[2,2], s32[])", "cusolver_potrf_ffi", ["f32[2,2]"], attributes), X @ X.T)
    np.testing.assert_allclose(np.tril(factor), np.linalg.cholesky(X @ X.T), rtol=1e-6)


@pytest.mark.parametrize(("largest", "want"), [("true", [[1], [3]]), ("false", [[-2], [-4]])])
def test_the_order_of_mhlo_top_k(largest, want):
    results = "(tensor<2x1xf32>, tensor<2x1xi32>)"
    text = f"""func.func @main(%x: tensor<2x2xf32>) -> {results} {{
      %y:2 = stablehlo.custom_call @mhlo.topk(%x) {{mhlo.attributes = {{k = 1 : i64, largest = {largest}}}}}
        : (tensor<2x2xf32>) -> {results}
      return %y#0, %y#1 : {results[1:-1]}
    }}"""
    assert run(text, X)[0].tolist() == want


@pytest.mark.parametrize(
    ("order", "want"),
    [("(a, b), direction=GT", [1, 0]), ("(a, b), direction=LT", [0, 1]), ("(b, a), direction=GT", [0, 1])],
)
def test_top_k_follows_its_comparator(order, want):
    comparator = f"order {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare{order} }}\nENTRY"
    text = program("(f32[2,1], s32[2,1])", "TopK", ["f32[2,2]"], ", to_apply=order").replace("ENTRY", comparator)
    values, places = run(text, X)
    assert places.ravel().tolist() == want and values.ravel().tolist() == X[[0, 1], want].tolist()


QR, TOP = ("(f32[2,2], f32[2])", "Qr", ["f32[2,2]"]), ("(f32[1], s32[1])", "TopK", ["f32[2]"])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (conv({"reorderedInt8NchwVect": True}), "reorderedInt8NchwVect"),
        (conv({"cudnn_conv_backend_config": {"serialized_graph": "1:[f32]conv();"}}), "serialized_graph"),
        (conv({"cudnn_conv_backend_config": {}, "conv_result_scale": 2}), "conv_result_scale"),
        (conv({"gemm_backend_config": {"beta": 1}}), "gemm_backend_config"),
        (conv({"activation_mode": 4}), "relux"),
        (conv({"activation_mode": "kSwish"}), "activation_mode .* 'kSwish'"),
        (conv({"activation_mode": -1}), "activation_mode .* -1"),
        (conv({"activation_mode": 2, "activationMode": 0}), "activation_mode .* twice"),
        (conv({}, ", batch_group_count=2"), "batch_group_count"),
        (gemm(DOT | {"damax_output": True}), "damax_output"),
        (gemm(DOT | {"scale_mode": 1}), "scale_mode"),
        (gemm(DOT | {"epilogue": "RELU_GELU"}), "epilogue"),
        (gemm(DOT | {"precision_config": {"rounding": "UP"}}), "rounding"),
        (gemm(DOT | {"precision_config": {"operand_precision": ["PACKED_NIBBLE"]}}), "PACKED_NIBBLE"),
        (gemm({"dot_dimension_numbers": {"lhs_contracting_dimensions": [0.5]}}), "lhs_contracting_dimensions"),
        (program("(f32[2,2], s32[])", "lapack_spotrf_ffi", ["f32[2,2]"], ffi("uplo = 76, clean = false")), "clean"),
        (program("(u32[1], u32[1])", "cu_threefry2x32_ffi", ["u32[1]"] * 4, ffi("rounds = 12")), "rounds"),
        (program(*QR, config({"pivoting": True})), "pivoting"),
        (program(*QR, ', backend_config="pivoted"'), "pivoted"),
        (program(*TOP, config({"axis": 1})), "axis"),
        (program(*TOP, ffi("k = 2")), "k must be"),
    ],
    ids=lambda x: x if len(x) < 40 else "",
)
@pytest.mark.parametrize("device", ["interpreter", "cpu"])
def test_what_is_not_understood_is_refused_by_name(text, name, device):
    arrays = [np.zeros(x.dims, x.dtype.numpy) for x in hlow.parse(text).entry.parameter_shapes]
    with pytest.raises(hlow.HlowError, match=name):
        hlow.compile(text, device)(*arrays)
