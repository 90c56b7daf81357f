"""The manual is true: its examples run, its links lead somewhere, and its walkthroughs work."""

import re
import shutil
from dataclasses import fields
from pathlib import Path

import pytest
from support.manual import ROOT, blocks_of, follow, shell

import hlow

DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *DOCS]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_in(*folders):
    for folder in folders:
        shutil.copytree(ROOT / folder, folder)


@pytest.mark.parametrize("page", [ROOT / "README.md", *DOCS], ids=lambda page: page.name)
def test_the_examples_run(page):
    copy_in("examples")
    follow(read(page), str(page))


def files_changed_by(heading):
    """Follow a section of CONTRIBUTING.md, in a copy of the project."""

    def contents():
        paths = [path for folder in ("src", "docs", "tools") for path in Path(folder).rglob("*") if path.is_file()]
        return {(str(path), path.read_bytes()) for path in paths if path.suffix != ".pyc"}

    copy_in("src", "docs", "tools", "tests")
    shutil.copy(ROOT / "pyproject.toml", ".")
    before = contents()
    follow(read(ROOT / "CONTRIBUTING.md").split(f"\n## {heading}\n")[1].split("\n## ")[0], heading)
    return {name for name, _ in contents() - before}


def test_an_elementwise_op_takes_at_most_four_files():
    changed = files_changed_by("Add an elementwise op")
    assert len(changed) <= 4 and "docs/ops.md" in changed
    Path("p.mlir").write_text("""func.func @main() -> tensor<2xbf16> {
      %x = stablehlo.constant dense<[0.125, 100.0]> : tensor<2xbf16>
      %y = stablehlo.log10 %x : tensor<2xbf16>
      return %y : tensor<2xbf16>
    }""")
    for device in "interpreter", "cpu", "cuda-sim":
        assert shell(f"hlow run p.mlir -d {device}") == (0, "out0: bf16[2]\n[-0.90234375,  2.        ]\n")


@pytest.mark.parametrize(
    ("heading", "count"), [("Add a rule", 1), ("Add a pass", 2), ("Add a kernel", 2), ("Look for faults", 0)]
)
def test_the_other_walkthroughs_work(heading, count):
    assert len(files_changed_by(heading)) == count


def prose_of(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor


def missing_files(text):
    """A source path may leave out the folders that lead to it, as `emitters/select.py` does."""
    folders = "src", "tests", "tools", "benchmarks", "examples"
    paths = [path for folder in folders for path in [ROOT / folder, *(ROOT / folder).rglob("*")]]
    in_quotes = re.findall(r"`((?:[\w*]+/)*[\w*]+(?:\.py|/))`", text)
    packages = "|".join(path.name for path in (ROOT / "src/hlow").iterdir() if path.is_dir())
    anywhere = re.findall(rf"(?<![\w/.-])((?:{'|'.join(folders)}|{packages})/[\w/*]+\.\w+)", text)
    named = {*in_quotes, *anywhere} - {block.title for block in blocks_of(text)}
    ours = {name for name in named if not name.endswith("_test.py")}  # as JAX names its tests
    return {name for name in ours if not any(path.match(name) for path in paths)}


@each_page
def test_the_files_that_it_names_exist(page):
    assert not missing_files(read(page))


@pytest.mark.parametrize(
    "name", ["src/hlow/absent.py", "emitters/absent.py", "passes/absent/", "absent.py", "cpu/ops.py"]
)
def test_a_wrong_path_is_found(name):
    assert missing_files(f"See `{name}`, `ir/ops.py`, `ops.py` and `gpu/emitters/`.") == {name}


def test_every_option_is_described():
    page = read(ROOT / "docs/python-api.md")
    assert not [x.name for x in fields(hlow.Options) if f"`{re.sub('(?<=dot_tile_).*', '*', x.name)}`" not in page]


def test_the_readme_lists_every_page():
    assert not [page.name for page in DOCS if f"(docs/{page.name})" not in read(ROOT / "README.md")]


@pytest.mark.parametrize(
    "block",
    [
        "python\nassert 1 == 2",
        "pycon\n>>> 1 + 1\n3",
        "sh\nfalse\ntrue",
        "console\n$ echo one\ntwo",
        "console\n$ echo one",
        "console\n$ echo one; false\none",
        "console\n$ echo error: none\nerror: none",
        "hlo\nx = f32[] nonsense()",
        'diff title="old.txt"\n absent\n+new',
        "bash\ntrue",
    ],
)
def test_a_wrong_example_fails(block):
    with pytest.raises(Exception, match="in the example at page:5"):
        follow(f'```text title="old.txt"\nold\n```\n\n```{block}\n```')
    follow(f"<!-- not run: it is wrong -->\n```{block}\n```")
