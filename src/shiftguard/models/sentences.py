"""What sentence-transformers does around its transformer, read from its files or its objects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from shiftguard.errors import ShiftguardError, require
from shiftguard.models.pooling import ACTIVATIONS, Dense, LayerNorm, Mode, Normalise, Pooling
from shiftguard.models.repository import Repository, loading

# By today's name and by the flag of older files, in the order in which those are joined.
_MODES: dict[Mode, tuple[str, str]] = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean-sqrt": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "weighted-mean": ("weightedmean", "weightedmean_tokens"),
    "last": ("lasttoken", "lasttoken"),
}
_OWN_MODULE = "Pass a module that returns the pooled vector, with its tokenizer as preprocess=."


@dataclass(frozen=True)
class SentenceModel:
    """Left at its defaults, it stands for a model that is not of that library."""

    pooling: Pooling | None = None
    prompt: str = ""
    pools_prompt: bool = True
    window: int | None = None
    lower_case: bool = False


class _Step(NamedTuple):
    kind: str
    config: Mapping[str, Any]
    weights: Mapping[str, Tensor]


def from_repository(repository: Repository) -> SentenceModel:
    listed = repository.read_json("modules.json")
    if not listed:
        return SentenceModel()
    steps = []
    for entry in listed:
        kind, folder = entry["type"].split(".")[-1], entry["path"]
        config: dict[str, Any] = {}
        if kind == "Transformer":
            config = repository.read_json("sentence_bert_config.json") or {}
        elif kind in ("Pooling", "Dense"):
            config = repository.read_json(f"{folder}/config.json", required=True)
        weights = _weights(repository, folder) if kind in ("Dense", "LayerNorm") else {}
        steps.append(_Step(kind, config, weights))
    settings = repository.read_json("config_sentence_transformers.json") or {}
    return _read(repository.name, steps, settings)


def is_sentence_model(model: nn.Module) -> bool:
    bases = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")
    return any(
        base.__name__ in bases and base.__module__.startswith("sentence_transformers.")
        for base in type(model).__mro__
    )


def from_object(model: Any) -> tuple[nn.Module, Any, SentenceModel]:
    """The transformer of a SentenceTransformer or CrossEncoder, its tokenizer, and the rest."""
    names = ("prompts", "default_prompt_name", "truncate_dim")
    settings = {name: getattr(model, name, None) for name in names}
    if not isinstance(model, nn.Sequential):  # a CrossEncoder, before its version 5.4
        return model.model, model.tokenizer, SentenceModel(window=model.max_length)
    layers: list[Any] = list(model)
    steps = [_Step(type(x).__name__, x.get_config_dict(), x.state_dict()) for x in layers]
    read = _read(f"This {type(model).__name__}", steps, settings)
    first = layers[0]
    return first.auto_model, first.tokenizer, replace(read, window=first.max_seq_length)


def _read(title: str, steps: list[_Step], settings: Mapping[str, Any]) -> SentenceModel:
    steps = [step for step in steps if step.kind != "Dropout"]
    kinds, first = [step.kind for step in steps], steps[0].config
    require(
        kinds[:2] in (["Transformer"], ["Transformer", "Pooling"])
        and set(kinds[2:]) <= {"Dense", "LayerNorm", "Normalize"},
        f"{title} runs {', '.join(kinds)}, which shiftguard cannot follow. {_OWN_MODULE}",
    )
    require(
        "message" not in first.get("modality_config", ()) and not first.get("processing_kwargs"),
        f"{title} puts its texts through a chat template or processing_kwargs, which shiftguard "
        "cannot follow. Pass a module that returns the pooled vector, and a preprocess= function.",
    )
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
    read = SentenceModel(
        prompt=prompt,
        window=first.get("max_seq_length"),
        lower_case=bool(first.get("do_lower_case")),
    )
    if len(steps) == 1:
        return read
    config, normalise = steps[1].config, kinds[-1] == "Normalize"
    after = tuple(_layer(title, step) for step in steps[2 : len(steps) - normalise])
    pooling = Pooling(_modes(title, config), normalise, after, settings.get("truncate_dim"))
    return replace(read, pooling=pooling, pools_prompt=config.get("include_prompt", True))


def _modes(title: str, config: Mapping[str, Any]) -> Mode | list[Mode]:
    flagged = [name for name, flag in _MODES.values() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    ours = {name: mode for mode, (name, _) in _MODES.items()}
    try:
        modes = [ours[name] for name in ([named] if isinstance(named, str) else named)]
    except KeyError as error:
        raise ShiftguardError(
            f"{title} pools by {error}, which is unknown. {_OWN_MODULE}"
        ) from None
    return modes[0] if len(modes) == 1 else modes


def _layer(title: str, step: _Step) -> Dense | LayerNorm | Normalise:
    config = step.config
    weights = {name: x.detach().to("cpu", copy=True) for name, x in step.weights.items()}
    sides = {config.get(f"module_{side}_name") for side in ("input", "output")}
    require(
        sides <= {None, "sentence_embedding"},
        f"{title} has a {step.kind} that does not act on the pooled vector. {_OWN_MODULE}",
    )
    if step.kind == "Normalize":
        return Normalise()
    if step.kind == "LayerNorm":
        return LayerNorm(weights["norm.weight"], weights["norm.bias"])
    activation = config.get("activation_function", "torch.nn.Tanh")
    require(
        activation.startswith("torch.nn.") and activation.split(".")[-1] in ACTIVATIONS,
        f"{title} has a Dense with the activation {activation}, which is unknown. {_OWN_MODULE}",
    )
    weight, residual = weights["linear.weight"], None
    if config.get("use_residual"):
        residual = weights.get("residual.weight", torch.eye(len(weight)))
    return Dense(weight, weights.get("linear.bias"), activation.split(".")[-1], residual)


def _weights(repository: Repository, folder: str) -> dict[str, Tensor]:
    with loading(repository.name):
        if path := repository.find(f"{folder}/model.safetensors"):
            return safetensors.torch.load_file(path)
        path = repository.require(f"{folder}/pytorch_model.bin")
        return dict(torch.load(path, map_location="cpu", weights_only=True))
