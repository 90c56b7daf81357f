"""Find what has outgrown a reader or lost its use: long functions, long files and dead code.

python tools/check_source.py [FOLDER]
"""

import ast
import sys
from pathlib import Path

from vulture import Vulture

LONGEST_FUNCTION = 50  # lines, without the docstring
LONGEST_FILE = 400
CALLED_FROM_OUTSIDE = [
    "__getattr__",
    "initialize",  # by JAX, when it finds the plug-in
    *("get_coordinator_address", "get_process_count", "get_process_id", "get_local_process_id"),  # of a JAX cluster
    "printf",  # by whoever is debugging a GPU kernel
]


def too_long(path, text):
    if (count := text.count("\n")) > LONGEST_FILE:
        yield f"{path}:1: the file has {count} lines; the most is {LONGEST_FILE}"
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef):
            first = node.body[0]
            docstring = first.end_lineno - first.lineno + 1 if ast.get_docstring(node) else 0
            if (count := node.end_lineno - node.lineno + 1 - docstring) > LONGEST_FUNCTION:
                yield f"{path}:{node.lineno}: {node.name} has {count} lines; the most is {LONGEST_FUNCTION}"


def used_unseen(tree):
    """Names that a string may look up, and functions that a decorator such as `@rules.on(...)` files in a table."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            yield "method", node.value
        elif isinstance(node, ast.FunctionDef):
            calls = [ast.unparse(x.func) for x in node.decorator_list if isinstance(x, ast.Call)]
            yield from (("function", node.name) for call in calls if not call.endswith("cache"))


def dead(texts):
    """Fields and parameters are let be: a C structure or a calling convention fixes most of those that are unread."""
    finder, used, top_level = Vulture(ignore_names=CALLED_FROM_OUTSIDE), set(), set()
    for path, text in texts.items():
        finder.scan(text, path)
        tree = ast.parse(text)
        used.update(used_unseen(tree))
        top_level |= {(path, node.lineno) for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)}
    for item in finder.get_unused_code():
        is_field = item.typ in ("attribute", "variable") and (item.filename, item.first_lineno) not in top_level
        if not is_field and (item.typ, item.name) not in used:
            yield f"{item.filename}:{item.first_lineno}: {item.message}"


def faults_in(folder):
    texts = {path: path.read_text(encoding="utf-8") for path in sorted(folder.rglob("*.py"))}
    return [*(fault for path, text in texts.items() for fault in too_long(path, text)), *dead(texts)]


if __name__ == "__main__":
    sys.exit("\n".join(faults_in(Path(sys.argv[1] if sys.argv[1:] else "src"))) or 0)
