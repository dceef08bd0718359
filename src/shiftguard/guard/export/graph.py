"""The guard as one function from tensors to tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.adapters._shared.remedy import CorrectingAdapter
from shiftguard.adapters.base import Adapter, Feed, HeadAdapter, State
from shiftguard.core import Inputs, Signals
from shiftguard.guard.export.samples import keeps_size
from shiftguard.guard.export.windows import cut
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.step import columns
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import TappedModel

OUTPUTS = ("logits", "score", "p_value", "unknown", "heatmap")


@dataclass(frozen=True)
class Port:
    """The graph's inputs for one model."""

    model: TappedModel
    example: Inputs
    prefix: str = ""

    @property
    def names(self) -> list[str]:
        names = (*["input"] * len(self.example.args), *self.example.kwargs)
        tiles = ["tiles"] * (self.example.tiles is not None)
        return [self.prefix + name for name in (*names, *tiles)]

    def axes(self, any_size: bool) -> dict[int, str]:
        axes = {} if self.example.mask is None else {1: "tokens"}
        axes |= {2: "height", 3: "width"} if any_size and keeps_size(self.model) else {}
        return {0: "batch"} | {axis: self.prefix + name for axis, name in axes.items()}

    def read(self, tensors: Sequence[Tensor]) -> tuple[Inputs, Tensor]:
        """The model's inputs, from the first of `tensors`, and which rows are usable."""
        positional, texts = len(self.example.args), self.model.modality
        kwargs = dict(zip(self.example.kwargs, tensors[positional:], strict=False))
        tiles = None if self.example.tiles is None else tensors[positional + len(kwargs)]
        inputs = Inputs(tuple(tensors[:positional]), kwargs, tiles=tiles)
        usable = _usable(inputs)
        if isinstance(texts, Tokenizer):
            inputs = cut(inputs, texts)
        if inputs.mask is not None and type(self.model.module).__name__.startswith("XLNet"):
            # It takes `1.0 - mask`, which the exporter cannot convert for integers.
            inputs = replace(
                inputs, kwargs={**inputs.kwargs, "attention_mask": inputs.mask.float()}
            )
        return inputs, usable


class Graph(nn.Module):
    """Takes the model's inputs, a second encoder's, and then an adapter's state as one vector."""

    def __init__(
        self, model: TappedModel, fitted: Fitted, adapter: Adapter | None, example: Inputs
    ) -> None:
        super().__init__()
        model = model.in_place()
        self.network = model.module  # as a submodule, its weights keep their names
        self.model, self.fitted, self.example = model, fitted, example
        self.adapter = adapter if isinstance(adapter, HeadAdapter) else None
        self.ports = [Port(model, example)]
        if model.encoder:
            model.encoder = model.encoder.in_place()
            self.encoder = model.encoder.module
            if example.encoder is not None:
                self.ports.append(Port(model.encoder, example.encoder, "encoder_"))
        self.correcting = adapter if isinstance(adapter, CorrectingAdapter) else None
        if adapter:
            adapter.bind(model)
        if self.correcting and self.correcting.final:
            self.correcting.frozen = True
            self.corrected = self.correcting.network.tied(self.correcting.final)
        self.columns = [name for name in fitted.column_names(model) if name in OUTPUTS]
        self.input_names = [name for port in self.ports for name in port.names]
        self.output_names = list(self.columns)
        if self.adapter:
            self.input_names.append("state")
            self.output_names.append("next_state")
        self.training = False

    def state(self) -> Tensor:
        """The adapter's present state."""
        assert self.adapter is not None
        return _packed(self.adapter.state or self.adapter.initial_state())

    def arguments(self, inputs: Inputs | None = None) -> tuple[Tensor, ...]:
        inputs = self.example if inputs is None else inputs
        both = [inputs] if inputs.encoder is None else [inputs, inputs.encoder]
        tensors = (tensor for x in both for tensor in (*x.args, *x.kwargs.values(), x.tiles))
        return (*(x for x in tensors if x is not None), *([self.state()] if self.adapter else []))

    def dynamic_axes(self, any_size: bool) -> tuple[dict[int, Any] | None, ...]:
        axes = (port.axes(any_size) for port in self.ports for _ in port.names)
        return (*axes, *([None] if self.adapter else []))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        (inputs, usable), states = self.ports[0].read(tensors), []
        for port in self.ports[1:]:
            theirs, readable = port.read(tensors[len(self.ports[0].names) :])
            inputs, usable = replace(inputs, encoder=theirs), usable & readable
        feed = Feed(self.model, inputs, self.fitted.needs(self.model))
        signals = self.correcting.traced(feed) if self.correcting else feed.source
        if self.adapter:
            signals, state = self._adapted(signals, tensors[-1], usable & signals.finite())
            states.append(state)
        found = columns(self.fitted, signals, usable)
        return (*(found[name] for name in self.columns), *states)

    def _adapted(self, signals: Signals, packed: Tensor, rows: Tensor) -> tuple[Signals, Tensor]:
        assert self.adapter is not None
        layout = dict(sorted(self.adapter.initial_state().items()))
        values = packed.split([x.numel() for x in layout.values()])
        state = {name: x.view_as(layout[name]) for name, x in zip(layout, values, strict=True)}
        state, adapted = self.adapter.step(state, signals, rows)
        return replace(adapted, extras=signals.extras), _packed(state)


def _packed(state: State) -> Tensor:
    return torch.cat([state[name].flatten() for name in sorted(state)])


def _usable(inputs: Inputs) -> Tensor:
    """Inputs are looked at too, since a runtime's ReLU or pooling may turn a NaN into a number."""
    if inputs.mask is not None and not inputs.main.is_floating_point():
        return inputs.mask.sum(1) > 0
    total = inputs.main.flatten(1).float().sum(1)
    return (total if inputs.tiles is None else total + inputs.tiles.flatten(1).sum(1)).isfinite()
