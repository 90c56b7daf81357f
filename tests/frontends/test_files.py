"""Files as people save them give the clean file's program, with its names and source lines."""

import random
import re

import numpy as np
import pytest
from support.texts import interpret
from typer.testing import CliRunner

from hlow.cli.main import app
from hlow.errors import ArgumentError, DeviceError, ParseError
from hlow.frontends import load, parse

BARE = """x = f32[2] parameter(0), metadata={op_name="gr\\303\\266"}
größe = f32[2,2] constant({{1, 2},
  {3, 4}})
w = f32[2] constant({...})
t = f32[2] dot(größe, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
y = f32[2] add(t, w), metadata={op_name="né" source_file="f.py" source_line=3}
"""
HEADLESS = f"main {{\n{BARE}}}\n"
HLO = f"HloModule m, is_scheduled=true\n\nENTRY {HEADLESS}"
MLIR = """#loc1 = loc("größe")
module @m {
  func.func @main(%x: tensor<2xf32> loc(#loc1)) -> tensor<2xf32> {
    %c = stablehlo.constant dense<[[1.0, 2.0],
      [3.0, 4.0]]> : tensor<2x2xf32>
    %v = stablehlo.constant dense_resource<__elided__> : tensor<2xf32>
    %w = stablehlo.constant dense_resource<__elided__> : tensor<2xf32>
    %t = stablehlo.dot_general %c, %x, contracting_dims = [1] x [0] : (tensor<2x2xf32>, tensor<2xf32>) -> tensor<2xf32>
    %u = stablehlo.subtract %v, %w : tensor<2xf32>
    %y = stablehlo.add %t, %u : tensor<2xf32> loc(#loc2)
    return %y : tensor<2xf32>
  }
}
#loc2 = loc("né"("f.py":3:1))
"""
PROGRAMS = {"hlo": HLO, "headless": HEADLESS, "bare": BARE, "mlir": MLIR}


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


