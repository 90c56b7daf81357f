import runpy
from pathlib import Path

import pytest

from hlow.ir import DType, Op

TOOLS = Path(__file__).parents[1] / "tools"


def test_the_page_of_ops_is_current_and_whole():
    tool = runpy.run_path(str(TOOLS / "write_ops_page.py"))
    page = tool["PAGE"].read_text(encoding="utf-8")
    assert page == tool["updated"](page), "run python tools/write_ops_page.py"
    assert not [x for x in [*DType, *(op for op in Op if not op.row.own)] if f"`{x.text}`" not in page]


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("def f():\n" + "    print()\n" * 50 + "f()", "f has 51 lines"),
        ('def f():\n    """Some\n    words."""\n' + "    print()\n" * 49 + "f()", None),
        ("print()\n" * 401, "the file has 401 lines"),
        ("def f(): ...", "unused function 'f'"),
        ("@rules.on(1)\ndef f(unread): ...", None),
        ("LIMIT = 3", "unused variable 'LIMIT'"),
        ("class A:\n    padding: int\n    def m(self): ...\nA()", "unused method 'm'"),
        ("class A:\n    def m(self): ...\ngetattr(A, 'm')", None),
        ("def f():\n    return\n    print()\nf()", "unreachable code"),
    ],
)
def test_long_and_dead_code_is_found(tmp_path, source, fault):
    (tmp_path / "module.py").write_text(source)
    found = runpy.run_path(str(TOOLS / "check_source.py"))["faults_in"](tmp_path)
    assert len(found) == bool(fault) and all(fault in each for each in found)
