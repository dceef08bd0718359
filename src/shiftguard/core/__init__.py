"""What every layer shares: `Signals`, the fitting set and statistics."""

from shiftguard.core.head import Head
from shiftguard.core.inputs import Inputs
from shiftguard.core.reference import Reference
from shiftguard.core.signals import Column, Ragged, Signals, plain_tensors, widen

__all__ = ["Column", "Head", "Inputs", "Ragged", "Reference", "Signals", "plain_tensors", "widen"]
