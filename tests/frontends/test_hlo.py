import numpy as np
import pytest
from support.texts import interpret

from hlow.errors import ParseError, ShapeError
from hlow.frontends import parse
from hlow.ir import Op
from hlow.ir.attributes import Alias

V = np.array([1, 2, 3], np.float32)
PRELUDE = """
HloModule m, is_scheduled=true, entry_computation_layout={(f32[3]{0:T(256)})->f32[3]{0}}, num_partitions=1

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[] parameter(0)
  %b = f32[] parameter(1)
  ROOT %s = f32[] add(f32[] %a, f32[] %b)
}
twice { p = f32[3] parameter(0) ROOT q = f32[3] add(p, p) }, execution_thread="other"

ENTRY main {
  x = f32[3]{0:T(256)S(1)} parameter(0), parameter_replication={false}, sharding={devices=[1]<=[1]}
"""
CASES = {
    "no shapes": ("n = negate(x) ROOT y = multiply(n, x)", -V * V),
    "root before the end": ("ROOT y = f32[3] negate(x)\nz = f32[3] abs(x), control-predecessors={%y}", -V),
    "nested instruction": ("y = f32[3] add(x, f32[3] constant({1, /*i=1*/ 1, 2}))", [2, 3, 5]),
    "inline computation": (
        "z = f32[] constant(1)\ny = f32[] reduce(x, z), dimensions={0}, "
        "to_apply={ a = f32[] parameter(0) b = f32[] parameter(1) ROOT m = f32[] multiply(a, b) }",
        6,
    ),
    "old comparison": ("c = f32[3] constant(f32[3] {2, 2, 2})\ny = pred[3] less-than(x, c)", [1, 0, 0]),
    "old gather": (
        "i = s32[2] constant({2, 0})\ny = f32[2] gather(x, i), output_window_dims={}, elided_window_dims={0}, "
        "gather_dims_to_operand_dims={0}, index_vector_dim=1, window_bounds={1}",
        [3, 1],
    ),
    "true and false branches": (
        "p = pred[] constant(false)\n"
        "y = conditional(p, x, x), true_computation={ p = f32[3] parameter(0) }, false_computation=twice",
        2 * V,
    ),
    "comparison type": ("y = pred[3] compare(x, x), direction=GE, type=FLOAT", [1, 1, 1]),
    "vector of starts": ("i = s32[1] constant({1})\ny = f32[2] dynamic-slice(x, i), dynamic_slice_sizes={2}", [2, 3]),
    "tuple constant": (
        "c = (s32[], f32[2]) constant((7, {8, inf}))\ny = f32[2] get-tuple-element(c), index=1",
        [8, np.inf],
    ),
    "copy pair": ("s = (f32[3], f32[3], u32[]) copy-start(x)\ny = f32[3] copy-done((f32[3], f32[3], u32[]) s)", V),
    "all-reduce pair": (
        "s = f32[3] all-reduce-start(x), replica_groups=[1,1]<=[1], mode=cross_replica, to_apply=sum\n"
        "y = f32[3] all-reduce-done(s)",
        V,
    ),
    "async call": (
        's = ((f32[3]), f32[3], s32[]) async-start(x), async_execution_thread="other", calls=twice\n'
        "u = ((f32[3]), f32[3], s32[]) async-update(s)\ny = f32[3] async-done(u)",
        2 * V,
    ),
    "domain": ('y = f32[3] domain(x), domain={kind="sharding", entry={maximal device=0}, exit={replicated}}', V),
    "fusion": (
        'y = f32[3] fusion(x), kind=kLoop, calls=%twice, backend_config={"a":["}"]}, frontend_attributes={k="v"}',
        2 * V,
    ),
}


@pytest.mark.parametrize(("body", "expected"), CASES.values(), ids=CASES)
def test_instruction(body, expected):
    np.testing.assert_array_equal(interpret(f"{PRELUDE}{body}\n}}", V)[0], expected)


def test_a_bare_list_of_instructions_is_a_program():
    assert interpret("y = f32[] parameter(1)\nx = f32[] parameter(0)\nd = f32[] subtract(x, y)", V[2], V[0]) == [2]


