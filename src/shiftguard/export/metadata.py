"""What a program without shiftguard needs to use the graph. Every value is JSON."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shiftguard.export.graph import Graph
from shiftguard.export.windows import whole_text_tokenizer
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
        values["tokenizer"] = json.loads(whole_text_tokenizer(model.preprocess).to_str())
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
