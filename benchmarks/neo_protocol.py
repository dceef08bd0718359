"""NEO's protocol (arXiv 2510.05635): ViT-B/16, 512 images a corruption at severity 5, in 64s."""

import functools
import statistics

import torch
from adaptation import FAMILIES
from diagnostics import FREEZE_AFTER, frozen_curve

import shiftguard as sg
from shiftguard.core.inputs import Inputs
from shiftguard.evaluation import diagnostics
from shiftguard.modalities.corruptions import CORRUPTIONS
from shiftguard.models import load_model

from common import VIT_BASE, arguments, cached, corrupted, linear, show, table

ADAPTERS = ("none", "neo", "neo-continual", "t3a", "lame")
# On ImageNet-C itself, as the paper reports them.
PUBLISHED = {"none": 55.6, "neo": 59.2, "t3a": 55.2, "lame": 54.2}


@functools.cache
def model():
    return load_model(VIT_BASE, precision="bfloat16")


def extract(columns, name):
    with torch.no_grad():
        return model()(Inputs((corrupted(model(), columns, name, severity=5),))).features.cpu()


def head():
    layer = model().module.get_classifier()
    return layer.weight.float().cpu(), layer.bias.float().cpu()


def online_accuracy(shift, adapter):
    layer = linear(shift.weight, shift.bias)
    guard = sg.Guard(layer, detector=None, adapter=None if adapter == "none" else adapter)
    return 100 * float((guard(shift.features).label == shift.labels).float().mean())


def show_accuracy(shifts):
    cells = {name: [online_accuracy(x, a) for a in ADAPTERS] for name, x in shifts.items()}
    cells["Mean"] = [statistics.fmean(column) for column in zip(*cells.values(), strict=True)]
    cells["The paper's mean"] = [PUBLISHED.get(adapter) for adapter in ADAPTERS]
    rows = [
        [name, *("-" if x is None else f"{x:.1f}" for x in row), f"{row[1] - row[0]:+.1f}"]
        for name, row in cells.items()
    ]
    show("ViT-B/16, 512 images a corruption", ["Corruption", *ADAPTERS, "NEO's gain"], rows)


def show_by_family(title, matrix, style):
    """Means over pairs of different corruptions."""
    matrix = matrix.clone().fill_diagonal_(torch.nan)
    index = {family: [CORRUPTIONS.index(x) for x in names] for family, names in FAMILIES.items()}
    rows = [
        [family, *(format(matrix[some][:, others].nanmean(), style) for others in index.values())]
        for family, some in index.items()
    ]
    show(title, ["Centroid of", *FAMILIES], rows)


if __name__ == "__main__":
    columns = table(arguments(__doc__).data, "imagenet/val1k", slice(512))
    labels, layer = torch.tensor(columns["label"]), cached("vit-b-head", head)
    shifts = {
        name: diagnostics.Features(
            cached(f"vit-b-{name}", functools.partial(extract, columns, name)), labels, *layer
        )
        for name in CORRUPTIONS
    }
    show_accuracy(shifts)
    every = list(shifts.values())
    curve = frozen_curve(every, FREEZE_AFTER, draws=3)
    show("NEO, frozen after N rows", ["N", *FREEZE_AFTER], [["ViT-B/16", *curve]])
    show_by_family("Cosine between centroids", diagnostics.centroid_similarity(every), ".2f")
    unadapted = torch.tensor([online_accuracy(shift, "none") for shift in every])
    gain = 100 * diagnostics.centroid_reuse(every) - unadapted
    show_by_family("Points gained with another corruption's centroid", gain, "+.1f")
