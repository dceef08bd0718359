"""Striped parts with a spot for a defect, and tiny models that can inspect them."""

import numpy as np
import timm
import torch
import torchvision
import transformers as hf
from PIL import Image, ImageDraw
from torch import nn
from torchvision import transforms

import shiftguard as sg

SIDE = 64
CROPPING = transforms.Compose(
    [
        transforms.Resize(80),
        transforms.CenterCrop(SIDE),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.25] * 3),
    ]
)


def part(seed, size=(96, 96), spot=None):
    """`spot` is the defect's centre, as shares of the width and the height."""
    random = np.random.default_rng(seed)
    stripes = 20 * np.sin(np.arange(size[0]) / 2 + random.uniform(0, 7))
    grey = 180 + random.normal(0, 5) + stripes + random.normal(0, 6, size[::-1])
    image = Image.fromarray(grey.astype(np.uint8)).convert("RGB")
    if spot:
        x, y, reach = spot[0] * size[0], spot[1] * size[1], min(size) / 20
        ImageDraw.Draw(image).rectangle([x - reach, y - reach, x + reach, y + reach], "red")
    return image


def parts(rows, first=0, **options):
    return [part(seed, **options) for seed in range(first, first + rows)]


def peak(heatmap):
    """As shares of the width and the height."""
    y, x = np.unravel_index(int(heatmap.argmax()), heatmap.shape)
    return (x + 0.5) / heatmap.shape[1], (y + 0.5) / heatmap.shape[0]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(x, 16, 3, 2, 1) for x in (3, 16, 16))

    def forward(self, x):
        for conv in self.convs:
            x = conv(x).relu()
        return x.mean((2, 3))


_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT |= {"image_size": SIDE, "patch_size": 8, "intermediate_size": 32}
_TIMM = {"img_size": SIDE, "embed_dim": 32, "num_classes": 0}
MODELS = {
    "plain": Plain,
    "torchvision-resnet": lambda: torchvision.models.resnet18(num_classes=5),
    "torchvision-vit": lambda: torchvision.models.VisionTransformer(SIDE, 8, 2, 2, 32, 32, 0, 0, 5),
    "timm-vit": lambda: timm.models.VisionTransformer(
        patch_size=8, depth=2, num_heads=2, reg_tokens=4, **_TIMM
    ),
    "timm-swin": lambda: timm.models.SwinTransformer(
        depths=(1, 1, 1), num_heads=(1, 1, 1), window_size=4, **_TIMM
    ),
    "hf-registers": lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**_VIT)),
    "hf-convnext": lambda: hf.ConvNextModel(
        hf.ConvNextConfig(hidden_sizes=[16, 16, 16], depths=[1, 1, 1], num_stages=3)
    ),
}


def model(kind="plain"):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return MODELS[kind]().eval()


def guard(kind="plain", detector="auto", size=(96, 96), preprocess=CROPPING, **options):
    made = sg.Guard(
        model(kind), detector=detector, preprocess=preprocess, false_alarms=0.2, **options
    )
    return made.fit(parts(32, size=size))
