"""An exported file is run in ONNX Runtime, and must agree with the guard."""

from pathlib import Path

import torch
from torch import Tensor

from shiftguard.adapters import Feed
from shiftguard.errors import require
from shiftguard.guard.export.graph import Graph
from shiftguard.guard.export.samples import sample
from shiftguard.guard.step import columns
from shiftguard.guard.stream import Stream
from shiftguard.models.accelerate.branches import Question, answers
from shiftguard.models.accelerate.engine import session_of
from shiftguard.models.accelerate.passes import BATCH

# The graph was traced at none of these sizes. The last takes NEO past its warm-up.
BATCH_SIZES = (1, 2, 16)
_LARGEST_BATCH, _MOST_WAYS = 512, 4
TOLERANCE, INT8_TOLERANCE = 2e-3, 0.1  # in int8, a last bit can tip a rounding


def require_agreement(path: Path, graph: Graph, any_size: bool, asked: list[Question]) -> None:
    session = session_of(path.read_bytes(), {})
    fitted = graph.fitted
    for rows in (*BATCH_SIZES, *_other_ways(asked)):
        inputs = sample(graph.model, rows, long=rows == 2, larger=rows % 7 if any_size else 0)
        arguments = zip(graph.input_names, graph.arguments(inputs.for_graph), strict=True)
        arrays = session.run(graph.output_names, {name: x.numpy() for name, x in arguments})
        found = dict(zip(graph.output_names, map(torch.tensor, arrays), strict=True))

        feed = Feed(graph.model, inputs.for_guard, fitted.needs(graph.model))
        adapter = graph.adapter or graph.correcting
        signals = Stream(None, adapter).adapted(feed) if adapter else feed.source
        expected = columns(fitted, signals)
        require(expected["judged"].all(), "its outputs are not finite on random inputs")
        if graph.adapter:
            expected["next_state"] = graph.state()
        if fitted.threshold:  # a score that rounds differently may cross a calibration score
            expected["p_value"], expected["unknown"] = fitted.threshold(found["score"], signals)
        for name, values in found.items():
            scale = fitted.threshold.scores if name == "score" and fitted.threshold else None
            require(
                _agree(
                    values, expected[name], scale, INT8_TOLERANCE if graph.model.int8 else TOLERANCE
                ),
                f"ONNX Runtime and PyTorch disagree on `{name}` for a batch of {rows}",
            )


def _other_ways(asked: list[Question]) -> list[int]:
    """The least size of batch for each way through the model's code that is not checked anyway."""
    sizes = (*range(_LARGEST_BATCH, 0, -1), *BATCH_SIZES)
    least = {answers(asked, {BATCH: rows}): rows for rows in sizes}
    return sorted({*least.values()} - {*BATCH_SIZES})[:_MOST_WAYS]


def _agree(found: Tensor, expected: Tensor, scale: Tensor | None, tolerance: float) -> bool:
    """Up to rounding, which near zero is measured by the spread of `scale`."""
    if found.shape != expected.shape:
        return False
    found, expected = found.double(), expected.double()
    floor = float(expected.abs().mean() if scale is None else scale.std())
    return torch.allclose(found, expected, rtol=tolerance, atol=tolerance * floor)
