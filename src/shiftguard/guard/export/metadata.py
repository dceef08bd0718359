"""What a program without shiftguard needs to use the graph. Every value is JSON."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from PIL import Image

from shiftguard.guard.export.graph import Graph
from shiftguard.modalities import Images, Modality
from shiftguard.modalities.image.whole import Frame, WholeView
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import TappedModel


def metadata(graph: Graph) -> dict[str, str]:
    model, fitted = graph.model, graph.fitted
    values: dict[str, Any] = {
        "shiftguard": version("shiftguard"),
        "model": _name(model),
        "classes": model.classes,
    }
    if model.encoder:
        values["encoder"] = _name(model.encoder)
    for port in graph.ports:
        values |= {port.prefix + name: x for name, x in _reading(port.model.modality).items()}
    if fitted.detector and fitted.threshold:
        values |= {
            "detector": str(fitted.detector),
            "false_alarms": fitted.promise.false_alarms,
            "certainty": fitted.promise.certainty,
            "p_threshold": fitted.threshold.p_value,
        }
    if graph.correcting:
        values["adapter"] = str(graph.correcting)
    if graph.adapter:
        values |= {"adapter": str(graph.adapter), "state": graph.state().tolist()}
    return {name: json.dumps(value) for name, value in values.items()}


def _name(model: TappedModel) -> str | None:
    folder = Path(model.name or "")  # where it lies on this machine stays private
    return folder.name if folder.is_absolute() else model.name


def _reading(modality: Modality) -> dict[str, Any]:
    values: dict[str, Any] = {"preprocessing": _describe(modality)}
    if isinstance(modality, Images) and modality.view:
        values |= _whole_image(WholeView(*modality.view), values["preprocessing"])
    if isinstance(modality, Tokenizer):
        tokenizer, values["prefix"] = modality.exported(), modality.prefix
        values["tokenizer"] = json.loads(tokenizer.to_str())
        values["encode_special_tokens"] = tokenizer.encode_special_tokens
        if modality.form == "messages":
            values |= {
                "chat_template": modality.chat_template,
                "named_tokens": modality.named_tokens,
            }
            values["turn_separator"] = modality.chat.separator
    return values


def _whole_image(view: WholeView, preprocessing: dict[str, Any] | None) -> dict[str, Any]:
    """Where the graph's input is the whole image, its preprocessing says so too."""
    frame = Frame(*view.frame)
    size = {"height": frame.window_height, "width": frame.window_width}
    if view.uncropped and preprocessing and "crop" in preprocessing:
        preprocessing |= {"resize": [*size.values()], "crop": None, "interpolation": "bicubic"}
    elif view.uncropped and preprocessing and preprocessing["config"].get("do_center_crop"):
        config = {"size": size, "do_center_crop": False, "resample": Image.Resampling.BICUBIC}
        preprocessing["config"] = preprocessing["config"] | config
    whole = {**size, "as_input": view.uncropped, "tiles": view.grid}
    return {"preprocessing": preprocessing, "whole_image": whole}


def _describe(preprocess: Modality) -> dict[str, Any] | None:
    if preprocess.user_code or not preprocess.fields():
        return None
    apart = ("definition", "prefix", "chat_template", "named_tokens", "scores_pairs", "responses")
    names = [name for name in preprocess.fields() if name not in (*apart, "view")]
    return {"kind": type(preprocess).__name__} | {name: getattr(preprocess, name) for name in names}
