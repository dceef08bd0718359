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
    linear = sum(
        x.in_features * x.out_features for x in module.modules() if isinstance(x, nn.Linear)
    )
    total = sum(
        x.numel() for x in module.modules() if isinstance(x, nn.Conv2d) for x in x.parameters()
    )
    return products.IS_QUICKER and linear > max(_LEAST_WEIGHTS, _LEAST_SHARE * total)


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
