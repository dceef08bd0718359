"""Small architectures with random weights, each against its own library's logits and labels."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import shiftguard as sg

from helpers import generator
from odd_models import assert_own_answer

TOKENS = {"img_size": 32, "depth": 1}
CONVOLUTIONAL = (
    *("test_resnet", "test_convnext", "test_efficientnet", "test_efficientnet_gn"),
    *("test_efficientnet_evos", "test_byobnet", "test_nfnet", "test_mambaout"),
    *("mobilenetv3_small_050", "lcnet_035", "ghostnet_050", "regnetx_002", "dla46_c"),
    *("mobilevit_xxs", "edgenext_xx_small", "repvit_m0_9", "starnet_s050"),
)
TIMM = {
    **{name: {} for name in CONVOLUTIONAL},
    "test_vit": {"img_size": 32},
    "test_vit3": {"img_size": 32},
    "deit_tiny_distilled_patch16_224": TOKENS,
    "deit3_small_patch16_224": TOKENS,
    "eva02_tiny_patch14_224": {"img_size": 32, "patch_size": 16, "depth": 1},
    "beit_base_patch16_224": TOKENS | {"embed_dim": 48},
    "xcit_nano_12_p16_224": TOKENS,
    "cait_xxs24_224": TOKENS,
    "mixer_s16_224": {"img_size": 32},
    "levit_128s": {"img_size": 32, "depth": (1, 1, 1)},
    "pit_ti_distilled_224": {"img_size": 32, "depth": [1, 1, 1]},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "depths": (1, 1), "embed_dim": 24},
    "poolformer_s12": {},
}
TORCHVISION = {
    **{name: {} for name in ("squeezenet1_0", "squeezenet1_1", "shufflenet_v2_x0_5")},
    **{name: {} for name in ("mnasnet0_5", "mobilenet_v3_small", "resnet18")},
    "mobilenet_v2": {"width_mult": 0.25},
    "googlenet": {"init_weights": False},
}
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
TRANSFORMERS = {
    "ViT": BLOCKS,
    "DeiT": BLOCKS,
    "Beit": BLOCKS,
    "Dinov2": BLOCKS | {"patch_size": 8},
    "Data2VecVision": BLOCKS,
    "ResNet": STAGES,
    "RegNet": STAGES | {"groups_width": 8},
    "ConvNext": STAGES | {"num_stages": 2},
    "ConvNextV2": STAGES | {"num_stages": 2},
    "Swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
    "MobileNetV2": {"depth_multiplier": 0.25},
    "Segformer": {"depths": [1, 1, 1, 1]},
    "SwiftFormer": {"depths": [1, 1, 1, 1]},
}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 3, 4))[0])[:, -1]


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.encoder(x.view(-1, 3, 4))).mean(1)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(12, 3), nn.Linear(12, 15)

    def forward(self, x):
        return (self.gate(x).softmax(1)[..., None] * self.experts(x).view(-1, 3, 5)).sum(1)


def mlp(head):
    return nn.Sequential(nn.Linear(12, 16), nn.GELU(), head)


VECTORS = {
    "linear": lambda: nn.Linear(12, 5, bias=False),
    "weight norm": lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(16, 5))),
    "spectral norm": lambda: mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 5))),
    "two linear layers": lambda: mlp(nn.Sequential(nn.Linear(16, 3), nn.Linear(3, 5))),
    "conv1d": lambda: nn.Sequential(nn.Unflatten(1, (3, 4)), nn.Conv1d(3, 5, 4), nn.Flatten()),
    "recurrent": Recurrent,
    "attention": Attending,
    "experts": Experts,
}


def check(model, shape=(3, 32, 32), logits=lambda output: output):
    x = torch.randn(13, *shape, generator=generator(0))
    with torch.no_grad():
        # Stored statistics that suit the data keep random features from fading to nothing.
        for layer in model.eval().modules():
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.train().momentum = 0.9
        model(x * 2)
        own = logits(model.eval()(x))
    guard = sg.Guard(model, false_alarms=0.4).fit(x[:10])
    assert guard.model.probe is None
    assert_own_answer(guard(x[10:]), own[10:], 1e-3)
    assert_own_answer(guard(x[12:]), own[12:], 1e-3)


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    check(timm.create_model(name, num_classes=5, **TIMM[name]))


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    check(torchvision.models.get_model(name, num_classes=5, **TORCHVISION[name]))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    config = getattr(transformers, f"{name}Config")(num_labels=5, **TRANSFORMERS[name])
    model = getattr(transformers, f"{name}ForImageClassification")(config)
    check(model, logits=lambda output: output.logits)


@pytest.mark.parametrize("name", VECTORS)
def test_vectors(name):
    check(VECTORS[name](), shape=(12,))


@pytest.mark.parametrize("name", list(TIMM)[::3])
def test_a_timm_encoder_inside_a_module_has_no_labels(name):
    model = nn.Sequential(timm.create_model(name, num_classes=0, **TIMM[name])).eval()
    assert sg.Guard(model, detector=None)(torch.randn(2, 3, 32, 32)).logits is None
