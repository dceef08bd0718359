"""How the user says what the data cannot tell."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from shiftguard.errors import require


@dataclass(frozen=True)
class Data:
    """Any data, with options for reading it. Every argument that takes data takes this too.

    Args:
        data: A path, a list, an iterator, a tensor, an array, an `(inputs, labels)` tuple, a dict
            of columns, a DataFrame, a dataset or a `DataLoader`.
        input_column: The column of inputs, instead of `text`, `messages` or `image`.
        pair_column: The column of each pair's second text, instead of `text_pair`.
        label_column: The column of labels, instead of `label_name` and `label`.
        labels: False where subfolders or the label column are not the model's classes.
        group_column: The column that says which rows belong together, instead of `group`.
        groups: One group id for each row, or False to ignore the group column.
        encoding: Of a text file that is neither UTF-8 nor UTF-16 with a byte order mark.
        header: False for a table without a header. Its columns are then numbered from 1.
        skip_lines: How many lines stand above the table, where that cannot be told.
        quotes: True if quotes always enclose cells, and False if they are ordinary characters.
            By default they enclose cells, unless that seems to merge rows, which is an error.
        value_range: The values that show as black and as white, in images of more than 8 bits.
            By default `fit` measures them. The guard keeps those of its fitting data.

    Raises:
        ShiftguardError: An option is not valid.

    Example:
        ```python
        guard.fit(sg.Data("tickets.csv", input_column="body", group_column="customer"))
        ```
    """

    data: Any
    _: KW_ONLY
    input_column: str | int | None = None
    pair_column: str | int | None = None
    label_column: str | int | None = None
    labels: bool = True
    group_column: str | int | None = None
    groups: bool | Iterable[Any] = True
    encoding: str | None = None
    header: bool = True
    skip_lines: int | None = None
    quotes: bool | None = None
    value_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        require(
            isinstance(self.labels, bool),
            "labels must be True or False. To give labels, pass an (inputs, labels) tuple.",
        )
        require(
            isinstance(self.header, bool),
            "header must be True or False. To say where it stands, pass skip_lines=.",
        )
        require(
            self.skip_lines is None or (isinstance(self.skip_lines, int) and self.skip_lines >= 0),
            f"skip_lines must be a whole number from 0, not {self.skip_lines!r}.",
        )
        if self.value_range is not None:
            ends: Any = list(self.value_range) if isinstance(self.value_range, Iterable) else []
            numbers = len(ends) == 2 and all(isinstance(end, Real) for end in ends)
            require(
                numbers and -math.inf < ends[0] < ends[1] < math.inf,
                f"value_range must be a low and a higher number, not {self.value_range!r}.",
            )
