"""A faster twin of a convolutional model, for passes that only read its head."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shiftguard.errors import ShiftguardError
from shiftguard.models.accelerate.packed_conv import PackedConv, can_be_packed
from shiftguard.models.copies import structural_copy
from shiftguard.models.tap import Calls, Taps


def foldable_layers(module: nn.Module) -> list[str]:
    """Their paths, or none if they are too few for a twin to pay."""
    paths = [path for path, layer in module.named_modules() if is_foldable(layer)]
    return paths if len(paths) >= 4 else []


def fast_twin(module: nn.Module, calls: Calls, agrees: Callable[[Taps], bool]) -> Taps | None:
    """The twin, if there is one that `agrees` with the model. Only layers in `calls` are folded."""
    for pack in (True, False):
        # A model that reads a layer's weight cannot be packed, nor one with a `.view` folded.
        with suppress(ShiftguardError):
            if agrees(twin := Taps(folded(module, calls, pack))):
                return twin
    return None


def is_foldable(layer: nn.Module) -> bool:
    """Subclasses, such as those with an activation inside, compute something else."""
    if type(layer) is nn.BatchNorm2d:
        return layer.running_var is not None
    return type(layer) is nn.Conv2d and not nn.utils.parametrize.is_parametrized(layer)


def folded(module: nn.Module, calls: Calls, pack: bool) -> nn.Module:
    """Channels-last, with each BatchNorm merged into the convolution that `calls` shows feeds it.

    The caller must compare outputs: a convolution's result may be used elsewhere too.
    """
    twin = structural_copy(module)
    order = [(path, seen[0]) for path, seen in calls.items() if len(seen) == 1]
    for (conv_path, conv_call), (norm_path, norm_call) in zip(order, order[1:], strict=False):  # noqa: RUF007
        conv, norm = twin.get_submodule(conv_path), twin.get_submodule(norm_path)
        if (
            isinstance(conv, nn.Conv2d)
            and isinstance(norm, nn.BatchNorm2d)
            and is_foldable(conv)
            and norm.running_mean is not None
            and norm.running_var is not None
            and torch.equal(conv_call.output, norm_call.input)
        ):
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight,
                conv.bias,
                norm.running_mean,
                norm.running_var,
                norm.eps,
                norm.weight,
                norm.bias,
            )
            twin.set_submodule(norm_path, nn.Identity())
    for layer in twin.modules():
        if isinstance(layer, nn.Conv2d) and isinstance(layer.weight, nn.Parameter):
            layer.weight.data = layer.weight.contiguous(memory_format=torch.channels_last)
    for path, call in order if pack else ():
        layer = twin.get_submodule(path)
        if isinstance(layer, nn.Conv2d) and call.input.ndim == 4 and can_be_packed(layer):
            twin.set_submodule(path, PackedConv(layer, call.input.shape))
    return twin
