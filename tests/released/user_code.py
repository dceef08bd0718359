"""What a user passes again to open the guards of format_1.zip: models, functions and rows."""

import json
import runpy
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from shiftguard.parts import Part


class Tempered(nn.Sequential):
    def forward(self, rows):
        return super().forward(rows) / 2.5


def mlp(outputs=6, *after, kind=nn.Sequential):
    return kind(nn.Linear(8, 12), nn.LayerNorm(12), nn.ReLU(), nn.Linear(12, outputs), *after)


def cnn(channels=3):
    return nn.Sequential(
        *(nn.Conv2d(channels, 6, 3, 2, 1, bias=False), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 10, 3, 2, 1, bias=False), nn.BatchNorm2d(10), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(10, 4)),
    )


def vit():
    from timm.models.vision_transformer import VisionTransformer

    return VisionTransformer(8, 4, embed_dim=8, depth=2, num_heads=2, mlp_ratio=2, num_classes=4)


def grey_cnn():
    """A timm configuration of one channel is saved as it is, and not as a recipe."""
    model = cnn(channels=1)
    model.num_classes = 4
    model.pretrained_cfg = {"input_size": (1, 8, 8), "mean": (0.5,), "std": (0.125,)}
    return model


ARCHITECTURES = {
    "mlp": mlp,
    "single-logit": lambda: mlp(1),
    "tempered": lambda: mlp(kind=Tempered),
    "softmax": lambda: mlp(6, nn.Softmax(1)),
    "log-softmax": lambda: mlp(6, nn.LogSoftmax(1)),
    "sigmoid": lambda: mlp(6, nn.Sigmoid()),
    "headless": lambda: mlp()[:3],
    "cnn": cnn,
    "grey-cnn": grey_cnn,
    "vit": vit,
}


def image_function(image):
    pixels = torch.from_numpy(np.array(image.resize((8, 8)))).permute(2, 0, 1)
    return (pixels - 128.0) / 32


def text_function(texts):
    return torch.tensor([[float(text.count(letter)) for letter in "aeiourst"] for text in texts])


FUNCTIONS = {None: None, "image": image_function, "text": text_function}


def model(root, name):
    """A module with its weights, or the folder of a transformers model."""
    if name not in ARCHITECTURES:
        return root / "models" / name
    module = ARCHITECTURES[name]()
    module.load_state_dict(load_file(root / "models" / f"{name}.safetensors"))
    return module.eval()


def rows(root, name):
    if name == "pictures":
        return sorted(map(str, (root / "rows" / name).iterdir()))
    if name == "texts":
        return json.loads((root / "rows" / "texts.json").read_text())
    return load_file(root / "rows" / "tensors.safetensors")[name]


@contextmanager
def own_detector():
    path = Path(__file__).with_name("own_detector.py")
    kind = runpy.run_path(str(path), run_name="own_detector")["DistanceToMean"]
    try:
        yield kind
    finally:
        del Part.kinds[kind.tag]  # or other tests would find it among the registered detectors
