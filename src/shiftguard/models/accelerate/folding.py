"""A faster twin of a convolutional model, for passes that only read its head."""

from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shiftguard.core import Inputs
from shiftguard.errors import ShiftguardError
from shiftguard.models.accelerate.packed_conv import PackedConv, can_be_packed
from shiftguard.models.copies import structural_copy
from shiftguard.models.heads import main_output
from shiftguard.models.tap import Calls, Taps


def fast_twin(module: nn.Module, entry: str, example: Inputs, head: str | None) -> Taps | None:
    """The twin, if there is one that feeds the head (or else answers) as the model does."""
    paths = [path for path, layer in module.named_modules() if is_foldable(layer) and path != head]
    if len(paths) < 4 or not example.are_images:
        return None
    example = example.entries(slice(1))

    def features(taps: Taps) -> Tensor:
        output, calls = taps.call(entry, example, [] if head is None else [head])
        values: Tensor = main_output(output) if head is None else calls[head][-1].input
        return values.float()

    plain = Taps(module)
    expected, calls = features(plain), plain.call(entry, example, paths)[1]
    rounding = max(1e-4, 8 * torch.finfo(example.main.dtype).eps)
    for pack in (True, False):
        # A model that reads a layer's weight cannot be packed, nor one with a `.view` folded.
        with suppress(ShiftguardError, AttributeError):
            twin = Taps(folded(module, calls, pack))
            if (features(twin) - expected).norm() <= rounding * expected.norm():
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
