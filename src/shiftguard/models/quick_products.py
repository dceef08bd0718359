"""A model's linear layers, on the quickest matrix product."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from shiftguard.core.stats import products

_LEAST_SHARE, _LEAST_WEIGHTS = 0.5, 2**20


def pays(module: nn.Module) -> bool:
    """The mode costs a little for every operator of the pass."""
    linear, convolving = (
        sum(
            x.numel()
            for layer in module.modules()
            if isinstance(layer, kind)
            for x in layer.parameters()
        )
        for kind in (nn.Linear, nn.Conv2d)
    )
    return products.IS_QUICKER and linear > max(_LEAST_WEIGHTS, _LEAST_SHARE * convolving)


class QuickProducts(TorchFunctionMode):
    """It holds for one thread, and changes no module."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (
            products.linear(*args)
            if func is F.linear and not kwargs
            else func(*args, **kwargs or {})
        )
