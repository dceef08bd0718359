"""Tuples of two strings: a text and its label, or a pair of texts?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from statistics import median
from typing import Any

import numpy as np

from shiftguard.data.columns import Columns, canonical
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Texts
from shiftguard.modalities.text.rows import Pair, is_message, pair_of

_SAMPLE = 512
_NAME_WORDS, _NAME_CHARACTERS = 3, 48  # what passes for a class name that is seen once
_REPEATED_WORDS = 12
_FEW = 200  # distinct words that may be classes, though most are seen once


def is_conversation(data: Any) -> bool:
    """A list of messages, and no list of rows."""
    return isinstance(data, list | tuple) and bool(data) and is_message(data[0])


def is_one_row(data: Any, columns: Columns) -> bool:
    if not isinstance(columns.modality, Texts):
        return False
    if isinstance(data, Mapping) and not columns.input and data.keys() == {"messages"}:
        return is_conversation(data["messages"])
    return is_conversation(data) and not (columns.input and columns.has_input(data[0]))


def is_composite(item: Any) -> bool:
    """Whether a row of a text model is a conversation, a list or a pair with its label."""
    if isinstance(item, tuple):
        return is_conversation(item)
    return isinstance(item, list | np.ndarray)


def zipped(data: Any, columns: Columns) -> Any:
    """(queries, passages) becomes a list of pairs, and (inputs, labels) stays."""
    if isinstance(data, Pair):
        return [data]
    if isinstance(data, tuple) and len(data) == 2 and isinstance(columns.modality, Texts):
        first, second = data
        if isinstance(first, str) and isinstance(second, str) and _expects_pairs(columns):
            return [Pair(first, second)]
        if are_pairs_of(first, second, columns) and len(first) == len(second):
            require(
                not all(isinstance(x, tuple) and len(x) == 2 for x in data),
                "A tuple of two tuples of two texts may be two pairs or two columns. Pass a list "
                "of the pairs, or each column as a list.",
            )
            return list(map(pair_of, first, second))
        # Labels stand apart, so tuples among the inputs have none.
        if isinstance(first, list) and first and _are_texts(first[0]) and len(first[0]) == 2:
            return [list(x) if isinstance(x, tuple) else x for x in first], second
    return data


def are_pairs_of(firsts: Any, seconds: Any, columns: Columns) -> bool:
    """For two columns."""
    if not isinstance(columns.modality, Texts):
        return False
    for column in (firsts, seconds):
        listed = isinstance(column, list | tuple) or getattr(column, "ndim", 0) == 1
        first = next(iter(column), None) if listed else None
        if not isinstance(first, str) or isinstance(first, Pair):
            return False
    return _are_pairs([x for x in seconds if isinstance(x, str)], columns)


def told_apart(items: Iterable[Any], columns: Columns, finite: bool) -> Iterator[Any]:
    """The tuples that are pairs become lists. All rows of one source are read alike."""
    items = iter(items)
    if not isinstance(columns.modality, Texts):
        yield from items
        return
    for item in items:
        if isinstance(item, tuple) and item and _are_texts(item[0]):  # ((query, passage), label)
            item = (list(item[0]), *item[1:])
        elif _are_texts(item):
            # An iterator may be live, so it is read ahead only where one row cannot tell.
            told = getattr(columns.modality, "form", None) or _expects_pairs(columns)
            told = told or canonical(item[1]) in map(canonical, columns.classes)
            ahead = [item, *islice(items, _SAMPLE if finite or not told else 0)]
            are_pairs = _are_pairs([x[1] for x in ahead if _are_texts(x)], columns)
            yield from (_as_pair(x) if are_pairs else x for x in chain(ahead, items))
            return
        yield _as_pair(item) if getattr(columns.modality, "form", None) == "pair" else item


def _as_pair(item: Any) -> Any:
    if isinstance(item, tuple) and len(item) > 1 and type(item[0]) in (str, np.str_, type(None)):
        return (pair_of(*item[:2]), *item[2:])
    return item


def _are_texts(item: Any) -> bool:
    if not (isinstance(item, tuple) and len(item) > 1):
        return False
    return all(isinstance(x, str) for x in item[:2]) and not isinstance(item[0], Pair)


def _expects_pairs(columns: Columns) -> bool:
    form = getattr(columns.modality, "form", None)
    return form == "pair" or (form is None and getattr(columns.modality, "scores_pairs", False))


def _are_pairs(seconds: Sequence[str], columns: Columns) -> bool:
    form, distinct = getattr(columns.modality, "form", "text"), set(seconds)
    unknown = {canonical(x) for x in distinct} - set(map(canonical, columns.classes))
    if form == "pair" or not unknown:
        return form == "pair"
    words = [len(x.split()) for x in unknown]
    names = max(words) <= _NAME_WORDS and max(map(len, unknown)) <= _NAME_CHARACTERS
    repeated = 2 * len(distinct) <= len(seconds)
    if _expects_pairs(columns):
        return not (names and repeated and len(distinct) <= 2)  # a classifier with one logit
    prose = median(words) > _REPEATED_WORDS or all(x.rstrip()[-1:] in ".?!" for x in distinct)
    if names and not prose and (form or repeated or (max(words) == 1 and len(distinct) < _FEW)):
        return False
    foreign = bool(columns.classes) and len(unknown) == len(distinct)
    if repeated and max(words) <= _REPEATED_WORDS and not (prose or foreign):
        return False
    if form is None and median(words) > _NAME_WORDS and (prose or not repeated):
        return True
    raise ShiftguardError(
        f"In these tuples, {max(distinct, key=len)!r:.60} may be a label or the second text of a "
        "pair" + (", and the guard takes single texts" if form else "") + ". For pairs, pass "
        '{"text": [...], "text_pair": [...]} or sg.Pair(first, second). For labels, pass '
        '{"text": [...], "label": [...]}.'
    )
