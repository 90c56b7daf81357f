import numpy as np
import pytest
from support.pipeline import check_on_cpu


@pytest.mark.parametrize("dtype", ["u8", "f16", "f32", "f64"])
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (64, 48), (131, 37), (3, 70), (70, 2)])
def test_register_tiles_transpose(dtype, rows, columns):
    program = f"""
        x = {dtype}[{rows},{columns}] parameter(0)
        ROOT y = {dtype}[{columns},{rows}] transpose(x), dimensions={{1,0}}
    """
    numbers = np.random.default_rng(0).integers(0, 256, (rows, columns))
    check_on_cpu(program, [numbers.astype(dtype[0] + str(int(dtype[1:]) // 8))])


@pytest.mark.parametrize("width", [3, 8, 12, 17])
def test_a_column_of_short_rows(width):
    check_on_cpu(f"""
        x = f32[75,{width}] parameter(0)
        ROOT y = f32[75,1] slice(x), slice={{[0:75], [{width - 2}:{width - 1}]}}
    """)
