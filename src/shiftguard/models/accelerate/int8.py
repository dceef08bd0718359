"""A model in 8-bit integers, as a graph that is saved with the guard."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shiftguard.core import Inputs
from shiftguard.errors import UnsoundError, require
from shiftguard.models.accelerate import passes
from shiftguard.models.accelerate.engine import Engine
from shiftguard.models.runner import Need, Run, Runner
from shiftguard.parts import HostPart

DOMAIN = "shiftguard"  # of the operator that holds the graph's place in an export
IN_FLOAT32 = 'Leave out precision="int8", or choose a method that only reads one forward pass.'


class Agreement(HostPart, tag="int8-agreement"):
    """Of int8 with float32, on held-out rows that did not set its ranges.

    Attributes:
        rows: How many were compared.
        labels: The share with the same label, for a classifier.
        loss: The accuracy that is lost, by the float32 model's own probabilities.
        error: The features' error, as a share of their spread between rows.
    """

    rows: int
    labels: float | None
    loss: float | None
    error: float

    def __str__(self) -> str:
        labels = "" if self.labels is None else f"{self.labels:.1%} of the labels agree, and "
        return (
            f"on {self.rows} rows, {labels}the features differ by {self.error:.0%} of their spread"
        )


class Int8(HostPart, tag="int8"):
    graph: bytes
    layout: str  # of the inputs
    layers: list[str]  # that it shows
    agreement: Agreement | None = None
    limits: tuple[float, float] | None = None  # of the inputs, where the graph has fixed ranges

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.graph, {})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "engine"}

    def run(self, model: Runner, inputs: Inputs, needs: Collection[Need]) -> Run:
        shows = passes.layer_names(needs) <= set(self.layers)
        if inputs.keep_output or not (shows and all(need.portable for need in needs)):
            raise UnsoundError(f"This needs the model itself, and not its int8 graph. {IN_FLOAT32}")
        require(
            passes.layout(inputs) == self.layout,
            "A model in int8 takes only the shape and type that it was fitted on, and not "
            f"{tuple(inputs.main.shape[1:])}. Resize the inputs, or fit without int8.",
        )
        found = self._placeholder(inputs) if torch.compiler.is_exporting() else None
        return passes.as_run(model, inputs, needs, found or self.engine(passes.tensors_of(inputs)))

    def beyond(self, inputs: Inputs) -> Tensor:
        """The rows that the graph would clip, and so make look normal."""
        assert self.limits is not None
        values = inputs.main.flatten(1)
        return (values.amin(1) < self.limits[0]) | (values.amax(1) > self.limits[1])

    def _placeholder(self, inputs: Inputs) -> passes.Shown:
        sizes = dict(zip((passes.BATCH, passes.TOKENS), inputs.main.shape, strict=False))
        outputs = self.engine.session.get_outputs()
        found = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::{self.operator}",
            passes.tensors_of(inputs),
            dtypes=[torch.float32] * len(outputs),
            shapes=[[sizes.get(size, size) for size in x.shape] for x in outputs],
            version=1,
        )
        if self.limits:  # a file has no float32 model to turn to, so these rows are unknown
            gaps = torch.where(self.beyond(inputs), torch.nan, 0)
            found = [x + gaps.view(-1, *[1] * (x.ndim - 1)) for x in found]
        return dict(zip(self.engine.outputs, found, strict=True))

    @property
    def operator(self) -> str:
        """A second encoder's graph has another."""
        return f"Int8_{hash(self.graph) % 2**32}"
