"""The code in the pages and in the docstrings runs, links lead somewhere, and every public name is documented."""

import ast
import doctest
import importlib.util
import inspect
import re
import runpy
import sys
import types
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
API = types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs" / "make_api.py")))
NAMES = {name: value for path in API.MODULES for name, value in API.exported(path).items()} | API.received()
PUBLIC = [pytest.param(value, id=name) for value, name in {value: name for name, value in NAMES.items()}.items()]
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the docs are written for a CPU")


def pages(wanted=lambda text: True):
    return [pytest.param(page, id=page.stem) for page in PAGES if wanted(page.read_text())]


def needs_missing_torch(code):
    return re.search(r"\bimport (.*, )?torch\b|to_state_dict\(", code) and not importlib.util.find_spec("torch")


@on_cpu
@pytest.mark.parametrize("page", pages(BLOCK.search))
def test_the_code_runs(page, tmp_path, monkeypatch):
    text, module = page.read_text(), types.ModuleType("page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", module)  # dataclasses look their module up
    with jax.set_mesh(None):  # undoes a mesh that the page sets for good
        for block in BLOCK.finditer(text):
            if needs_missing_torch(block[1]):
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
    assert API.PAGE.read_text() == API.render(), "run python docs/make_api.py"


def docstrings(value):
    """Its own, and those of the methods that a class defines."""
    if API.is_generated(value):
        return [inspect.getdoc(value)]
    node = API.definition(value)
    methods = [child for child in node.body if isinstance(child, ast.FunctionDef)] if inspect.isclass(value) else []
    return [ast.get_docstring(each) or "" for each in (node, *methods)]


@pytest.mark.parametrize("value", PUBLIC)
def test_a_public_name_has_args_returns_and_an_example(value):
    own, *of_methods = docstrings(value)
    if inspect.isclass(value):
        returns = any("__call__" in vars(base) for base in value.__mro__ if API.is_ours(base))
    else:
        returns = inspect.signature(value).return_annotation not in (None, "None")
    if API.is_generated(value) or API.signature(value) or value in API.received().values():
        assert re.search(r"^(Args|Attributes):$", own, re.MULTILINE)
    if returns:
        assert re.search(r"^Returns:$", "\n".join([own, *of_methods]), re.MULTILINE)
    assert re.search(r"^Example:$", own, re.MULTILINE)
    assert any(example.want for example in doctest.DocTestParser().get_examples(own)), "the example shows no result"


@on_cpu
@pytest.mark.parametrize("value", PUBLIC)
def test_the_example_runs(value, tmp_path, monkeypatch):
    test = doctest.DocTestParser().get_doctest("\n\n".join(docstrings(value)), {"__name__": "example"}, "", None, 0)
    if needs_missing_torch("".join(example.source for example in test.examples)):
        pytest.skip("needs torch")
    monkeypatch.chdir(tmp_path)
    report = []
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)
