"""Which models give one answer for each input, and what to tell the user of the others."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shiftguard.errors import ShiftguardError, require
from shiftguard.models.dual_encoder import is_dual_encoder

CLASSIFIER = re.compile(r"For(Image|Sequence|Audio|Video)Classification(WithTeacher)?$")
_AUDIO = ("input_features", "input_values")
_KINDS = {
    "an object detector": r"ObjectDetection$|^torchvision\.models\.detection\.(?!backbone)",
    "a segmentation model": r"Segmentation$|^torchvision\.models\.segmentation\.",
    "a model that answers for each pixel": (
        r"For(DepthEstimation|ImageSuperResolution|ImageMatting|PoseEstimation|Keypoint\w+)$"
        r"|\.Sam\w*Model$|^torchvision\.models\.optical_flow\."
    ),
    "a token classifier": r"For(Token|AudioFrame)Classification$",
    "a question-answering model": r"For(\w*QuestionAnswering\w*|MultipleChoice)$",
    "a speech model": r"\.Whisper(Model|ForCo\w+|ForCa\w+)$|For(CTC|Speech\w+|TextToSpeech)$",
}


def require_module(model: Any) -> None:
    kind = type(model).__name__
    require(
        not isinstance(model, torch.jit.ScriptModule | torch.export.ExportedProgram),
        "A TorchScript or exported model hides its layers. Pass the nn.Module that it was made "
        "from.",
    )
    require(
        isinstance(model, nn.Module) or not isinstance(model, Mapping),
        f"model is a {kind}, which may hold weights but no network. Load them into their "
        "nn.Module, and pass that.",
    )
    require(
        isinstance(model, nn.Module),
        f"model is a {kind}. Pass a hub name, a folder or an nn.Module"
        + (
            ", such as its .model." if isinstance(getattr(model, "model", None), nn.Module) else "."
        ),
    )


def require_supported(kind: type, config: Any, title: str) -> None:
    """By its class and transformers configuration, so that no weights are fetched in vain."""
    name = f"{kind.__module__}.{kind.__name__}"
    if is_dual_encoder(kind):
        return
    if not name.startswith(("transformers.", "torchvision.")) or CLASSIFIER.search(name):
        return  # a user's subclass may answer in another way
    for cause, pattern in _KINDS.items():
        if re.search(pattern, name):
            raise _refusal(title, cause, "its encoder or backbone as a module")
    reads = getattr(kind, "main_input_name", "input_ids")
    is_encoder = kind.__name__.endswith("Encoder")  # which shares the whole model's configuration
    if getattr(config, "is_encoder_decoder", False) and reads != "input_ids" and not is_encoder:
        cause = "a speech model" if reads in _AUDIO else "an encoder-decoder for images"
        raise _refusal(title, cause, "its encoder as a module")
    if {"text_config", "vision_config"} <= set(getattr(config, "sub_configs", ())):
        raise _refusal(title, "a model of images with texts", "its image or text encoder alone")


def _refusal(title: str, cause: str, remedy: str) -> ShiftguardError:
    return ShiftguardError(
        f"{title} is {cause}, and shiftguard guards classifiers, encoders and text generators. "
        f"To flag unusual inputs all the same, pass {remedy}."
    )
