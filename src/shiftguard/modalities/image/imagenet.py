"""The names of ImageNet's classes."""

import json
from contextlib import suppress
from functools import cache
from importlib.metadata import version

from shiftguard.core import files
from shiftguard.errors import ShiftguardError


@cache
def imagenet_classes(count: int) -> dict[str, str]:
    """The description of each WordNet id, if some ImageNet subset has `count` classes."""
    if count < 1000:
        return {}
    # They are timm's, which takes seconds to import.
    kept = files.cache_folder() / "classes" / f"timm-{version('timm')}-{count}.json"
    with suppress(OSError, ValueError):
        return dict(json.loads(kept.read_bytes()))
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": count})
    found = dict(ImageNetInfo(subset).label_descriptions(as_dict=True)) if subset else {}
    with suppress(ShiftguardError), files.replacing(kept) as path:
        path.write_text(json.dumps(found), encoding="utf-8")
    return found
