"""Test-time adapters. `names()` lists what `Guard(adapter=...)` and `adapt` take."""

from shiftguard.adapters.base import Adapter, Feed, HeadAdapter, Normal, registry
from shiftguard.adapters.neo import Neo, NeoContinual

names = registry.names

__all__ = ["Adapter", "Feed", "HeadAdapter", "Neo", "NeoContinual", "Normal", "names", "registry"]
