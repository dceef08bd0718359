"""Models whose library lists them as something that they are not."""

import re
from contextlib import suppress
from typing import Any

from torch import nn

# timm keeps the projection of a contrastive image tower in the place of a classifier.
_CONTRASTIVE = re.compile(r"clip|_pe_core_", re.IGNORECASE)
_PROJECTIONS = (384, 512, 640, 768, 1024, 1152, 1280)


def lacks_classifier(module: Any) -> bool:
    """Whether this is a timm model whose classifier was left out, or has been taken off."""
    if type(module).__module__.startswith("timm.") and hasattr(module, "pretrained_cfg"):
        with suppress(AttributeError):  # the user has replaced the module that held it
            heads = module.get_classifier()
            return isinstance(heads[0] if isinstance(heads, tuple) else heads, nn.Identity)
    return False


def is_contrastive_tower(module: Any) -> bool:
    """Whether this is a timm model whose "classes" are the dimensions of a CLIP embedding."""
    config = getattr(module, "pretrained_cfg", None)
    if not config or config.get("label_names"):
        return False
    names = " ".join(str(config.get(key)) for key in ("architecture", "tag", "hf_hub_id"))
    width = config.get("num_classes")
    return bool(_CONTRASTIVE.search(names)) and module.num_classes == width in _PROJECTIONS
