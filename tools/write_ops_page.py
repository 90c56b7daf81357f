"""Write the tables of docs/ops.md from the op table: python tools/write_ops_page.py."""

import re
from collections import defaultdict
from pathlib import Path

from hlow.errors import ShapeError
from hlow.ir import DType, Op, Shape, build, make
from hlow.ir.attributes import REQUIRED, Kind

PAGE = Path(__file__).parents[1] / "docs/ops.md"
KINDS = {"pred": DType.PRED, "signed": DType.S32, "unsigned": DType.U32, "float": DType.F32, "complex": DType.C64}
OPS = sorted((op for op in Op if not op.row.own), key=str)


def table(heads, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [heads, ["---"] * len(heads), *rows])


def listed(things):
    return " ".join(f"`{thing}`" for thing in things)


def takes(op, dtype):
    try:
        make(op, *[build.parameter(0, Shape(dtype))] * op.row.arity)
    except ShapeError:
        return False
    return True


def is_plain(op):
    """Whether its operands are alike, and all that there is to it."""
    return op.elementwise and not op.row.attrs and not op.row.declared and op is not Op.SELECT


def element_types():
    rows = [(name, listed(x.text for x in DType if x.kind == like.kind)) for name, like in KINDS.items()]
    return table(("Kind", "Types"), rows)


def plain_ops():
    groups = defaultdict(list)
    for op in filter(is_plain, OPS):
        groups[op.row.arity, ", ".join(name for name, dtype in KINDS.items() if takes(op, dtype))].append(op)
    return table(("Ops", "Operands", "Kinds"), [(listed(ops), *key) for key, ops in sorted(groups.items())])


def attributes(op):
    named = {name: attr for name, attr in op.row.attrs.items() if attr.kind is not Kind.INLINE}
    required = [name for name, attr in named.items() if attr.default is REQUIRED]
    return listed(required), listed(name for name in named if name not in required)


def other_ops():
    rows = [(listed([op]), op.row.arity, *attributes(op)) for op in OPS if not is_plain(op)]
    rows = [["n" if cell is None else cell for cell in row] for row in rows]
    return table(("Op", "Operands", "Attributes", "Optional attributes"), rows)


def updated(page):
    """The page, with the table under each marker written anew."""
    for write in element_types, plain_ops, other_ops:
        marker = f"<!-- {write.__name__}: written by tools/write_ops_page.py -->\n"
        before, after = page.split(marker)
        page = before + marker + write() + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
