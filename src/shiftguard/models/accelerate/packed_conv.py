"""Convolutions whose weights are laid out for oneDNN once, and not again in every call."""

from typing import Any

import torch
from torch import Tensor, nn


def can_be_packed(layer: nn.Conv2d) -> bool:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    weight = layer.weight
    return (
        torch.backends.mkldnn.is_available()
        and weight.is_cpu
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and (
            weight.dtype == torch.float32
            or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
        )
    )


class PackedConv(nn.Module):
    """For inference only. The layout suits inputs of `shape`, and works for any."""

    def __init__(self, layer: nn.Conv2d, shape: torch.Size) -> None:
        super().__init__()
        self.geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self.bias, self.shape = layer.bias, list(shape)
        self.packed = self._pack(layer.weight.detach())

    def _pack(self, weight: Tensor) -> Tensor:
        reorder = torch.ops.mkldnn._reorder_convolution_weight
        packed: Tensor = reorder(weight, *self.geometry, self.shape)
        return packed

    def forward(self, input: Tensor) -> Tensor:
        convolve = torch.ops.mkldnn._convolution_pointwise
        output: Tensor = convolve(input, self.packed, self.bias, *self.geometry, "none", [], "")
        return output

    def __deepcopy__(self, memo: Any) -> "PackedConv":
        return self  # it has no state, and is never tapped

    def __getstate__(self) -> dict[str, Any]:
        """A packed tensor can be neither copied nor pickled."""
        return vars(self) | {"packed": self.packed.to_dense()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.packed = self._pack(self.packed)
