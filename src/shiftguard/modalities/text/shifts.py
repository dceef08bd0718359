"""Simple shifts of a text. Severity s touches about s words in ten."""

import random
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shiftguard.errors import require
from shiftguard.modalities.base import OWN_SHIFTS, Shift, ShiftNames
from shiftguard.modalities.text.rows import changed

_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_NEIGHBOURS = {
    key: keys[max(at - 1, 0) : at + 2].replace(key, "")
    for keys in _KEYBOARD
    for at, key in enumerate(keys)
}


def _typo(word: str, draw: random.Random) -> str:
    """One letter is doubled, dropped, swapped with the next or typed on a key beside its own."""
    letters = [at for at, letter in enumerate(word) if letter.isalpha()]
    if not letters:
        return word
    at = draw.choice(letters)
    before, letter, after = word[:at], word[at], word[at + 1 :]
    slips = [letter * 2 + after, after, after[:1] + letter + after[1:]]
    if keys := _NEIGHBOURS.get(letter.lower()):
        slips.append(draw.choice(keys.upper() if letter.isupper() else keys) + after)
    return draw.choice([before + x for x in slips if before + x not in ("", word)])


def _random_case(word: str, draw: random.Random) -> str:
    return "".join(draw.choice((letter.lower(), letter.upper())) for letter in word)


def _unpunctuated(word: str, draw: random.Random) -> str:
    return "".join(x for x in word if not unicodedata.category(x).startswith("P"))


_SOME_WORDS: dict[str, Callable[[str, random.Random], str]] = {
    "typos": _typo,
    "random_case": _random_case,
    "dropped_words": lambda word, draw: "",
}
_EVERY_WORD: dict[str, Callable[[str, random.Random], str]] = {
    "upper_case": lambda word, draw: word.upper(),
    "lower_case": lambda word, draw: word.lower(),
    "no_punctuation": _unpunctuated,
}
TEXT_SHIFTS = (*_SOME_WORDS, *_EVERY_WORD)
NAMES = ShiftNames((*_SOME_WORDS, "upper_case"), TEXT_SHIFTS)


def shift_text(text: str, name: str, severity: int, seed: int) -> str:
    """A repeatable shift. A text of which nothing would remain stays as it is."""
    draw = random.Random(seed)
    edit, share = (_SOME_WORDS | _EVERY_WORD)[name], severity / 10 if name in _SOME_WORDS else 1
    shifted = re.sub(r"\S+", lambda x: edit(x[0], draw) if draw.random() < share else x[0], text)
    return shifted if shifted.strip() else text


@dataclass(frozen=True)
class TextShift(Shift):
    name: str
    severity: int

    def apply(self, item: Any, seed: int) -> Any:
        require(
            isinstance(item, str),
            f"{self.name} changes texts, and these rows are tokens. {OWN_SHIFTS}",
        )
        return changed(item, lambda text: shift_text(text, self.name, self.severity, seed))
