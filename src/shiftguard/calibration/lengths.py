"""The lengths of text that a threshold was set on. Far beyond them, its promise is an estimate."""

from typing import Self

from torch import Tensor

from shiftguard.parts import Part

# Wide enough that texts like the calibration texts hardly ever fall outside, short ones too.
_FACTOR, _TOKENS = 1.4, 8


class LengthRange(Part, tag="length-range"):
    shortest: int  # tokens
    longest: int

    @classmethod
    def of(cls, lengths: Tensor) -> Self:
        return cls(int(lengths.min()), int(lengths.max()))

    def covers(self, lengths: Tensor) -> Tensor:
        low, high = (self.shortest + _TOKENS) / _FACTOR, (self.longest + _TOKENS) * _FACTOR
        return (lengths + _TOKENS >= low) & (lengths + _TOKENS <= high)
