"""From the user's `preprocess`, or the model's own, to a modality."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.modalities import Modality
from shiftguard.modalities.image.preprocessing import ImageFunction, TimmTransform
from shiftguard.modalities.image.recipe import as_recipe
from shiftguard.modalities.text.texts import TextFunction
from shiftguard.models.augmentation import require_repeatable
from shiftguard.models.hub import as_processor, is_transformer
from shiftguard.models.randomness import generators_kept
from shiftguard.models.repository import Repository, loading
from shiftguard.models.sentences import SentenceModel
from shiftguard.models.texts import as_tokenizer


def given_preprocessing(given: Any, module: nn.Module, sentence: SentenceModel) -> Modality:
    if isinstance(given, Modality):
        return given
    if is_transformer(module) and module.main_input_name == "pixel_values":
        given = getattr(given, "image_processor", given)  # of a processor that reads texts too
    if hasattr(given, "model_max_length"):
        return as_tokenizer(given, module, sentence)
    if type(given).__module__.startswith("transformers.") and hasattr(given, "to_json_string"):
        return as_processor(given)
    require(callable(given), "preprocess must be a function, a transform or a tokenizer.")
    if recipe := as_recipe(given):
        return recipe
    failures = []
    colour, grey = (Image.new(mode, (256, 256)) for mode in ("RGB", "L"))
    for kind, sample in ((ImageFunction, colour), (TextFunction, ["a"]), (ImageFunction, grey)):
        try:
            with generators_kept(torch.device("cpu")):
                result = given(sample)
        except Exception as error:
            failures.append(first_line(error))
            continue
        if isinstance(result, Tensor | np.ndarray | Mapping):
            require_repeatable(kind(given))
            return kind(given)
        failures.append(f"it returns a {type(result).__name__}")
    raise ShiftguardError(
        f"preprocess must turn an RGB PIL image ({failures[0]}) or a list of texts "
        f"({failures[1]}) into tensors."
    )


def own_preprocessing(
    module: Any, repositories: Sequence[Repository], sentence: SentenceModel
) -> Modality | None:
    """A folder may hold weights alone; such a model takes tensors."""
    if hasattr(module, "pretrained_cfg"):
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(module)
        recipe = as_recipe(create_transform(**config)) if config["input_size"][0] == 3 else None
        return recipe or TimmTransform(config)
    if not is_transformer(module):
        return None
    import transformers

    for repository in repositories:
        name, reads = repository.name, module.main_input_name
        options = {"revision": repository.revision, "trust_remote_code": False}
        with loading(name):
            if reads == "pixel_values" and _has_image_processor(repository):
                return as_processor(
                    transformers.AutoImageProcessor.from_pretrained(name, **options)
                )
            files = ("tokenizer_config.json", "tokenizer.json")
            if reads == "input_ids" and any(map(repository.find, files)):
                # transformers would build an empty vocabulary if it could not fetch this file.
                repository.find("tokenizer.json")
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
                return as_tokenizer(tokenizer, module, sentence)
    return None


def _has_image_processor(repository: Repository) -> bool:
    """A processor of images and texts saves it inside a file of its own."""
    return bool(repository.find("preprocessor_config.json")) or "image_processor" in (
        repository.read_json("processor_config.json") or ()
    )
