"""Columns of results as rows of plain Python values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Columns = Mapping[str, Any]


def rows(columns: Columns) -> Iterator[tuple[Any, ...]]:
    def values(column: Any) -> list[Any]:
        if isinstance(column, np.ndarray) and column.dtype == np.float32:
            column = column.astype(str).astype(float)  # 0.1 and not 0.10000000149
        return [x.tolist() if isinstance(x, np.ndarray | np.generic) else x for x in column]

    return zip(*map(values, columns.values()), strict=True)


def json_records(columns: Columns) -> list[dict[str, Any]]:
    return [dict(zip(columns, map(as_json, row), strict=True)) for row in rows(columns)]


def as_json(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, list):
        return list(map(as_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
