"""Where a model's logits and last features are, and how they are read."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shiftguard.core import Head, widen
from shiftguard.core.head import Task
from shiftguard.models.dual_encoder import ConceptLayer
from shiftguard.models.tap import Call
from shiftguard.models.tracing import rounding_of
from shiftguard.parts import Part

Keys = tuple[str | int, ...]  # the way to one tensor in what a model returns

# What a model may apply to its logits.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda logits: logits,
    "log-softmax": partial(torch.log_softmax, dim=1),
    "softmax": partial(torch.softmax, dim=1),
    "sigmoid": torch.sigmoid,
}
_MASKED = -1e4  # stands for a logit of −∞, which no statistic could take


class HeadSite(Part, tag="head-site"):
    """Where the head is, and how its output becomes the model's.

    A linear head is the layer at `path`. With any other head, the logits are read from the model's
    output, and the layer at `path` only shows the last features.
    """

    path: str
    activation: str = "none"
    scale: float = 1.0  # a temperature, as a factor
    per_token: bool = False  # the head sees every token, and the model returns one of them
    offset: Tensor | None = None  # [classes]: added after the scale, such as a prior
    keys: Keys | None = None  # None is `main_output`

    # For a head that is not linear.
    outputs: int | None = None  # for each row
    side: Literal["input", "output", "logits"] = "input"  # of the layer, that has the features
    axis: int | None = None  # of the features, where the other axes are averaged

    @property
    def is_linear(self) -> bool:
        return self.outputs is None

    @property
    def is_normalised(self) -> bool:
        """Whether only probabilities are known, so that the logits' log-sum-exp is always 0."""
        return not self.is_linear and "softmax" in self.activation

    def result(self, output: Any) -> Any:
        """The part of the model's output that holds its answer."""
        if self.keys is None:
            return main_output(output)
        for key in self.keys:
            indexed = isinstance(output, Mapping) or isinstance(key, int)
            output = output[key] if indexed else getattr(output, str(key))
        return output

    def read(
        self, call: Call, output: Any, rows: int, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The features and the logits of each row. A `.squeeze()` may have taken the rows' axis."""
        if not self.is_linear:
            logits = self._as_logits(widen(self.result(output).reshape(rows, -1)))
            tapped = logits if self.side == "logits" else widen(getattr(call, self.side))
            return self._pooled(tapped, mask).reshape(rows, -1), logits
        features, logits = self.read_layer(call, output, rows)
        if self.keys is None:
            return features, logits
        # An `if` after the head may treat these rows otherwise than those that it was found on.
        result = self.result(output)
        own = widen(result.reshape(rows, -1))
        if self.activation == "none":
            return features, self._as_logits(own)
        gap = (self.as_output(logits) - own).abs().amax(1, keepdim=True)
        size = own.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).clamp_min(1)
        differs = gap > size * rounding_of(result.dtype)
        return features, torch.where(differs, self._as_logits(own), logits)

    def read_layer(self, call: Call, output: Any, rows: int) -> tuple[Tensor, Tensor]:
        """As `read`, but the logits are those that a linear head alone gives."""
        features, logits = call
        if self.per_token:
            result = self.result(output).reshape(rows, 1, -1)
            position = (logits - result).abs().sum(2).argmin(1)
            every = torch.arange(logits.shape[0], device=logits.device)
            features, logits = features[every, position], logits[every, position]
        features, logits = widen(features.reshape(rows, -1)), widen(logits.reshape(rows, -1))
        logits = logits if self.scale == 1 else logits * self.scale
        return features, logits if self.offset is None else logits + self.offset

    def task(self, declared: Task | None, outputs: int) -> Task:
        several = self.activation == "sigmoid" and outputs > 1
        task = declared or "classification"
        return "multi-label" if several and task == "classification" else task

    def head(self, layer: Any, declared: Task | None) -> Head:
        """The weights of a linear head, from the layer at `path`."""
        weight = widen(layer.weight.detach().flatten(1))
        bias = weight.new_zeros(len(weight)) if layer.bias is None else widen(layer.bias.detach())
        if self.scale != 1:
            weight, bias = weight * self.scale, bias * self.scale
        if self.offset is not None:
            bias = bias + self.offset
        task = self.task(declared, len(weight))
        if len(weight) == 1 and task == "classification":  # one logit z is read as [0, z]
            weight, bias = (torch.cat([torch.zeros_like(x), x]) for x in (weight, bias))
        if isinstance(layer, ConceptLayer):
            return replace(layer.concepts(), task=task)
        return Head(weight, bias, layer.bias is not None or self.offset is not None, task)

    def as_output(self, logits: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](logits)

    def _as_logits(self, result: Tensor) -> Tensor:
        least = torch.finfo(torch.float32).tiny
        if self.activation == "softmax":
            return result.clamp_min(least).log()
        if self.activation == "sigmoid":
            return result.clamp_min(least).log() - (1 - result).clamp_min(2**-25).log()
        return torch.where(result == -torch.inf, _MASKED, result)

    def _pooled(self, values: Tensor, mask: Tensor | None) -> Tensor:
        if self.axis is None:
            return values
        positions = values.movedim(self.axis, -1).flatten(1, -2)
        if mask is None or mask.shape != positions.shape[:2]:
            return positions.mean(1)
        real = mask[..., None].to(positions)
        return (positions * real).sum(1) / real.sum(1)


def could_be_head(layer: nn.Module) -> bool:
    pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1
    return pointwise or isinstance(layer, nn.Linear)


def main_output(output: Any) -> Any:
    """The logits, or else the first item, of whatever a model returns."""
    if isinstance(output, Mapping) and output:
        return main_output(output["logits"] if "logits" in output else next(iter(output.values())))
    if isinstance(output, tuple | list) and output and not hasattr(output, "logits"):
        return main_output(output[0])
    return getattr(output, "logits", output)


def states_in(output: Any) -> Any:
    """What a layer returns for each position."""
    return main_output(getattr(output, "last_hidden_state", output))


def tensors_in(output: Any, keys: Keys = ()) -> dict[Keys, Tensor]:
    """Every tensor that a model returns, in order."""
    items: Any
    if isinstance(output, Tensor):
        return {keys: output}
    if isinstance(output, Mapping):
        items = output.items()
    elif isinstance(output, tuple | list):
        items = zip(getattr(output, "_fields", range(len(output))), output, strict=True)
    elif is_dataclass(output):
        items = ((field.name, getattr(output, field.name)) for field in fields(output))
    else:
        items = getattr(output, "__dict__", {}).items()
        items = [(name, value) for name, value in items if isinstance(value, Tensor)]
    return {way: x for key, item in items for way, x in tensors_in(item, (*keys, key)).items()}
