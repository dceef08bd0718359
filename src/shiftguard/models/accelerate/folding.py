"""A faster twin of a convolutional model, for passes that only read its head."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shiftguard.errors import ShiftguardError
from shiftguard.models.copies import structural_copy
from shiftguard.models.tap import Calls, Taps


def foldable_layers(module: nn.Module) -> list[str]:
    """Their paths, or none if they are too few for a twin to pay."""
    paths = [path for path, layer in module.named_modules() if is_foldable(layer)]
    return paths if len(paths) >= 4 else []


Folds = Mapping[str, str | None]  # for each convolution, the BatchNorm that is merged into it


class Twin(Taps):
    """Channels-last, with BatchNorm layers merged into the convolutions that feed them."""

    def __init__(self, module: nn.Module, folds: Folds, in_place: bool = False):
        super().__init__(module, in_place)
        self.folds = folds

    def __reduce__(self) -> Any:
        return Twin, (self.module, self.folds, self.in_place)

    def changed(self, module: nn.Module, paths: Collection[str]) -> Iterator["Twin | None"]:
        """Builds the twin of `module`, which differs from this one's model in those layers alone.
        It pauses after each layer, and yields the twin last."""
        twin, merged = structural_copy(self.module), set(self.folds.values())
        for path in set(paths) - merged - set(self.folds):
            twin.set_submodule(path, structural_copy(module.get_submodule(path)))
        for path, norm in self.folds.items():
            if path in paths or norm in paths:
                yield None
                _fold(module, twin, {path: norm})
        yield Twin(twin, self.folds, in_place=True)


def fast_twin(module: nn.Module, calls: Calls, agrees: Callable[[Taps], bool]) -> Twin | None:
    """The twin, if there is one that `agrees` with the model. Only layers in `calls` are folded.

    Outputs must be compared, since a convolution's result may be used elsewhere too.
    """
    twin, folds = structural_copy(module), _folds(module, calls)
    _fold(module, twin, folds)
    with suppress(ShiftguardError):  # a model with a `.view` cannot be channels-last
        if agrees(found := Twin(twin, folds)):
            return found
    return None


def is_foldable(layer: nn.Module) -> bool:
    """Subclasses, such as those with an activation inside, compute something else."""
    if type(layer) is nn.BatchNorm2d:
        return layer.running_var is not None
    return type(layer) is nn.Conv2d and not nn.utils.parametrize.is_parametrized(layer)


def _folds(module: nn.Module, calls: Calls) -> Folds:
    layers = dict(module.named_modules())
    folds: dict[str, str | None] = {k: None for k, x in layers.items() if isinstance(x, nn.Conv2d)}
    order = [(path, seen[0]) for path, seen in calls.items() if len(seen) == 1]
    for (path, call), (after, next_call) in pairwise(order):
        meet = path in folds and isinstance(layers[after], nn.BatchNorm2d)
        if meet and is_foldable(layers[path]) and torch.equal(call.output, next_call.input):
            folds[path] = after
    return folds


def _fold(module: nn.Module, twin: nn.Module, folds: Folds) -> None:
    for path, norm_path in folds.items():
        conv: Any = structural_copy(module.get_submodule(path))
        if norm_path:
            norm: Any = module.get_submodule(norm_path)
            statistics = (norm.running_mean, norm.running_var, norm.eps)
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight, conv.bias, *statistics, norm.weight, norm.bias
            )
            twin.set_submodule(norm_path, nn.Identity())
        if isinstance(conv.weight, nn.Parameter):
            conv.weight.data = conv.weight.contiguous(memory_format=torch.channels_last)
        twin.set_submodule(path, conv)
