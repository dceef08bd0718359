"""The examples that the first release documented still run, each page's in order."""

import re
from pathlib import Path

import pytest

# Loaded first: classes that an example imported would be forgotten with its copy of the kinds.
from shiftguard import Guard, serving  # noqa: F401
from shiftguard.parts import Part

TEXT = Path(__file__).with_name("examples.md").read_text(encoding="utf-8")
_, *SECTIONS = re.split(r"^## (\S+\.md)\n", TEXT, flags=re.M)
PAGES = dict(zip(SECTIONS[::2], SECTIONS[1::2], strict=True))


@pytest.mark.parametrize("page", PAGES)
def test_the_released_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Part, "kinds", Part.kinds.copy())  # an example may register a method
    namespace = {"__name__": "example"}
    for example in re.findall(r"^```python\n(.*?)^```", PAGES[page], flags=re.M | re.S):
        exec(compile(example, page, "exec"), namespace)
    assert len(namespace) > 2
