"""From the user's `model` and `preprocess` arguments to a tapped model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from shiftguard.core import plain_tensors
from shiftguard.core.head import Task
from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.modalities import Modality, Vectors
from shiftguard.modalities.image.preprocessing import ImageFunction, ImageRecipe, as_recipe
from shiftguard.modalities.text.tokenizer import TextFunction, as_tokenizer
from shiftguard.models import hub
from shiftguard.models.accelerate.quick_linear import quicken
from shiftguard.models.copies import structural_copy
from shiftguard.models.tapped import TappedModel

ModelLike = str | os.PathLike[str] | nn.Module
DeviceLike = str | torch.device | None
Precision = Literal["float32", "bfloat16", "float16"]


def load_model(
    model: ModelLike,
    *,
    head: str | None = None,
    preprocess: Any = None,
    classes: Sequence[str] | None = None,
    task: Task | None = None,
    device: DeviceLike = None,
    precision: str | None = None,
    fast_decoding: bool = False,
    find_preprocessing: bool = True,
) -> TappedModel:
    """A model by name goes to the GPU if there is one; a module stays where it is."""
    require(task in (None, *get_args(Task)), f"task must be one of {get_args(Task)}, not {task!r}.")
    require(
        precision in (None, *get_args(Precision)),
        f"precision must be one of {get_args(Precision)}, not {precision!r}.",
    )
    with plain_tensors():
        name = None
        if isinstance(model, str | os.PathLike):
            name = str(Path(model).resolve() if Path(model).is_dir() else model)
            model = hub.download(name)
            device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        require(
            isinstance(model, nn.Module),
            f"model is a {type(model).__name__}. Pass a hub name, a folder or an nn.Module.",
        )
        module = quicken(_moved(structural_copy(_unwrapped(model)), device))
        if precision:
            module.to(getattr(torch, precision))
    described: dict[str, Any] = hub.describe(module) | {"precision": precision}
    if hasattr(preprocess, "meta"):  # torchvision's weights carry both
        classes, preprocess = classes or preprocess.meta.get("categories"), preprocess.transforms()
    if classes is not None:
        described["class_names"] = list(map(str, classes))
    if task is not None:
        described["task"] = task
    if preprocess is not None:
        preprocess = _preprocess(preprocess, module)
    elif find_preprocessing:
        preprocess = hub.own_preprocessing(module)
    if fast_decoding:
        require(
            isinstance(preprocess, ImageRecipe),
            "fast_decoding needs a known input size, as timm's and torchvision's preprocessing "
            "has. Leave it out for this model.",
        )
        preprocess = replace(preprocess, draft=True)
    tapped = TappedModel(module, name, preprocess or Vectors(), **described)
    return tapped.with_probe(None, None) if head == "probe" else replace(tapped, head_path=head)


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(compiled) if (compiled := model._modules.get("_orig_mod")) else model


def _moved(module: nn.Module, device: DeviceLike) -> nn.Module:
    try:
        return module if device is None else module.to(device)
    except (RuntimeError, AssertionError) as error:
        raise ShiftguardError(
            f'Cannot use the device {device!r}: {first_line(error)} Pass device="cpu".'
        ) from error


def _preprocess(given: Any, module: nn.Module) -> Modality:
    if isinstance(given, Modality):
        return given
    if hasattr(given, "model_max_length"):
        return as_tokenizer(given, getattr(module, "config", None))
    if type(given).__module__.startswith("transformers.") and hasattr(given, "to_json_string"):
        return hub.as_processor(given)
    require(callable(given), "preprocess must be a function, a transform or a tokenizer.")
    if recipe := as_recipe(given):
        return recipe
    failures = []
    for kind, sample in ((ImageFunction, Image.new("RGB", (256, 256))), (TextFunction, ["a"])):
        try:
            result = given(sample)
        except Exception as error:
            failures.append(first_line(error))
            continue
        if isinstance(result, Tensor | np.ndarray | Mapping):
            return kind(given)
        failures.append(f"it returns a {type(result).__name__}")
    raise ShiftguardError(
        f"preprocess must turn an RGB PIL image ({failures[0]}) or a list of texts "
        f"({failures[1]}) into tensors."
    )
