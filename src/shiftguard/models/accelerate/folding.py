"""A faster twin of a convolutional model, for passes that only read its head."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from shiftguard.core import Inputs
from shiftguard.errors import ShiftguardError
from shiftguard.models.accelerate.packed_conv import PackedConv, can_be_packed
from shiftguard.models.copies import structural_copy
from shiftguard.models.tap import Calls, Taps


def fast_twin(
    module: nn.Module,
    entry: str,
    batches: Sequence[Inputs],
    tapped: str | None,
    answer: Callable[[Inputs, Taps], Sequence[Tensor]],
) -> Taps | None:
    """The twin, if there is one that gives the model's `answer` on all of `batches`.

    The first batch is the smallest. The layer at the path `tapped` is left as it is.
    """
    paths = [path for path, x in module.named_modules() if is_foldable(x) and path != tapped]
    if len(paths) < 4 or not batches[0].are_images:
        return None
    plain, batches = Taps(module), list(map(_varied, batches))
    expected = [values for batch in batches for values in answer(batch, plain)]
    calls = plain.call(entry, batches[0], paths)[1]
    rounding = max(1e-4, 8 * torch.finfo(batches[0].main.dtype).eps)
    for pack in (True, False):
        # A model that reads a layer's weight cannot be packed, nor one with a `.view` folded.
        with suppress(ShiftguardError):
            twin = Taps(folded(module, calls, pack))
            found = (values for batch in batches for values in answer(batch, twin))
            if all(
                ours.shape == theirs.shape and (ours - theirs).norm() <= rounding * theirs.norm()
                for ours, theirs in zip(found, expected, strict=True)
            ):
                return twin
    return None


def _varied(batch: Inputs) -> Inputs:
    """The first rows may be blank or alike, and would then hide a difference."""
    pixels = batch.main
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0)).to(pixels)
    return batch.with_main(pixels + noise * 0.1 * pixels.abs().mean().clamp_min(1))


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
