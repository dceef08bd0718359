"""The model's pass over data, split over torchrun's ranks and resumed after a kill."""

from shiftguard.distributed.coordinator import Coordinator, coordinated
from shiftguard.distributed.ranks import claim_gpu, launched_ranks

__all__ = ["Coordinator", "claim_gpu", "coordinated", "launched_ranks"]
