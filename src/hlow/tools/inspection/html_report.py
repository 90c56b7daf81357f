"""A report as one HTML page. The program's names reach it only as JSON, and are shown only as text."""

from __future__ import annotations

import json
import re
from importlib import resources
from typing import Any

from hlow.backends.code import Code
from hlow.buffers.thunks import Launch
from hlow.ir.printer import print_computation
from hlow.tools.inspection.steps import Leaf, excerpt_of, instructions_of, leaves_of, line_of, sources_of

_FUNCTION = re.compile(r"^define [^@\n]*(@[\w.]+)\(.*?^}", re.MULTILINE | re.DOTALL)


def page(data: dict[str, Any]) -> str:
    """`data` is a program's report with its `details`, or a script's report with those of its programs."""
    text = json.dumps(data).replace("<", "\\u003c")
    return resources.files(__package__).joinpath("html_report.html").read_text("utf-8").replace("{{data}}", text)


def details(code: Code) -> dict[str, Any]:
    """What a page shows of the step that is chosen."""
    emitted = code.emitted()
    steps = [
        {
            "hlo": print_computation(thunk.node.attrs["calls"]) if isinstance(thunk, Launch) else "",
            "source": _source_of(thunk),
            "symbols": emitted[thunk].symbols if thunk in emitted else [],
        }
        for thunk in leaves_of(code.plan)
    ]
    return {"details": steps, "functions": {found[1]: found[0] for found in _FUNCTION.finditer(code.text)}}


def _source_of(thunk: Leaf) -> str:
    """The files that a program names are not opened: a page is made to be passed on."""
    origins = [x.origin for x in instructions_of(thunk) if x.origin]
    lines = sorted({(line_of(x.span), excerpt_of(x.span)) for x in origins if x.span})
    return "\n".join([*sources_of(origins), *(f"{n:>5}  {text}" for n, text in lines)])
