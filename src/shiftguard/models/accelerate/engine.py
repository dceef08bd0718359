"""A graph in ONNX Runtime, on the CPU."""

import json
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shiftguard.core.threads import all_threads
from shiftguard.core.transfers import as_bytes
from shiftguard.models.accelerate import branches
from shiftguard.models.accelerate.passes import BATCH, TOKENS, Shown

# Once imported, the runtime would give this machine an identifier, and report to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def session_of(graph: bytes, weights: Mapping[str, Tensor], **settings: Any) -> Any:
    """`weights` are the files that the graph names, and `settings` those of `SessionOptions`."""
    import onnxruntime

    all_threads()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    options.enable_mem_pattern = False  # it would keep a plan for each length of text
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch's turn is next
    # On a CPU, this fused operator takes twice as long as its two parts.
    options.add_session_config_entry(
        "optimization.disable_specified_optimizers", "SkipLayerNormFusion"
    )
    for name, value in settings.items():
        setattr(options, name, value)
    files = [as_bytes(x.detach()).numpy() for x in weights.values()]
    if files:
        options.add_external_initializers_from_files_in_memory(
            list(weights), files, list(map(len, files))
        )
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class Engine:
    """It has its own copy of the weights, and serves any number of threads."""

    name = "ONNX Runtime"

    def __init__(self, graph: bytes, weights: Mapping[str, Tensor]) -> None:
        self.session = session_of(graph, weights)
        self.inputs = [x.name for x in self.session.get_inputs()]
        self.outputs = [x.name for x in self.session.get_outputs()]
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.questions = json.loads(metadata.get(branches.KEY, "[]"))

    def size_class(self, sizes: Mapping[str, int]) -> Hashable:
        """Equal for the batches that one check speaks for. Libraries also take ways that no trace
        shows, mostly for a lone row or for long texts."""
        answers = branches.answers(self.questions, sizes)
        return sizes[BATCH] > 1, sizes.get(TOKENS, 0).bit_length(), answers

    def __call__(self, tensors: Sequence[Tensor]) -> Shown:
        arrays = zip(self.inputs, (x.detach().numpy() for x in tensors), strict=True)
        found = self.session.run(None, dict(arrays))
        return dict(zip(self.outputs, map(torch.from_numpy, found), strict=True))
