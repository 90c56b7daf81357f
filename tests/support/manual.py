"""Following a page of the manual as its reader would. CONTRIBUTING.md says what each kind of block means."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

import hlow

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

_LEEWAY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
_ON_THIS_MACHINE_ONLY = f"""mpiexec() {{
    PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{shlex.quote(str(ROOT / "tests/support/startup"))} TPU_SKIP_MDS_QUERY=1 \\
    UCX_TLS=self,sm FI_PROVIDER=shm MPIEXEC_TIMEOUT=400 command mpiexec -launcher fork -localhost 127.0.0.1 "$@"
}}
"""


class Block(NamedTuple):
    line: int
    language: str
    title: str
    text: str
    remark: str  # the comment just above it

    @property
    def can_run(self):
        needed = self.remark.split()[1:] if self.remark.startswith("needs:") else []
        return not self.remark.startswith("not run:") and all(shutil.which(name, path=PATH) for name in needed)


def blocks_of(text):
    remark = ""
    for token in MarkdownIt().parse(text):
        if token.type == "fence":
            title = re.search(r'title="(.+?)"', token.info)
            yield Block(
                token.map[0] + 1, token.info.partition(" ")[0], title[1] if title else "", token.content, remark
            )
        comment = re.fullmatch(r"<!--\s*(.*?)\s*-->\s*", token.content, re.DOTALL)
        remark = comment[1] if comment and token.type == "html_block" else ""


def follow(text, name="page"):
    """Run the blocks in order, in the current folder."""
    names = {"__name__": "__main__"}
    for block in blocks_of(text):
        try:
            if block.can_run:
                _run(block, name, names)
        except BaseException as error:
            error.add_note(f"in the example at {name}:{block.line}")
            raise


def _run(block, name, names):
    match block.language:
        case "diff":
            _edit(Path(block.title), block.text)
        case _ if block.title:
            Path(block.title).write_text(block.text, encoding="utf-8")
        case "python":
            exec(compile("\n" * block.line + block.text, name, "exec"), names)
        case "pycon":
            test, report = doctest.DocTestParser().get_doctest(block.text, names, name, name, block.line), []
            doctest.DocTestRunner(verbose=False, optionflags=_LEEWAY).run(test, out=report.append, clear_globs=False)
            names.update(test.globs)
            assert test.examples and not report, "".join(report)
        case "sh":
            status, printed = shell(block.text)
            assert status == 0, printed
        case "console":
            _converse(block.text)
        case "hlo" | "mlir":
            hlow.parse(block.text)
        case _:
            assert block.language in ("text", "c"), f"no example in {block.language!r} can be run"


def shell(script):
    """Its status, and all that it printed. A copy of the source in the current folder stands in for the real one."""
    dropped = re.compile("JAX_|HLOW_(?!CACHE)|COVERAGE_")
    variables = {name: value for name, value in os.environ.items() if not dropped.match(name)}
    variables |= {"PATH": PATH, "PYTHONUNBUFFERED": "1"}
    if Path("src").exists():
        variables["PYTHONPATH"] = os.path.abspath("src")
    command = ["bash", "-e", "-o", "pipefail", "-c", _ON_THIS_MACHINE_ONLY + script]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, env=variables, encoding="utf-8", **streams)
    return done.returncode, done.stdout


def _converse(text):
    before, *exchanges = re.split(r"^\$ ", text, flags=re.MULTILINE)
    assert not before, "a console block starts with $"
    for exchange in exchanges:
        command, shown = re.split(r"(?<!\\)\n", exchange, maxsplit=1)
        status, printed = shell(command)
        assert (status != 0) == ("error:" in shown), f"$ {command}\n{printed}(exit status {status})"
        assert doctest.OutputChecker().check_output(shown, printed, _LEEWAY), f"$ {command}\n{printed}"


def _edit(path, diff):
    """Apply each hunk of a diff that has no line numbers."""
    text = path.read_text(encoding="utf-8")
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines()
        old, new = ("".join(f"\n{line[1:]}" for line in lines if line[:1] != sign) + "\n" for sign in "+-")
        assert text.count(old) == 1, f"{path} must have these lines once:{old}"
        text = text.replace(old, new)
    path.write_text(text, encoding="utf-8")
