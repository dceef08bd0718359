"""Everything that knows about timm, transformers and the user's own modules."""

from shiftguard.models.loading import load_model
from shiftguard.models.tapped import Need, Run, TappedModel

__all__ = ["Need", "Run", "TappedModel", "load_model"]
