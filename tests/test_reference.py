"""The docstrings that the API reference, and `help()`, are made of."""

import doctest
import inspect
import pkgutil
import re
from pathlib import Path

import griffe
import pytest

import shiftguard as sg

ROOT = Path(__file__).parent.parent
PAGES = "".join(page.read_text(encoding="utf-8") for page in sorted(ROOT.glob("docs/api/*.md")))


def listed():
    for path in re.findall(r"^::: (\S+)", PAGES, flags=re.M):
        item = pkgutil.resolve_name(path)
        if inspect.ismodule(item):
            members = (getattr(item, name) for name in item.__all__)
            yield from (x for x in members if inspect.isclass(x) or inspect.isfunction(x))
        else:
            yield item


def docstring(item):
    """The one in the source: a dataclass without one is given its signature."""
    text = item.__doc__ or ""
    return "" if text.startswith(f"{item.__name__}(") else inspect.cleandoc(text)


def described_arguments(item):
    sections = griffe.Docstring(docstring(item)).parse("google", warnings=False)
    return {x.name.lstrip("*") for s in sections if s.kind == "parameters" for x in s.value}


LISTED = list(dict.fromkeys(listed()))
METHODS = [
    type(module.registry.create(name))
    for module in (sg.detectors, sg.adapters)
    for name in module.names()
]
METHODS = [x for x in [*METHODS, sg.detectors.MeanPooled] if x.__module__.startswith("shiftguard.")]


def each(items):
    return pytest.mark.parametrize("item", items, ids=lambda item: item.__name__)


def test_the_reference_lists_the_whole_interface():
    public = [getattr(sg, name) for name in sg.__all__]
    assert [x for x in public + METHODS if callable(x) and x not in LISTED] == []


@each(LISTED)
def test_what_the_reference_lists_has_a_docstring(item):
    assert docstring(item)


@each([x for x in LISTED if described_arguments(x)])
def test_a_docstring_describes_every_argument_and_no_other(item):
    described, taken = described_arguments(item), set(inspect.signature(item).parameters)
    assert described <= taken
    # An inherited option may be named only, since its own class describes it.
    inherited = set(item.__base__.fields()) if item in METHODS else set()
    assert taken - described <= inherited


@each([x for x in METHODS if getattr(x, "name", None) != "auto"])
def test_a_method_names_its_paper_its_formula_and_its_options(item):
    text = docstring(item)
    assert re.search(r'"[^"]+",\s+(arXiv\s+\d{4}\.\d{5}|[A-Za-z]+\s+20\d\d)', text)
    assert re.search(r"^    \S.* [=←] ", text.partition("Args:")[0], flags=re.M)
    described = described_arguments(item)
    options = inspect.signature(item).parameters
    assert [x for x in options if x not in described and f"`{x}`" not in text] == []


@each([x for x in LISTED if ">>>" in docstring(x)])
def test_the_examples_in_docstrings_run(item, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring(item), {}, item.__name__, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
