"""The guard as one function from tensors to tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.adapters.base import HeadAdapter, State
from shiftguard.export.windows import Windows
from shiftguard.models import Inputs, TappedModel
from shiftguard.models.text import Tokenizer
from shiftguard.pipeline import Pipeline
from shiftguard.signals import Signals

# What a row that cannot be judged shows, as in a `Verdict`.
OUTPUTS = {"logits": torch.nan, "score": torch.inf, "p_value": 0.0, "unknown": True}


class Graph(nn.Module):
    """Takes the model's inputs, and then an adapter's state as one vector."""

    def __init__(self, model: TappedModel, pipeline: Pipeline, example: Inputs) -> None:
        super().__init__()
        self.network = model.module  # as a submodule, its weights keep their names
        self.model, self.pipeline, self.example = model, pipeline, example
        tokenizer = model.preprocess
        self.windows = Windows.of(tokenizer) if isinstance(tokenizer, Tokenizer) else None
        self.columns = [name for name in pipeline.column_names(model) if name in OUTPUTS]
        self.input_names = [*["input"] * len(example.args), *example.kwargs]
        self.output_names = list(self.columns)
        if self.adapter:
            self.input_names.append("state")
            self.output_names.append("next_state")
        self.training = False

    @property
    def adapter(self) -> HeadAdapter | None:
        adapter = self.pipeline.adapter
        return adapter if isinstance(adapter, HeadAdapter) else None

    def state(self) -> Tensor:
        """The adapter's present state."""
        assert self.adapter is not None
        return _packed(self.adapter.state or self.adapter.initial_state())

    def arguments(self, inputs: Inputs | None = None) -> tuple[Tensor, ...]:
        inputs = self.example if inputs is None else inputs
        return (*inputs.args, *inputs.kwargs.values(), *([self.state()] if self.adapter else []))

    def dynamic_axes(self) -> tuple[dict[int, Any] | None, ...]:
        tokens = self.example.mask is not None
        axes = {0: "batch", 1: "tokens"} if tokens else {0: "batch"}
        return tuple(None if name == "state" else axes for name in self.input_names)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        positional = len(self.example.args)
        kwargs = dict(zip(self.example.kwargs, tensors[positional:], strict=False))
        inputs = Inputs(tensors[:positional], kwargs)
        signals, usable, states = self._signals(inputs), _usable(inputs), []
        if self.adapter:
            signals, state = self._adapted(signals, tensors[-1], usable & signals.finite())
            states.append(state)
        columns = self.pipeline.columns(signals)
        usable = usable & columns["finite"]
        return (*(_or_unjudged(name, columns[name], usable) for name in self.columns), *states)

    def _signals(self, inputs: Inputs) -> Signals:
        needs = self.pipeline.needs(self.model)
        if self.windows is None:
            return self.model.gather(inputs, needs)
        windows = self.windows.cut(inputs)
        return self.windows.merge(self.model.gather(windows, needs), windows, inputs.main.shape[0])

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
    return inputs.main.flatten(1).float().sum(1).isfinite()


def _or_unjudged(name: str, column: Tensor, usable: Tensor) -> Tensor:
    if column.dtype == torch.bool:  # ONNX Runtime has no Where for booleans
        return column | ~usable
    return torch.where(usable[:, None] if column.ndim == 2 else usable, column, OUTPUTS[name])
