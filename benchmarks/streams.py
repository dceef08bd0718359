"""Streams of real images for the adapters, and what guards answer on them."""

import copy
import io
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

import shiftguard as sg
from shiftguard.core import Inputs
from shiftguard.modalities.corruptions import corrupt

from common import (
    RESNET_18,
    RESNET_50,
    VIT_BASE,
    VIT_TINY,
    cached,
    cifar_resnet,
    table,
    timm_model,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGENET = {"ViT-Tiny": VIT_TINY, "ResNet-18": RESNET_18, "ResNet-50": RESNET_50, "ViT-B": VIT_BASE}
CIFAR, PACS = "CIFAR ResNet-20", "PACS ResNet-18"
PHOTOS, TEN_CLASSES, CIFAR_TEST = "imagenet/val1k", "imagenet/subset_train", "cifar/cifar10_test"
FEWER_PHOTOS = f"{PHOTOS}:500"
ROWS, HELD_OUT = 750, 500
_SHARD = 125


class Images(NamedTuple):
    dataset: str
    shift: str = "clean"
    severity: int = 0

    @property
    def shards(self):
        rows = {"imagenet/train1k": HELD_OUT, CIFAR_TEST: 3000, PHOTOS: ROWS, FEWER_PHOTOS: 500}
        return range(0, rows.get(self.dataset, 1000), _SHARD)


class Stream(NamedTuple):
    images: Images
    order: str = "shuffled"  # or "sorted", "one-class" or "single-rows"
    others: Images | None = None  # mixed in: a quarter of clean rows, or half of unknown ones


class Run(NamedTuple):
    model: str
    stream: Stream
    adapter: str | None
    seed: int


class Result(NamedTuple):
    right: np.ndarray
    is_other: np.ndarray
    actions: list


def shard(data, images, start):
    """Cropped, corrupted pixels and their labels. Each row's number is its corruption's seed."""

    def compute():
        name, rows = images.dataset.partition(":")[0], []
        columns = table(data, name, slice(start, start + _SHARD))
        for seed, file in enumerate(columns["image"], start):
            image = np.asarray(Image.open(io.BytesIO(file["bytes"])).convert("RGB"))
            margin = max(0, len(image) - 224) // 2
            image = image[margin : margin + 224, margin : margin + 224]
            shifted = images.shift != "clean"
            rows.append(corrupt(image, images.shift, images.severity, seed) if shifted else image)
        if rows:
            return torch.tensor(np.stack(rows)).permute(0, 3, 1, 2), torch.tensor(columns["label"])
        return None

    return cached(_key("images", *images, start), compute)


def pixels(data, images):
    shards = filter(None, (shard(data, images, start) for start in images.shards))
    return tuple(map(torch.cat, zip(*shards, strict=True)))


def normal_images(model):
    names = {CIFAR: CIFAR_TEST, PACS: "shift/pacs_photo"}
    return Images(names.get(model, "imagenet/train1k"))


def normalised(model, rows):
    usual = [(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)]
    mean, deviation = torch.tensor([(0.5,) * 3] * 2 if "ViT" in model else usual)[..., None, None]
    return (rows.to(DEVICE) / 255 - mean.to(DEVICE)) / deviation.to(DEVICE)


@lru_cache(1)
def module(data, model):
    if model == "ViT-B" and DEVICE == "cpu":
        return timm_model(VIT_BASE).bfloat16()
    return (
        cifar_resnet(data) if model == CIFAR else timm_model(IMAGENET.get(model, RESNET_18))
    ).to(DEVICE)


@lru_cache(4)
def guard(data, model, adapter):
    rows, labels = (x[-HELD_OUT:] for x in pixels(data, normal_images(model)))
    options = {"detector": "auto" if adapter == "auto" else None, "batch_size": 64}
    head = "probe" if model == PACS else None
    guard = sg.Guard(module(data, model), adapter=adapter, head=head, **options)
    return guard.fit((normalised(model, rows), labels))


def features(data, model, images):
    """Unadapted, with the labels. They serve every seed, and the adapters of the head alone."""

    def compute():
        rows, labels = pixels(data, images)
        tapped = sg.Guard(module(data, model), detector=None).model
        with torch.no_grad():
            found = [tapped(Inputs((normalised(model, x),))).features for x in rows.split(64)]
        return torch.cat(found).cpu(), labels

    return cached(_key("features", model, *images), compute)


def _key(*words):
    return "-".join(map(str, words)).replace("/", "_")


def rows_of(load, stream, seed):
    """What `load` gives of each image, the labels, and which rows are the stream's `others`."""
    random = torch.Generator().manual_seed(seed)

    def drawn(images):
        rows, labels = load(images)
        usable = len(rows) - HELD_OUT * (images.dataset == CIFAR_TEST)
        order = torch.randperm(usable, generator=random)
        classes = labels.unique()
        ranks = torch.randperm(int(classes[-1]) + 1, generator=random)[labels[order]]
        if stream.order == "one-class":
            order = order[ranks == ranks.min()]
        if stream.order == "sorted":
            order = order[ranks.argsort(stable=True)]
        return rows[order[:ROWS]], labels[order[:ROWS]]

    rows, labels = (
        x[: 512 if stream.order == "single-rows" else None] for x in drawn(stream.images)
    )
    is_other = torch.zeros(len(rows), dtype=torch.bool)
    if stream.others:
        others, theirs = drawn(stream.others)
        unknown = stream.others.dataset != stream.images.dataset
        count = min(len(others), len(rows) // (2 if unknown else 4))
        size = 2 * count if unknown else len(rows)
        rows, labels, is_other = rows[:size], labels[:size], is_other[:size]
        places = torch.randperm(size, generator=random)[:count]
        rows[places], labels[places] = others[:count], -1 if unknown else theirs[:count]
        is_other[places] = True
    return rows, labels, is_other


def result(data, run):
    def compute():
        if run.model in IMAGENET and run.adapter in (None, "neo"):
            load, prepare = partial(features, data, run.model), torch.as_tensor
            head = copy.deepcopy(module(data, run.model).get_classifier()).float()
            used = sg.Guard(head, detector=None, adapter=run.adapter)
            used.fit(load(normal_images(run.model))[0])
        else:
            load, prepare = partial(pixels, data), partial(normalised, run.model)
            used = guard(data, run.model, run.adapter)
            used.reset()
        rows, labels, is_other = rows_of(load, run.stream, run.seed)
        size = 1 if run.stream.order == "single-rows" else 64
        verdicts = [used(prepare(batch)) for batch in rows.split(size)]
        right = torch.cat([x.label for x in verdicts]) == labels
        actions = used.adapter.actions if used.adapter else []
        return right.numpy(), is_other.numpy(), actions

    words = (run.model, *run.stream.images, run.stream.order, *(run.stream.others or ()), *run[2:])
    return Result(*cached(_key("run", *words), compute))


def results(data, runs):
    """By run. They are sorted so that each model is loaded and fitted once."""
    runs = sorted(set(runs), key=lambda run: (run.model, str(run.adapter), str(run)))
    return {run: result(data, run) for run in runs}
