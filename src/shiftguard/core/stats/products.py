"""Matrix products through oneDNN on AMD processors, where MKL leaves half the vector units idle."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

IS_QUICKER = (
    torch.backends.mkldnn.is_available() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
_WORTH_IT = 2**22  # multiplications; below this, the call costs more than it saves
_LEAST_ROWS = 8


def linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the quickest way."""
    quick = (
        IS_QUICKER
        and not torch.compiler.is_compiling()
        and values.numel() * len(weight) >= _WORTH_IT
        and values.numel() >= _LEAST_ROWS * weight.shape[1]
        and all(map(_is_plain, (values, weight)))
        and not (weight.requires_grad or (bias is not None and bias.requires_grad))
        and not torch.is_autocast_enabled("cpu")
        and not torch.overrides.has_torch_function((values,))  # a tracer must see `linear`
    )
    output: Tensor = (_Product.apply if quick else F.linear)(values, weight, bias)
    return output


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(values, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return _product(slope, ctx.weight.T, None), None, None


def _product(values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, so the rows are padded to a few sizes."""
    rows = values.flatten(0, -2)
    spare = -len(rows) % max(16, 2 ** len(rows).bit_length() // 16)
    padded = torch.cat([rows, rows.new_zeros(spare, rows.shape[1])]) if spare else rows
    product = F.linear(padded.to_mkldnn(), weight, bias).to_dense()
    # Detached, since autograd forbids changing a function's output in place if that is a view.
    return product[: len(rows)].reshape(*values.shape[:-1], -1).detach()
