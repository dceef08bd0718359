"""What models of timm and transformers declare about themselves."""

import json
from inspect import signature
from typing import Any

from torch import nn

from shiftguard.errors import require
from shiftguard.modalities.image.imagenet import imagenet_classes
from shiftguard.modalities.image.preprocessing import HubProcessor
from shiftguard.models.dual_encoder import ImageTower
from shiftguard.models.pooling import Pooling
from shiftguard.models.support import CLASSIFIER


def describe(module: Any, pooling: Pooling | None = None) -> dict[str, Any]:
    """The fields of `TappedModel` that a model knows by itself. Its files may add a `pooling`."""
    if hasattr(module, "pretrained_cfg"):
        require(
            hasattr(module, "num_classes"),
            "This timm model returns feature maps. Create it with num_classes=0 in place of "
            "features_only=True, and shiftguard finds the maps itself.",
        )
        classes = _timm_classes(module)
        return {"class_names": classes, "task": "classification" if module.num_classes else None}
    if isinstance(module, ImageTower):
        return {"task": "embedding" if module.head is None else "classification"}
    if not is_transformer(module):
        return {}
    config = module.config
    if classifies(module):
        tasks = {"multi_label_classification": "multi-label", "regression": "regression"}
        return {
            "class_names": [str(config.id2label[index]) for index in range(config.num_labels)],
            "task": tasks.get(getattr(config, "problem_type", None) or "", "classification"),
        }
    inner = without_adapter(module)
    is_users = not inner.forward.__module__.startswith(("transformers", "accelerate"))
    if is_users and inner.base_model is not inner and not hasattr(inner, "generate"):
        return {}  # a head of their own, on a backbone
    require(
        inner is module or not _adapts_the_call(module.active_peft_config),
        "This kind of PEFT adapter changes the model's inputs, which shiftguard follows only in a "
        "classifier. Pass a module that returns one vector for each input.",
    )
    if type(inner).__name__.endswith("WithProjection"):
        return {"pooling": Pooling("projection")}
    if config.model_type in ("dpr", "clip_text_model") and not pooling:
        return {"pooling": Pooling("pooler")}
    return {
        "pooling": pooling or _usual_pooling(module),
        "entry": path_of(module, stack_of(module)),
    }


def is_transformer(module: Any) -> bool:
    return hasattr(module, "main_input_name") and hasattr(module, "config")


def classifies(module: Any) -> bool:
    """Whether it is a classifier of transformers, or of a user's subclass of one."""
    return any(CLASSIFIER.search(x.__name__) for x in type(without_adapter(module)).__mro__)


def without_adapter(module: Any) -> Any:
    """The model inside PEFT's wrapper. Its layers still carry the adapter."""
    return module.get_base_model() if hasattr(type(module), "get_base_model") else module


def stack_of(module: Any, decoder: bool = False) -> Any:
    """The blocks of a transformers model that read the input or, if asked, write the output."""
    module = without_adapter(module)
    if not module.config.is_encoder_decoder or type(module).__name__.endswith("Encoder"):
        # DINOv3's base model is its blocks alone, which take no pixels.
        blocks_alone = (
            next(iter(signature(module.base_model.forward).parameters), "") == "hidden_states"
        )
        return module if blocks_alone else module.base_model
    return module.get_decoder() if decoder else module.get_encoder()


def path_of(module: nn.Module, part: nn.Module) -> str:
    path: str = next(path for path, layer in module.named_modules() if layer is part)
    return path


def as_processor(processor: Any) -> HubProcessor:
    config = json.loads(processor.to_json_string())
    return HubProcessor(config | {"image_processor_type": type(processor).__name__})


def _adapts_the_call(config: Any) -> bool:
    invoked = getattr(config, "alora_invocation_tokens", None)
    return bool(config.is_prompt_learning or invoked or config.peft_type in ("XLORA", "POLY"))


def _timm_classes(module: Any) -> list[str] | None:
    config, count = module.pretrained_cfg, module.num_classes
    if names := config.get("label_names"):
        names = [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names
        return list(names) if len(names) == count else None
    # Another number of classes means that the user replaced the head.
    return (
        list(imagenet_classes(count).values()) or None
        if config.get("num_classes") == count
        else None
    )


def _usual_pooling(module: Any) -> Pooling:
    if module.main_input_name != "pixel_values":
        return Pooling("mean")
    stack = stack_of(module)
    names = (name.split(".")[-1] for name, _ in stack.named_parameters())
    class_token = any(name in ("cls_token", "class_embedding") for name in names)
    # ViT's pooler is a dense layer that many checkpoints leave untrained.
    if hasattr(getattr(stack, "pooler", None), "dense"):
        return Pooling("cls" if class_token else "mean")
    return Pooling("pooler", class_token=class_token)
