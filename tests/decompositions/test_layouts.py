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
