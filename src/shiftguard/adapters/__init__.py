"""Test-time adapters. `names()` lists what `Guard(adapter=...)` and `adapt` take."""

from shiftguard.adapters.base import Adapter, Feed, HeadAdapter, Normal, registry
from shiftguard.adapters.gradient import GradientAdapter, Lesson
from shiftguard.adapters.nctta import Nctta
from shiftguard.adapters.neo import Neo, NeoContinual
from shiftguard.adapters.norm_stats import NormStats
from shiftguard.adapters.tent import Tent

names = registry.names

__all__ = [
    "Adapter",
    "Feed",
    "GradientAdapter",
    "HeadAdapter",
    "Lesson",
    "Nctta",
    "Neo",
    "NeoContinual",
    "NormStats",
    "Normal",
    "Tent",
    "names",
    "registry",
]
