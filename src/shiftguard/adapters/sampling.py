"""Unadapted passes over a few rows, for when an adapter's own pass does not give them."""

from dataclasses import replace

import torch

from shiftguard.adapters.base import Feed

_EVERY = 8


def sampled(feed: Feed, position: int) -> Feed | None:
    """The feed itself if its unadapted pass is paid for, and else every eighth row of the stream.

    `position` counts the stream's rows before this batch.
    """
    if feed.has_source:
        return feed
    rows = torch.arange(len(feed.inputs))[-position % _EVERY :: _EVERY]
    inputs = replace(feed.inputs, keep_output=False)
    return Feed(feed.model, inputs[rows], feed.needs) if len(rows) else None
