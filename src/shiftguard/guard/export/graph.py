"""The guard as one function from tensors to tensors."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.adapters.base import Adapter, HeadAdapter, State
from shiftguard.core import Inputs, Signals
from shiftguard.guard.export.windows import cut
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.step import columns
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import TappedModel

OUTPUTS = ("logits", "score", "p_value", "unknown")


class Graph(nn.Module):
    """Takes the model's inputs, and then an adapter's state as one vector."""

    def __init__(
        self, model: TappedModel, fitted: Fitted, adapter: Adapter | None, example: Inputs
    ) -> None:
        super().__init__()
        model = model.fork()  # which runs its module in place
        self.network = model.module  # as a submodule, its weights keep their names
        self.model, self.fitted, self.example = model, fitted, example
        self.adapter = adapter if isinstance(adapter, HeadAdapter) else None
        texts = model.modality
        self.framing = (texts.frame, texts.pad_id) if isinstance(texts, Tokenizer) else None
        self.columns = [name for name in fitted.column_names(model) if name in OUTPUTS]
        self.input_names = [*["input"] * len(example.args), *example.kwargs]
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
        return (*inputs.args, *inputs.kwargs.values(), *([self.state()] if self.adapter else []))

    def dynamic_axes(self, any_size: bool) -> tuple[dict[int, Any] | None, ...]:
        tokens = self.example.mask is not None
        axes = {0: "batch", 1: "tokens"} if tokens else {0: "batch"}
        axes |= {2: "height", 3: "width"} if any_size else {}
        return tuple(None if name == "state" else axes for name in self.input_names)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        positional = len(self.example.args)
        kwargs = dict(zip(self.example.kwargs, tensors[positional:], strict=False))
        inputs = Inputs(tensors[:positional], kwargs)
        usable, states = _usable(inputs), []
        if self.framing:
            inputs = cut(inputs, *self.framing)
        if inputs.mask is not None and type(self.network).__name__.startswith("XLNet"):
            # It takes `1.0 - mask`, which the exporter cannot convert for integers.
            inputs = replace(
                inputs, kwargs={**inputs.kwargs, "attention_mask": inputs.mask.float()}
            )
        signals = self.model(inputs, self.fitted.needs(self.model))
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
    return inputs.main.flatten(1).float().sum(1).isfinite()
