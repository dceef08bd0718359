"""From whatever the user has to batches of rows."""

from shiftguard.data.batch import Batch, Modality, Source
from shiftguard.data.sources import Data, open_data

__all__ = ["Batch", "Data", "Modality", "Source", "open_data"]
