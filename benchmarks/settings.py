"""The settings of the detection benchmark, as cached features with a head over them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from shiftguard.data import open_data
from shiftguard.guard.extraction import extracted_batches
from shiftguard.models import load_model

from common import (
    CIFAR_TRANSFORM,
    DISTILBERT,
    MINILM,
    RESNET_18,
    RESNET_50,
    VIT_TINY,
    cached,
    cifar_resnet,
    linear,
    table,
)

DINO = "facebook/dinov2-small"


@dataclass
class Setting:
    """The arguments of `compare`."""

    model: nn.Module
    held_out: tuple
    train: tuple
    unknown: dict


class Features:
    def __init__(self, data, model):
        self.data, self.name = data, model

    @cache  # noqa: B019
    def tapped(self):
        if isinstance(self.name, int):
            return load_model(cifar_resnet(self.data, self.name), preprocess=CIFAR_TRANSFORM)
        return load_model(self.name)

    def __call__(self, dataset, rows=None):
        """The features and labels of a data set's first rows."""

        def compute():
            model, columns = self.tapped(), table(self.data, dataset, slice(rows))
            with torch.no_grad():
                batches = extracted_batches(model, open_data(columns, model.modality), (), 256)
                features = torch.cat([batch.signals.features.cpu() for batch in batches])
            head = model.head and (model.head.weight.cpu(), model.head.bias.cpu())
            return features, torch.tensor(columns.get("label", [-1] * len(features))), head

        name = f"features-{self.name}-{dataset}-{rows}".replace("/", "_")
        features, labels, self.weights = cached(name, compute)
        return features, labels

    def head(self):
        return linear(*self.weights)

    def far(self, rows=None):
        return {name: self(f"ood224/{name}", rows)[0] for name in ("dtd", "flowers")}


def cifar(features, probe=False):
    train, test, near = (1000, 1000, 500) if probe else (10000, None, None)
    unknown = {
        "near": features("cifar/cifar100_test", near)[0],
        "far": torch.cat([*features.far().values()]),
    }
    held_out, train = features("cifar/cifar10_test", test), features("cifar/cifar10_train", train)
    return Setting(nn.Identity() if probe else features.head(), held_out, train, unknown)


def imagenet(features):
    held_out, train = features("imagenet/val1k"), features("imagenet/train1k")
    return Setting(features.head(), held_out, train, features.far())


def imagenette(features, small=False):
    train = features("imagenet/subset_train", 400 if small else None)
    others, labels = features("imagenet/val1k", 300 if small else None)
    unknown = {
        "near": others[~torch.isin(labels, train[1])],
        "far": torch.cat([*features.far(150 if small else None).values()]),
    }
    return Setting(nn.Identity(), features("imagenet/subset_val"), train, unknown)


def clinc(features):
    held_out, train = features("text/clinc150_test"), features("text/clinc150_train", 7500)
    unknown = {"out of scope": features("text/clinc150_oos_test")[0]}
    return Setting(nn.Identity(), held_out, train, unknown)


def sst2(features, probe=False):
    held_out, train = features("text/sst2_dev"), features("text/sst2_train", 2000)
    sources = ("wmt14_en_de", "opus_medical_en_de", "clinc150_test")
    unknown = {name: features(f"text/{name}", 400)[0] for name in sources}
    return Setting(nn.Identity() if probe else features.head(), held_out, train, unknown)


# `auto` was designed on the first group alone.
TUNING = {
    "CIFAR, ResNet-20": lambda data: cifar(Features(data, 20)),
    "ImageNet, ViT-Tiny": lambda data: imagenet(Features(data, VIT_TINY)),
    "ImageNet, ResNet-18": lambda data: imagenet(Features(data, RESNET_18)),
    "Imagenette, ViT-Tiny": lambda data: imagenette(Features(data, VIT_TINY)),
    "Imagenette, ResNet-18": lambda data: imagenette(Features(data, RESNET_18)),
    "CLINC150, MiniLM": lambda data: clinc(Features(data, MINILM)),
    "SST-2, DistilBERT": lambda data: sst2(Features(data, DISTILBERT)),
}
UNTUNED = {
    "CIFAR, ResNet-56": lambda data: cifar(Features(data, 56)),
    "CIFAR, pretrained ViT-Tiny": lambda data: cifar(Features(data, VIT_TINY), probe=True),
    "ImageNet, ResNet-50": lambda data: imagenet(Features(data, RESNET_50)),
    "Imagenette, DINOv2": lambda data: imagenette(Features(data, DINO), small=True),
    "SST-2, MiniLM": lambda data: sst2(Features(data, MINILM), probe=True),
}
