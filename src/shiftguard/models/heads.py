"""Finding the head, by tracing which linear layer produces the model's output."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.core import Head, Inputs, widen
from shiftguard.core.head import Task
from shiftguard.errors import require
from shiftguard.models.tap import Call, Calls, Taps, submodule
from shiftguard.parts import Part

# What a model may apply after its head.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda logits: logits,
    "log-softmax": partial(torch.log_softmax, dim=1),
    "softmax": partial(torch.softmax, dim=1),
    "sigmoid": torch.sigmoid,
}


class HeadSite(Part, tag="head-site"):
    """Where the head is, and how its output becomes the model's."""

    path: str
    activation: str = "none"
    scale: float = 1.0  # a temperature, as a factor
    per_token: bool = False  # the head sees every token, and the model returns one of them

    def read(self, call: Call, output: Any) -> tuple[Tensor, Tensor]:
        """The features and the logits of each row."""
        features, logits = call
        if self.per_token:
            position = (logits - main_output(output)[:, None]).abs().sum(2).argmin(1)
            rows = torch.arange(logits.shape[0], device=logits.device)
            features, logits = features[rows, position], logits[rows, position]
        features, logits = widen(features.flatten(1)), widen(logits.flatten(1))
        return features, logits if self.scale == 1 else logits * self.scale

    def head(self, module: nn.Module, task: Task) -> Head:
        layer: Any = module.get_submodule(self.path)
        weight = widen(layer.weight.detach().flatten(1))
        bias = weight.new_zeros(len(weight)) if layer.bias is None else widen(layer.bias.detach())
        if self.scale != 1:
            weight, bias = weight * self.scale, bias * self.scale
        if len(weight) == 1 and task == "classification":  # one logit z is read as [0, z]
            weight, bias = (torch.cat([torch.zeros_like(x), x]) for x in (weight, bias))
        elif self.activation == "sigmoid" and task == "classification":
            task = "multi-label"
        return Head(weight, bias, layer.bias is not None, task)

    def as_output(self, logits: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation](logits)


def could_be_head(layer: nn.Module) -> bool:
    pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.groups == 1
    return pointwise or isinstance(layer, nn.Linear)


def main_output(output: Any) -> Any:
    """The logits, or else the first item, of whatever a model returns."""
    if isinstance(output, Mapping) and output:
        return main_output(output["logits"] if "logits" in output else next(iter(output.values())))
    if isinstance(output, tuple | list) and output:
        return main_output(output[0])
    return getattr(output, "logits", output)


def find_head(
    module: nn.Module, entry: str, example: Inputs, path: str | None, required: bool
) -> HeadSite | None:
    """`path` is the user's choice. A head is `required` of a model that says it has one."""
    paths = [path for path, layer in module.named_modules() if could_be_head(layer)]
    if path is not None:
        kind = type(submodule(module, path)).__name__
        require(path in paths, f"head={path!r} is a {kind}. Name a Linear layer.")
    output, calls = Taps(module).call(entry, example, paths if path is None else [path])
    site = _matching_site(calls, output)
    if path is not None:
        require(calls, f"head={path!r} is never called. Name the layer that is.")
        return site or HeadSite(path)
    require(
        site or not required,
        "No single linear layer produces this model's logits. Name the one to use with "
        f"head= (--head); the last ones are {list(calls)[-3:]}.",
    )
    return site


def _matching_site(calls: Calls, output: Any) -> HeadSite | None:
    result = main_output(output)
    if not isinstance(result, Tensor) or result.ndim == 0:
        return None
    tolerance = 4 * torch.finfo(result.dtype).eps if result.is_floating_point() else 0
    result = result.reshape(len(result), -1).double()
    largest = float(result.nan_to_num(0, 0, 0).abs().max())
    for path, layer_calls in reversed(calls.items()):
        call = layer_calls[-1]
        for site in _candidates(path, call.output, result):
            ours = site.as_output(site.read(call, output)[1].double())
            if torch.allclose(
                ours, result, rtol=tolerance, atol=tolerance * largest, equal_nan=True
            ):
                return site
    return None


def _candidates(path: str, produced: Tensor, result: Tensor) -> list[HeadSite]:
    if produced.ndim == 3 and produced.shape[::2] == result.shape:
        return [HeadSite(path, per_token=True)]
    if produced.shape[:2] != result.shape or produced.numel() != result.numel():
        return []
    sites = [HeadSite(path, activation) for activation in _ACTIVATIONS]
    logits = produced.flatten(1).double()
    scale = float((logits * result).sum() / logits.square().sum())
    # A lone number is a multiple of any other.
    return [*sites, HeadSite(path, scale=scale)] if scale > 0 and result.numel() > 1 else sites
