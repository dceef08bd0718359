"""Files of lines: their decoding, and the formats that hold one row a line."""

import codecs
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from shiftguard.data.columns import Columns
from shiftguard.data.options import Data
from shiftguard.errors import ShiftguardError, require

Records = Iterator[tuple[int, dict[str, Any]]]  # each with its line number

_UNDECODED = re.compile("[\udc80-\udcff]")
_ADVICE = "Save it as UTF-8, or name its encoding with --encoding or sg.Data(..., encoding=...)."


def read_lines(path: Path, options: Data) -> Iterator[tuple[int, str]]:
    """The lines after `skip_lines`, each with its number and its ending."""
    with path.open("rb") as start:
        marked = start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding, line = options.encoding or ("utf-16" if marked else "utf-8"), 0
    try:
        # Escaping a bad byte lets us name its line. None gets past the loop.
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            for line, text in islice(enumerate(file, 1), options.skip_lines, None):
                # A NUL at the top is UTF-16 or UTF-32 in the wrong encoding, which decodes quietly.
                wide = "\0" in (text if line == 1 else text[0] if line == 2 else "")
                if wide or (not text.isascii() and _UNDECODED.search(text)):
                    raise ShiftguardError(f"{path}, line {line}, is not {encoding}. {_ADVICE}")
                yield line, text.removeprefix("\ufeff")
    except UnicodeError as error:
        message = f"{path}, from line {line + 1} on, is not {encoding}. {_ADVICE}"
        raise ShiftguardError(message) from error
    except LookupError as error:
        raise ShiftguardError(f"There is no encoding {encoding!r}. Try 'cp1252'.") from error


def texts(path: Path, columns: Columns, options: Data) -> Records:
    for line, text in read_lines(path, options):
        if text.strip():
            yield line, {columns.input_names[0]: text.rstrip("\r\n")}


def objects(path: Path, columns: Columns, options: Data) -> Records:
    for line, text in read_lines(path, options):
        if text.strip():
            try:
                record = json.loads(text)
            except ValueError as error:
                raise ShiftguardError(f"{path}, line {line}, is not JSON: {error}") from error
            require(isinstance(record, dict), f"{path}, line {line}, is not a JSON object.")
            yield line, record
