"""Models of timm and transformers, and what they declare about themselves."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.modalities import Modality
from shiftguard.modalities.image.imagenet import imagenet_classes
from shiftguard.modalities.image.preprocessing import HubProcessor, TimmTransform, as_recipe
from shiftguard.modalities.text.tokenizer import as_tokenizer
from shiftguard.models.pooling import Pooling

_POOLING_MODES: dict[str, Any] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}


def download(name: str) -> nn.Module:
    """A model by its hub name or folder. Code that comes with a model is never run."""
    config = _read_json(name, "config.json", required=True)
    with _loading(name):
        if "architecture" in config:
            import timm

            place = "local-dir" if Path(name).is_dir() else "hf-hub"
            module: nn.Module = timm.create_model(f"{place}:{name}", pretrained=True)
            return module
        import transformers

        architecture = (config.get("architectures") or [""])[0]
        loader = transformers.AutoModel
        if architecture.endswith("ForImageClassification"):
            loader = transformers.AutoModelForImageClassification
        elif architecture.endswith("ForSequenceClassification"):
            loader = transformers.AutoModelForSequenceClassification
        elif architecture.endswith("ForConditionalGeneration") and config.get("is_encoder_decoder"):
            loader = transformers.AutoModelForSeq2SeqLM
        elif architecture.endswith(("ForCausalLM", "LMHeadModel")):
            loader = transformers.AutoModelForCausalLM
        module = loader.from_pretrained(name, trust_remote_code=False)
        return module


def describe(module: Any) -> dict[str, Any]:
    """The fields of `TappedModel` that a timm or transformers model knows by itself."""
    if hasattr(module, "pretrained_cfg"):
        classes = _timm_classes(module)
        return {"class_names": classes, "task": "classification" if module.num_classes else None}
    if not is_transformer(module):
        return {}
    config = module.config
    if type(module).__name__.endswith(("ForImageClassification", "ForSequenceClassification")):
        tasks = {"multi_label_classification": "multi-label", "regression": "regression"}
        return {
            "class_names": [str(config.id2label[index]) for index in range(config.num_labels)],
            "task": tasks.get(getattr(config, "problem_type", None) or "", "classification"),
        }
    return {"pooling": _declared_pooling(module), "entry": path_of(module, stack_of(module))}


def stack_of(module: Any, decoder: bool = False) -> Any:
    """The blocks of a transformers model that read the input or, if asked, write the output."""
    if not module.config.is_encoder_decoder:
        return module.base_model
    return module.get_decoder() if decoder else module.get_encoder()


def path_of(module: nn.Module, part: nn.Module) -> str:
    path: str = next(path for path, layer in module.named_modules() if layer is part)
    return path


def own_preprocessing(module: Any) -> Modality | None:
    if hasattr(module, "pretrained_cfg"):
        from timm.data import create_transform, resolve_model_data_config

        config = resolve_model_data_config(module)
        recipe = as_recipe(create_transform(**config)) if config["input_size"][0] == 3 else None
        return recipe or TimmTransform(config)
    if not (is_transformer(module) and module.name_or_path):
        return None
    import transformers

    name = module.name_or_path
    # A folder may hold weights alone; such a model takes tensors.
    if module.main_input_name == "pixel_values" and _read_json(name, "preprocessor_config.json"):
        with _loading(name):
            return as_processor(
                transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            )
    files = ("tokenizer_config.json", "tokenizer.json")
    if module.main_input_name == "input_ids" and any(_find(name, file) for file in files):
        with _loading(name):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        window = (_read_json(name, "sentence_bert_config.json") or {}).get("max_seq_length")
        return as_tokenizer(tokenizer, module.config, window)
    return None


def as_processor(processor: Any) -> HubProcessor:
    config = json.loads(processor.to_json_string())
    return HubProcessor(config | {"image_processor_type": type(processor).__name__})


def is_transformer(module: Any) -> bool:
    return hasattr(module, "main_input_name") and hasattr(module, "config")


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


def _declared_pooling(module: Any) -> Pooling:
    if module.main_input_name == "pixel_values":
        # ViT's pooler is a dense layer that many checkpoints leave untrained.
        dense = hasattr(getattr(module.base_model, "pooler", None), "dense")
        return Pooling("cls" if dense else "pooler")
    name = module.name_or_path
    steps = {x["type"].split(".")[-1]: x for x in (name and _read_json(name, "modules.json")) or ()}
    if "Pooling" not in steps:
        return Pooling("mean")
    config = _read_json(name, f"{steps['Pooling']['path']}/config.json", required=True)
    flagged = [key.split("_")[2] for key, on in config.items() if "_mode_" in key and on is True]
    mode = "+".join(flagged) or config.get("pooling_mode")
    require(
        mode in _POOLING_MODES and set(steps) <= {"Transformer", "Pooling", "Normalize"},
        f"{name} pools by {mode} through {', '.join(steps)}, which shiftguard cannot do by name. "
        "Pass a module that returns the pooled vector.",
    )
    return Pooling(_POOLING_MODES[mode], normalise="Normalize" in steps)


def _read_json(name: str, file: str, required: bool = False) -> Any:
    path = _find(name, file, required)
    with _loading(name):
        return json.loads(path.read_bytes()) if path else None


def _find(name: str, file: str, required: bool = False) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, RepositoryNotFoundError

    if Path(name).is_dir():
        found = (Path(name) / file).is_file()
        require(found or not required, f"{name} has no {file}. Pass a folder of a saved model.")
        return Path(name) / file if found else None
    absent = () if required else (EntryNotFoundError, RepositoryNotFoundError)
    with _loading(name), suppress(*absent):
        return Path(hf_hub_download(name, file))
    return None


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's clients raise from several unrelated hierarchies
        reason = first_line(error).partition(". ")[0].removesuffix(".")
        raise ShiftguardError(
            f"Cannot load the model {name!r}: {reason}. Check the name on huggingface.co (timm's "
            "start with timm/) and the network, or pass a local folder."
        ) from error
