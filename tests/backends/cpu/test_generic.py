"""Small programs on generic kernels."""

import numpy as np
import pytest
from support.generic_programs import check_generic, small_program
from support.pipeline import compilation_of, module_of

from hlow.backends.cpu.backend import BACKEND


def generic(program, is_hot=False, donated=(), **options):
    image = BACKEND.generic_image(compilation_of(program, donated, **options), is_hot=is_hot)
    return image and image.program


def unary(op, shape, result=None):
    return f"x = {shape} parameter(0)  ROOT y = {result or shape} {op}"


def noise(module):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.normal(0, 3, x.dims)).astype(x.dtype.numpy) for x in module.entry.parameter_shapes]


def test_random_programs_give_the_bits_of_specialised_code():
    assert sum(check_generic(*small_program(seed)) for seed in range(100)) > 75


@pytest.mark.parametrize("rows, columns", [(1, 1), (3, 5), (2, 15), (2, 16), (5, 17), (3, 40)])
def test_rows_and_columns_are_broadcast_and_sums_keep_their_order(rows, columns):
    whole = f"f32[{rows},{columns}]"
    module = module_of(f"""
        x = {whole} parameter(0)  row = f32[{columns}] parameter(1)  column = f32[{rows}] parameter(2)
        z = f32[] parameter(3)
        r = {whole} broadcast(row), dimensions={{1}}  c = {whole} broadcast(column), dimensions={{0}}
        p = {whole} multiply(x, r)  y = {whole} add(p, c)
        s = f32[{columns}] reduce(y, z), dimensions={{0}}, to_apply=add
        ROOT t = ({whole}, f32[{columns}]) tuple(y, s)
    """)
    assert check_generic(module, noise(module))


def test_every_shape_shares_one_kernel():
    kernels = {generic(unary("tanh(x)", f"f32[{dims}]")).generic_kernels for dims in ("64", "7,33", "2,3,1,50")}
    assert len(kernels) == 1 and len(*kernels) == 1


@pytest.mark.parametrize(
    "program",
    [
        "x = f32[99] parameter(0)  z = f32[] constant(0)  ROOT y = f32[] reduce(x, z), dimensions={0}, to_apply=add",
        "x = f32[] parameter(0)  c = f32[] constant(3)  ROOT y = f32[] power(x, c)",
        unary("dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}", "f32[8]", "f32[]"),
        unary("negate(x)", "c64[8]"),
        unary("tanh(x)", "f32[100000000]"),
    ],
)
def test_what_would_give_other_bits_or_take_long_is_specialised_at_once(program):
    assert generic(program) is None


def test_so_is_a_program_with_a_donation_or_an_option_that_generic_kernels_lack():
    program = unary("negate(x)", "f32[8]")
    assert generic(program) and not generic(program, donated=[0])
    assert not generic(program, flush_subnormals=True)
    assert not generic(unary("log(x)", "f32[8]"), trap_nans=True)


def test_the_more_a_call_loses_the_sooner_it_is_specialised():
    tiny, transpose = unary("negate(x)", "f32[8]"), unary("transpose(x), dimensions={1,0}", "f32[200,200]")
    assert generic(tiny).generic_calls > 10_000 and generic(transpose).generic_calls < 200
    assert generic(tiny, is_hot=True) and not generic(transpose, is_hot=True)
