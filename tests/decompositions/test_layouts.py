import numpy as np
import pytest

import hlow


@pytest.mark.parametrize("count", [0, 3])
def test_a_bitcast_to_a_wider_type(count):
    x = np.arange(2 * count, dtype=np.uint16)
    (y,) = hlow.compile(f"x = u16[{2 * count}] parameter(0)\ny = u32[{count}] bitcast(x)", "cpu")(x)
    np.testing.assert_array_equal(y, x.view(np.uint32), strict=True)


def test_a_bitcast_from_part_of_a_byte_is_refused():
    with pytest.raises(hlow.UnsupportedError, match="between u2 and u8"):
        hlow.compile("x = u2[1] parameter(0)\ny = u8[] bitcast(x)", "cpu")


BYTES = np.uint8([0, 1, 0, 0, 1, 1, 0, 1])


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize(
    ("op", "source", "x", "result", "want"),
    [
        ("bitcast-convert", "f64[]", BYTES.view(np.float64)[0], "pred[8]", BYTES != 0),
        ("bitcast-convert", "u16[4]", (BYTES * 6).view(np.uint16), "pred[4,2]", BYTES.reshape(4, 2) != 0),
        ("bitcast-convert", "u8[8]", BYTES, "pred[8]", BYTES != 0),
        ("bitcast-convert", "pred[8]", BYTES != 0, "s8[8]", BYTES.view(np.int8)),
        ("bitcast-convert", "pred[2,4]", BYTES.reshape(2, 4) != 0, "u32[2]", BYTES.view(np.uint32)),
        ("bitcast-convert", "pred[8]", BYTES != 0, "u8[]", np.uint8(0b10110010)),
        ("bitcast-convert", "u8[]", np.uint8(0b10110010), "pred[8]", BYTES != 0),
        ("bitcast", "pred[8]", BYTES != 0, "u32[2]", BYTES.view(np.uint32)),
        ("bitcast", "u32[2]", BYTES.view(np.uint32), "pred[8]", BYTES != 0),
    ],
)
def test_a_pred_is_a_bit_or_a_byte_as_the_shapes_say(op, source, x, result, want, device):
    module = hlow.parse(f"x = {source} parameter(0)\ny = {result} {op}(x)")
    for each in (module, str(module)):
        np.testing.assert_array_equal(hlow.compile(each, device)(x)[0], want, strict=True)
