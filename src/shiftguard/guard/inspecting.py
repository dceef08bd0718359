"""Whether a fit judges the patches of images, and how it then sees all of each image."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from shiftguard.core import Inputs
from shiftguard.core.reference import Classless
from shiftguard.data import Batch, Source
from shiftguard.data.columns import canonical
from shiftguard.data.labels import Label, Labels
from shiftguard.errors import UnsoundError
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.look_ahead import LookAhead
from shiftguard.guard.settling import with_modality
from shiftguard.modalities import Images, Modality
from shiftguard.modalities.image.decoding import extremes, upright_size
from shiftguard.modalities.image.values import ValueRange
from shiftguard.models import Need, TappedModel
from shiftguard.models.encoder import GENERAL_CLASSES
from shiftguard.models.patches import Patches, WholeImageNeed

_COLOURFUL = 0.08  # of the pixels' spread; photos of many things give about 0.2
_FAR = 3.5  # interquartile ranges above the upper quartile
_FEWEST = 30  # rows, to tell their quartiles
_ENLARGED = 4  # times, for a thumbnail


@dataclass(frozen=True)
class Inspection:
    model: TappedModel  # whose modality shows the whole image, if a need wants that
    sources: list[Source | None]  # to read in place of the given ones
    needs: list[Need]
    classless: Classless | None = None  # if so, the wish for patches is granted


def inspect(
    model: TappedModel,
    sources: Sequence[Source | None],
    needs: Collection[Need],
    wishes: Collection[Need],
    batch_size: int,
) -> Inspection:
    """Looks ahead at the normal data. Of the `wishes`, it decides on that for patches."""
    needs = [*needs, *(x for x in wishes if isinstance(x, Patches))]
    if isinstance(model.modality, Images) and model.modality.view:
        model = with_modality(model, model.modality.with_view(None))
    others = [x for x in needs if not (isinstance(x, Patches) and x.wished)]
    if not any(isinstance(x, WholeImageNeed) for x in needs):
        return Inspection(model, list(sources), others)
    ahead = LookAhead(sources, max(batch_size, model.modality.batch_size))
    unchanged = Inspection(model, ahead.sources, others)

    for first in ahead.batches:
        modality = _for_peeking(model.modality, first)
        if (inputs := modality.prepare(first.items)[0]) is not None:
            break
    else:
        return unchanged  # `fit` says why no row is usable
    model.trace(inputs)
    wished = len(others) < len(needs) and inputs.are_images and _may_lack_classes(model, inputs)
    required = any(isinstance(x, WholeImageNeed) for x in others)
    if not (wished or required):
        return unchanged

    items, labelled = ahead.scan(first)
    if labelled and not required:
        return unchanged
    sizes = [x for item in items if modality.needs_decoding(item) and (x := upright_size(item))]
    settled = [x.settled(model) if isinstance(x, WholeImageNeed) else x for x in others]
    kind: Classless | None = None
    if wished and not labelled:
        kind = _kind(modality.prepare(items)[0] or inputs, sizes)
        kind = None if model.logit_task and kind == "varied" else kind
    try:
        settled += [Patches.of(model).settled(model)] if kind else []
        if isinstance(model.modality, Images) and sizes and (kind or required):
            view = model.modality.whole_view(sizes, keep_own=model.logit_task is not None)
            model = with_modality(model, model.modality.with_view(view))
    except UnsoundError:
        if any(isinstance(x, Patches) for x in others):
            raise
        return unchanged
    sources, labels = ahead.sources, [] if labelled else _labels_of(first)
    if labels and (kind or required) and _is_no_class(model, labels[0]):
        sources = [x and _without(labels[0], x) for x in sources]
    return Inspection(model, list(sources), list(dict.fromkeys(settled)), kind)


def warn_of_odd_parts(fitted: Fitted) -> None:
    """Among few calibration rows, one defective part sets the threshold beyond most defects."""
    retained, threshold = fitted.retained, fitted.threshold
    if not (fitted.detector and fitted.detector.has_heatmap and threshold and retained):
        return
    assert retained.calibration and retained.calibration_references
    scores, names = retained.calibration.scores.float(), retained.calibration_references.names()
    low, high = scores.quantile(scores.new_tensor([0.25, 0.75])).tolist()
    odd = [x for x in scores.argsort(descending=True) if scores[x] > high + _FAR * (high - low)]
    if len(scores) >= _FEWEST and high > low and len(odd) >= threshold.rank:
        warnings.warn(
            f"The threshold is set by normal images that are far odder than the rest, so "
            f"defects may pass: {', '.join(names[x] for x in odd[:5])}. If they have defects, "
            "take those out and fit again.",
            stacklevel=4,
        )


def _is_no_class(model: TappedModel, label: Label) -> bool:
    """As the name of a folder `good`, for a classifier that serves as a backbone."""
    general = model.logit_task and model.logit_count >= GENERAL_CLASSES
    return bool(general) and canonical(label) not in map(canonical, model.classes or ())


def _labels_of(batch: Batch) -> list[Label]:
    (labels := Labels()).extend(batch, range(len(batch)))
    return labels.present()


def _without(label: Label, source: Source) -> Source:
    def unlabelled(batch: Batch) -> Batch:
        alone = _labels_of(batch) == [label]
        return replace(batch, labels=None, label_names=None) if alone else batch

    return source.mapped(unlabelled)


def _for_peeking(modality: Modality, batch: Batch) -> Modality:
    """The range of images of more than 8 bits is not settled yet, so this batch's stands in."""
    if not (isinstance(modality, Images) and isinstance(batch.items, Sequence)):
        return modality
    found = [pair for item in batch.items if (pair := extremes(item))]
    if not found:
        return modality
    low, high = min(x for x, _ in found), max(x for _, x in found)
    return modality.with_value_range(ValueRange(low, high if high > low else low + 1, "stated"))


def _may_lack_classes(model: TappedModel, inputs: Inputs) -> bool:
    if model.logit_task is None:
        return not (model.probed or model.class_names)
    return model.logit_count >= GENERAL_CLASSES and _kind(inputs) == "alike"


def _kind(inputs: Inputs, sizes: Sequence[tuple[int, int]] = ()) -> Classless:
    """One camera's pictures of one kind of part have nearly one colour, whatever their brightness,
    and are no thumbnails."""
    pixels = inputs.main.float()
    colours = pixels.mean((2, 3)) - pixels.mean((1, 2, 3))[:, None]
    colourful = colours.var(0, correction=0).mean().sqrt() > _COLOURFUL * pixels.std()
    tiny = sizes and max(map(max, sizes)) * _ENLARGED <= max(pixels.shape[2:])
    return "varied" if colourful or tiny else "alike"