# In the order in which they would happen to a file.
EDITS = {
    "inner comments": lambda text: re.sub(r"(?<=[,=]) (?!loc|is_)", " /* ... ) > } */ ", text),
    "tabs": lambda text: text.replace(" ", "\t"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "trailing spaces": each_line(lambda line: line + "  "),
    "trailing comments": each_line(lambda line: line + ' // ) > } " ...'),
    "indentation": each_line(lambda line: "    " + line),
    "old code in comments": lambda text: f"/* x = f32[] old\nHloModule old\n*/ // func.func @f\n{text}// ENTRY no {{\n",
    "log prefixes": each_line(lambda line: f"I0102 03:04:05.6 7 dump.cc:8] {line}"),
    "log after": lambda text: text + "\nDone in 0.3 s\n{\n}\n$ \n" * ("main" in text),
    "log before": lambda text: f"WARNING: no GPU, see http://a/*\nCompiling module @f for cpu\n>>> print(t)\n{text}",
    "fence": lambda text: f"Try `this`:\n```sh\nls\n```\n```mlir\n{text}```\nThanks {{\n",
    "colours": lambda text: text.replace("add", "\x1b[1;32m\x1b[Kadd\x1b[0m"),
    "no final newline": str.rstrip,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\r\n", "\n").replace("\n", "\r"),
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"]


def read(text):
    return str(parse(text, seed=0))


def saved_in_many_ways(text, count):
    generator = random.Random(0)
    for _ in range(count):
        names = [name for name in EDITS if generator.random() < 0.4]
        edited = text
        for name in names:
            edited = EDITS[name](edited)
        yield names, edited, edited.encode(generator.choice(ENCODINGS))


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited(text, edit):
    assert read(edit(text)) == read(text)


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_edits_and_encodings_together(text, tmp_path):
    path = tmp_path / "prögram 齿.TXT"
    for names, edited, data in saved_in_many_ways(text, 60):
        path.write_bytes(data)
        assert str(load(path, seed=0)) == read(edited) == read(text), names


@pytest.mark.parametrize("text", PROGRAMS.values(), ids=PROGRAMS)
def test_the_command_line_reads_them_from_a_file_or_a_pipe(text, tmp_path):
    def run(file, data=None, *flags):
        return CliRunner().invoke(app, ["run", file, "--device", "interpreter", *flags], input=data)

    path, expected = tmp_path / "prögram", run("-", text.encode(), "--random", "1").stdout
    assert "f32[2]" in expected
    for names, _, data in saved_in_many_ways(text, 4):
        path.write_bytes(data)
        assert run(str(path), None, "--random", "1").stdout == run("-", data, "--random", "1").stdout == expected, names
    assert "elided" in str(run(str(path)).exception)


def test_text_in_a_legacy_encoding(tmp_path):
    (tmp_path / "old").write_bytes(MLIR.encode("latin-1"))
    assert load(tmp_path / "old", seed=0).entry == parse(MLIR, seed=0).entry


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("first", ["", "\n", "\x1b[1m", "é\n", "➜ cat\n", "一\n", "a一\n", "😀\n"])
def test_an_encoding_is_read_rightly_or_refused(tmp_path, encoding, first):
    (path := tmp_path / "p").write_bytes(f"\ufeff{first}{HLO}".encode(encoding))
    assert str(load(path, seed=0)) == read(HLO)
    path.write_bytes(f"{first}{HLO}".encode(encoding))
    try:
        assert str(load(path, seed=0)) == read(HLO)
    except ParseError:
        assert encoding != "utf-8" and not first.isascii()


def test_utf16_that_was_cut_short(tmp_path):
    (tmp_path / "cut").write_bytes(HLO.encode("utf-16")[:-1])
    with pytest.raises(ParseError, match="cut is not valid utf-16-le at byte"):
        load(tmp_path / "cut")


@pytest.mark.parametrize("text", [HLO, MLIR, MLIR.partition("\n")[2]])
@pytest.mark.parametrize(
    "before",
    [
        "INFO:root:",
        "I0102 03:04:05.6 7 train.py:8] ",
        'text = """',
        "config {\n  shape = f32[2]\n}\n",
        "```python\nx = table[3]\n```\n```\n",
        "earlier output\n\ufeff",
    ],
)
def test_whatever_comes_before_a_header_is_a_log(before, text):
    assert read(before + text) == read(text)


def test_a_log_may_follow_a_program_on_one_line():
    assert interpret("ENTRY e { c = s32[] constant(3) }\nDone.") == [3]


@pytest.mark.parametrize(
    "entry",
    ["e { c = s32[] constant(3) y = s32[] call(c), to_apply=f }", "c = s32[] constant(3)\ny = call(c), to_apply=f\n"],
)
def test_an_entry_after_the_last_lone_brace_is_no_log(entry):
    assert interpret("f {\n  p = s32[] parameter(0)\n  n = s32[] negate(p)\n}\n" + entry) == [-3]


@pytest.mark.parametrize("text", [BARE + "z = f32[2] abs", HLO + "other {\n  p = f32[] param", HLO + HLO])
def test_code_after_a_program_is_never_ignored(text):
    with pytest.raises(ParseError):
        read(text)


@pytest.mark.parametrize("text", ["ENTRI " + HEADLESS, BARE.replace("f32[2]", "f32", 1)])
def test_a_misspelled_first_line_is_not_taken_for_a_log(text):
    with pytest.raises(ParseError, match=r"^<text>:1:"):
        read(text)


def test_lines_keep_their_numbers():
    with pytest.raises(ParseError, match=r"^<text>:11:16: error: z is not defined"):
        read("log\r\n```\r\n" + HLO.replace("(t, w)", "(z, w)"))


def returning(constant):
    return f"func.func @main() -> tensor<20xf32> {{ %c = {constant} : tensor<20xf32> return %c : tensor<20xf32> }}"


@pytest.mark.parametrize(
    "text",
    [
        "c = f32[20] constant({...})",
        "c = f32[20] constant({1, 2, ..., 20})",
        "c = (f32[20], (s32[])) constant({...})",
        returning("stablehlo.constant dense_resource<__elided__>"),
        returning('mhlo.constant opaque<"elided_large_const", "0xDEADBEEF">'),
    ],
)
def test_elided_constants_need_a_seed(text):
    with pytest.raises(ParseError, match="elided"):
        parse(text)
    assert parse(text, seed=1).entry == parse(text, seed=1).entry != parse(text, seed=2).entry


def test_each_elided_constant_has_values_of_its_own():
    assert np.all(interpret(parse(MLIR, seed=0), np.zeros(2, np.float32))[0] != 0)


def test_values_that_cannot_be_made_up():
    with pytest.raises(ArgumentError, match="seed"):
        parse(BARE, seed=-1)
    with pytest.raises(DeviceError, match="out of memory"):
        parse(f"c = f32[{2**48}] constant({{...}})", seed=0)


def test_unreadable_files(tmp_path):
    with pytest.raises(ArgumentError, match="No such file"):
        load(tmp_path / "missing")
    (tmp_path / "proto").write_bytes(b"\n\x04main\x00\x12\x01")
    with pytest.raises(ParseError, match="is not text"):
        load(tmp_path / "proto")
