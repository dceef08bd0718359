"""What a program without shiftguard needs to use the graph. Every value is JSON."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shiftguard.guard.export.graph import Graph
from shiftguard.modalities import Modality
from shiftguard.modalities.text.tokenizer import Tokenizer


def metadata(graph: Graph) -> dict[str, str]:
    model, fitted = graph.model, graph.fitted
    folder = Path(model.name or "")  # where it lies on this machine stays private
    values: dict[str, Any] = {
        "shiftguard": version("shiftguard"),
        "model": folder.name if folder.is_absolute() else model.name,
        "classes": model.classes,
        "preprocessing": _describe(model.modality),
    }
    if isinstance(model.modality, Tokenizer):
        tokenizer, values["prefix"] = model.modality.whole(padded=True), model.modality.prefix
        values["tokenizer"] = json.loads(tokenizer.to_str())
        values["encode_special_tokens"] = tokenizer.encode_special_tokens
    if fitted.detector and fitted.threshold:
        values |= {
            "detector": str(fitted.detector),
            "false_alarms": fitted.promise.false_alarms,
            "certainty": fitted.promise.certainty,
            "p_threshold": fitted.threshold.p_value,
        }
    if graph.adapter:
        values |= {"adapter": str(graph.adapter), "state": graph.state().tolist()}
    return {name: json.dumps(value) for name, value in values.items()}


def _describe(preprocess: Modality) -> dict[str, Any] | None:
    if preprocess.user_code or not preprocess.fields():
        return None
    names = [name for name in preprocess.fields() if name not in ("definition", "prefix")]
    return {"kind": type(preprocess).__name__} | {name: getattr(preprocess, name) for name in names}
