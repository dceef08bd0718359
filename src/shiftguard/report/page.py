"""Filling a template. Every value is escaped, so a file name or a text stays text."""

import re
from importlib.metadata import version
from typing import Any

import jinja2

# Control codes, marks that reorder what follows them, and what UTF-8 cannot hold.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def percent(share: float, digits: int = 1) -> str:
    return f"{share:.{digits}%}"


def points(gain: float) -> str:
    """A difference of two shares."""
    return f"{100 * gain:+.1f}".replace("-", "−") if round(100 * gain, 1) else "0.0"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("shiftguard.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"percent": percent, "points": points, "number": "{:,}".format}


def render(template: str, **values: Any) -> str:
    page = _TEMPLATES.get_template(template).render(version=version("shiftguard"), **values)
    return _UNSHOWABLE.sub("\ufffd", page.replace("\r", ""))
