"""Everything that knows about timm, transformers and the user's own modules."""

from shiftguard.models.head import Head
from shiftguard.models.inputs import Inputs
from shiftguard.models.loading import load_model
from shiftguard.models.tap import Need, Run
from shiftguard.models.tapped import TappedModel

__all__ = ["Head", "Inputs", "Need", "Run", "TappedModel", "load_model"]
