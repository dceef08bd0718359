"""CLIP, SigLIP and their kin, of which a guard keeps the half that reads images."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from shiftguard.core import widen
from shiftguard.core.concepts import ConceptHead
from shiftguard.core.digests import digest
from shiftguard.errors import require
from shiftguard.models.copies import structural_copy
from shiftguard.models.fingerprints import weight_digests

# Their logits are exp(logit_scale) · cos(image, text), plus any logit_bias.
_KINDS = (
    *("CLIPModel", "SiglipModel", "Siglip2Model", "MetaClip2Model"),
    *("ChineseCLIPModel", "AltCLIPModel", "VisionTextDualEncoderModel"),
)
_IMAGE_PARTS = ("vision_model", "visual_projection")
_TEXT_PARTS = ("text_model", "text_projection", "logit_scale", "logit_bias")


def is_dual_encoder(kind: Any) -> bool:
    """A subclass with a `forward` of its own may answer in another way."""
    owner = next((x for x in kind.__mro__ if "forward" in vars(x)), kind)
    return owner.__module__.startswith("transformers.") and owner.__name__ in _KINDS


def text_tower(model: nn.Module) -> Any:
    return _without(model, _IMAGE_PARTS)


def _without(model: nn.Module, parts: tuple[str, ...]) -> Any:
    half = structural_copy(model)
    for name in parts:
        if hasattr(half, name):
            delattr(half, name)
    return half


def _never(name: str) -> bool:
    return False


class ConceptLayer(nn.Linear):
    """The concepts as a layer, so that they are found, tapped and exported as any linear head."""

    negatives: Tensor | None

    def __init__(self, concepts: ConceptHead) -> None:
        super().__init__(concepts.weight.shape[1], concepts.classes, concepts.has_bias, "meta")
        self.weight = nn.Parameter(concepts.weight, requires_grad=False)
        if concepts.has_bias:
            self.bias = nn.Parameter(concepts.bias, requires_grad=False)
        self.register_buffer("negatives", concepts.negatives)

    def concepts(self) -> ConceptHead:
        weight = widen(self.weight.detach())
        bias = weight.new_zeros(len(weight)) if self.bias is None else widen(self.bias.detach())
        negatives = None if self.negatives is None else widen(self.negatives)
        return ConceptHead(weight, bias, self.bias is not None, negatives=negatives)


class ImageTower(nn.Module):
    """Gives an image's embedding at unit length or, once it has concepts, their logits.

    It has the attributes by which shiftguard knows a vision model of transformers.
    """

    main_input_name = "pixel_values"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = _without(model, _TEXT_PARTS)
        self.name_or_path: str = model.name_or_path
        self.head: ConceptLayer | None = None
        self.text_digest = digest(sorted(weight_digests(text_tower(model), _never).values()))
        self.eval()

    def attach(self, concepts: ConceptHead) -> None:
        """They stay in float32: half precision would round a logit of 30 by 0.1."""
        self.head = ConceptLayer(concepts).to(self.model.device).eval()

    @property
    def base_model(self) -> nn.Module:
        stack: nn.Module = self.model.vision_model
        return stack

    @property
    def config(self) -> Any:
        return self.model.config.vision_config

    def forward(self, pixel_values: Tensor, **inputs: Any) -> Tensor:
        require(
            "input_ids" not in inputs,
            "This model's texts come from classes= and prompts=. Pass only the images.",
        )
        output = self.model.get_image_features(pixel_values, **inputs | {"return_dict": True})
        embedding = F.normalize(widen(output.pooler_output), dim=1)
        return embedding if self.head is None else self.head(embedding.to(self.head.weight.dtype))


def is_zero_shot(module: nn.Module) -> bool:
    return isinstance(module, ImageTower) and module.head is not None
