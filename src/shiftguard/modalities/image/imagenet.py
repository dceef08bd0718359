"""The names of ImageNet's classes."""

from functools import cache


@cache
def imagenet_classes(count: int) -> dict[str, str]:
    """The description of each WordNet id, if some ImageNet subset has `count` classes."""
    if count < 1000:
        return {}
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": count})
    return dict(ImageNetInfo(subset).label_descriptions(as_dict=True)) if subset else {}
