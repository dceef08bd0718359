"""The model's pass over data, split over torchrun's ranks and resumed after a kill."""

from shiftguard.distributed.crew import Crew, crew
from shiftguard.distributed.ranks import claim_gpu, launched_ranks

__all__ = ["Crew", "claim_gpu", "crew", "launched_ranks"]
