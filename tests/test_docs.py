"""Run each page's Python examples from top to bottom, in a new process in an empty folder.

A block is left out when the line before it is ``<!-- not run -->``.
"""

import ast
import importlib.util
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# The light test install lacks these.
OPTIONAL = {"cupy", "dask", "distributed", "jax", "matplotlib", "pandas", "pyarrow", "torch"}
BLOCK = re.compile(
    r"(?P<skip><!-- not run -->\s*)?^ *```python\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL
)


def examples(text):
    """Return a page's examples as one program, with each line at its line number in the page."""
    program = ""
    for block in BLOCK.finditer(text):
        if not block["skip"]:
            program += "\n" * (text.count("\n", 0, block.start("code")) - program.count("\n"))
            program += textwrap.dedent(block["code"])
    return program


def imported(program):
    nodes = list(ast.walk(ast.parse(program)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {page.name: program for page in PAGES if (program := examples(page.read_text(encoding="utf-8")))}


@pytest.mark.parametrize("page", PROGRAMS)
def test_examples_run(run_python, page):
    program = PROGRAMS[page]
    if missing := [name for name in OPTIONAL & imported(program) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    output = run_python(f"exec(compile({program!r}, {page!r}, 'exec')); print('reached the end')")
    assert output.endswith("reached the end")


def test_examples_are_found_and_keep_their_line_numbers():
    page = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n"
    page += "- item\n  ```python\n  d\n  ```\n"
    assert examples(page).split("\n") == ["", "a", *[""] * 10, "d", ""]
