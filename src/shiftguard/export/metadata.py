"""What a program without shiftguard needs to use the graph. Every value is JSON."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tokenizers

from shiftguard.export.graph import Graph
from shiftguard.models.preprocessing import Preprocess, UserFunction
from shiftguard.models.text import Tokenizer


def metadata(graph: Graph) -> dict[str, str]:
    model, pipeline = graph.model, graph.pipeline
    folder = Path(model.name or "")  # where it lies on this machine stays private
    values: dict[str, Any] = {
        "shiftguard": version("shiftguard"),
        "model": folder.name if folder.is_absolute() else model.name,
        "classes": model.classes,
        "preprocessing": _describe(model.preprocess),
    }
    if isinstance(model.preprocess, Tokenizer):
        values["tokenizer"] = _ready_tokenizer(model.preprocess)
    if pipeline.detector and pipeline.threshold:
        values |= {
            "detector": str(pipeline.detector),
            "false_alarms": pipeline.promise.false_alarms,
            "certainty": pipeline.promise.certainty,
            "p_threshold": pipeline.threshold.p_value,
        }
    if graph.adapter:
        values |= {"adapter": str(graph.adapter), "state": graph.state().tolist()}
    return {name: json.dumps(value) for name, value in values.items()}


def _describe(preprocess: Preprocess | None) -> dict[str, Any] | None:
    if preprocess is None or isinstance(preprocess, UserFunction):
        return None
    names = [name for name in preprocess.fields() if name != "definition"]
    return {"kind": preprocess.saved_as} | {name: getattr(preprocess, name) for name in names}


def _ready_tokenizer(tokenizer: Tokenizer) -> Any:
    """A tokenizer.json whose `encode_batch` gives the graph's inputs."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition.decode())
    backend.enable_truncation(tokenizer.window)
    backend.enable_padding(pad_id=tokenizer.pad_id)
    return json.loads(backend.to_str())
