"""From whatever the user has to batches of rows."""

from shiftguard.data.batch import Batch, Source
from shiftguard.data.options import Data
from shiftguard.data.sources import open_data

__all__ = ["Batch", "Data", "Source", "open_data"]
