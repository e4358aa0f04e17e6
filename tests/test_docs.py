"""The Python blocks of each page run, top to bottom in one namespace, and its links lead somewhere."""

import importlib.util
import re
import runpy
import sys
import types
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def pages(wanted=lambda text: True):
    return [pytest.param(page, id=page.stem) for page in PAGES if wanted(page.read_text())]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the pages are written for a CPU")
@pytest.mark.parametrize("page", pages(BLOCK.search))
def test_the_code_runs(page, tmp_path, monkeypatch):
    text, module = page.read_text(), types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)  # dataclasses look their module up
    with jax.set_mesh(None):  # undoes a mesh that the page sets for good
        for block in BLOCK.finditer(text):
            if re.search(r"\bimport torch\b|to_state_dict\(", block[1]) and not importlib.util.find_spec("torch"):
                pytest.skip("the rest of the page needs torch")
            padding = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback has the page's line numbers
            exec(compile(padding + block[1], str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", pages())
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}, which does not exist"
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_api_reference_follows_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert script["PAGE"].read_text() == script["render"](), "run python docs/make_api.py"