def groups_in(written):
    return parse(f"{PRELUDE}y = f32[3] all-reduce(x), replica_groups={written}, to_apply=sum }}").entry.root.attrs[
        "replica_groups"
    ]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("[2,3]<=[3,2]T(1,0)", ((0, 2, 4), (1, 3, 5))),
        ("mesh['a'=2,'b'=3] {'a'}", ((0, 3), (1, 4), (2, 5))),
        ("mesh['a'=2,'b'=2,'c'=2] {'c','a'}", ((0, 4, 1, 5), (2, 6, 3, 7))),
        ("mesh['a'=2,'b'=4] {'b':(1)2}", ((0, 2), (1, 3), (4, 6), (5, 7))),
        ("mesh['a'=2,'b'=4] {'b':(2)2}", ((0, 1), (2, 3), (4, 5), (6, 7))),
        ("mesh['a'=2,'b'=3], device_ids=([3,2]T(1,0)) {'b'}", ((0, 2, 4), (1, 3, 5))),
        ("mesh['a'=2,'b'=2], device_ids=(3,1,0,2) {'b'}", ((3, 1), (0, 2))),
    ],
)
def test_replica_groups_by_a_rule(written, expected):
    assert groups_in(written) == expected


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("[2,2]<=[6]", "expected groups such as"),
        ("[2,3]<=[3,2]T(1,1)", "each axis"),
        ("[1,9999999]<=[9999999]", "1 to 1,048,576 devices"),
        ("mesh['a'=2] {'b'}", "not an axis"),
        ("mesh['a'=4] {'a':(1)3}", "cannot be split"),
        ("mesh['a'=2] {'a','a'}", "overlap"),
        ("mesh['a'=2], device_ids=(0) {'a'}", "expected 2 device ids"),
    ],
)
def test_replica_groups_by_a_wrong_rule(written, message):
    with pytest.raises(ParseError, match=message):
        groups_in(written)


@pytest.mark.parametrize("call", ["f32[3,3] dot(x, x)", 'f32[3] custom-call(x, x), custom_call_target="f"'])
def test_a_precision_is_kept_in_either_case(call):
    root = parse(f"{PRELUDE}y = {call}, operand_precision={{HIGHEST,high}} }}").entry.root
    assert root.attrs["operand_precision"] == ("highest", "high")


def test_stack_frames_aliases_and_layouts():
    module = parse("""HloModule m, input_output_alias={ {}: (0, {}, may-alias) }

FileNames
1 "a.py"
2 "b\\303\\251.py"

FunctionNames
1 "f"

FileLocations
1 {file_name_id=2 function_name_id=1 line=12 end_line=12 column=3 end_column=9}

StackFrames
1 {file_location_id=1 parent_frame_id=1}

ENTRY e {
  x = f32[2,<=3]{0,1} parameter(0), metadata={op_name="w"}
  ROOT y = f32[2,<=3]{1,0} copy(x), metadata={op_name="say \\"stack_frame_id=9\\"" stack_frame_id=1}
}""")
    root = module.entry.root
    assert root.op is Op.COPY and root.origin[2:5] == ('say "stack_frame_id=9"', "bé.py", 12)
    assert (str(root.operands[0].type), str(root.type)) == ("f32[2,<=3]{0,1}", "f32[2,<=3]")
    assert (module.aliases, module.input_names) == ((Alias((), 0, ()),), ("w",))


def test_a_comparisons_order_is_the_newer_spelling_of_its_type():
    def type_for(dtype, order):
        text = f"ENTRY e {{ x = {dtype}[] parameter(0)\n y = pred[] compare(x, x), direction=LT, order={order} }}"
        return parse(text).entry.root.attrs["type"]

    assert [type_for("f32", "TOTAL"), type_for("f32", "PARTIAL"), type_for("s32", "TOTAL")] == ["TOTALORDER", "", ""]
    with pytest.raises(ShapeError, match="PARTIAL or TOTAL"):
        type_for("f32", "WEAK")
