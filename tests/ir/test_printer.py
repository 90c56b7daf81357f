import numpy as np
import pytest

from hlow.errors import UnsupportedError
from hlow.frontends import parse
from hlow.ir import Computation, DType, Module, Op, Origin, Shape, build, make

EVERY_KIND = """HloModule m, input_output_alias={ {0}: (0, {}, may-alias) }

%sum {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %c = f32[] add(%a, %b)
}

ENTRY %main {
  %x = f32[1,4,2]{0,1,2} parameter(0), metadata={op_name="w[\\"k\\"]"}
  %k = f32[2,2,2] constant({{{1.0, -0.0}, {0.1, 1e+20}}, {{inf, -nan}, {nan(0x1), 1e-45}}})
  %v = f32[1,2,2] convolution(%x, %k), window={size=2 stride=2 pad=0_1 rhs_dilate=2 rhs_reversal=1}, \
dim_labels=b0f_0oi->bf0, operand_precision={highest,default}
  %s = f32[1,1,2] slice(%v), slice={[0:1], [0:2:2], [0:2]}, metadata={source_file="\\303\\251.py" source_line=3}
  %z = f32[] constant(0.0)
  %p = f32[1,4,2] pad(%s, %z), padding=0_0_0x4_-1_0x-1_0_1
  %r = f32[1,4,2] all-reduce(%p), replica_groups={{0,1},{2,3}}, to_apply=%sum
  %call = (f32[1,4,2], token[]) custom-call(%r), custom_call_target="f", \
operand_layout_constraints={f32[1,4,2]{2,1,0}}, output_to_operand_aliasing={{0}: (0, {})}, backend_config="\\000"
  %y = f32[1,4,2] get-tuple-element(%call), index=0
  ROOT %t = (f32[1,4,2]) tuple(%y)
}
"""


def returning(root, *parameters):
    return Module("m", Computation("main", parameters, root))


def read_by_xla(text):
    return pytest.importorskip("jaxlib.xla_client").hlo.hlo_module_from_text(text).to_string()


def test_text_in_the_printer_s_form_comes_back_as_it_was():
    assert str(parse(EVERY_KIND)) == EVERY_KIND


def test_xla_reads_the_same_program():
    assert parse(read_by_xla(EVERY_KIND)).entry == parse(EVERY_KIND).entry


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype is not DType.TOKEN], ids=str)
def test_constants_keep_every_bit(dtype):
    raw = np.random.default_rng(0).integers(0, 1 << min(dtype.bits, 8), (3, 700 * dtype.itemsize), np.uint8)
    for value in (raw.view(dtype.numpy), np.zeros((2, 0, 3), dtype.numpy)):
        read = parse(str(returning(build.constant(value)))).entry.root.attrs["value"]
        assert (read.shape, read.tobytes()) == (value.shape, value.tobytes())


def test_names_are_made_unique_and_legal():
    y = x = build.parameter(0, Shape(DType.F32), Origin("0"))
    for name in ("a b", "a_b", "a_b.1", "a_b", "f32", "ROOT", "é", ""):
        y = make(Op.NEGATE, y, origin=Origin(name))
    module = returning(y, x)
    assert parse(read_by_xla(str(module))).entry == module.entry


def test_xla_reads_a_pad_of_no_axes():
    x = build.parameter(0, Shape(DType.F32))
    assert "copy" in read_by_xla(str(returning(make(Op.PAD, x, x, padding=()), x)))


def test_hlow_s_own_ops_print_and_parse():
    x = build.parameter(0, Shape(DType.F32))
    (y,) = build.loop([x], lambda y, x: y < 9, lambda y, x: [make(Op.FMA, y, x, x)], [x])
    assert parse(str(returning(y, x))).entry == returning(y, x).entry
    module = returning(make(Op.LIBRARY_CALL, y, shape=y.type, name="lu", options=("a", "b"), n=2), x)
    with pytest.raises(UnsupportedError, match=r"(?s)library-call is not supported.* name=lu, options=\{a,b\}, n=2"):
        parse(str(module))


@pytest.mark.parametrize("dims", [(2, 70_000), (2000, 7, 5)])
def test_a_large_constant_is_written_and_read_in_pieces(dims):
    value = np.random.default_rng(0).standard_normal(dims)
    np.testing.assert_array_equal(parse(str(returning(build.constant(value)))).entry.root.attrs["value"], value)


def test_an_empty_constant_of_vast_sizes_is_short():
    assert "constant({})" in str(parse(f"c = f32[{2**40},0] constant({{}})"))
