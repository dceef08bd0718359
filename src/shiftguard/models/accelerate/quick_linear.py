"""A model's linear layers, on the quickest matrix product."""

from torch import Tensor, nn

from shiftguard.core.stats import products


def quicken(module: nn.Module) -> nn.Module:
    """Changes the class of `module`'s linear layers, so it must be our own copy."""
    for layer in module.modules():
        if products.IS_QUICKER and type(layer) is nn.Linear:
            layer.__class__ = QuickLinear
    return module


class QuickLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return products.linear(input, self.weight, self.bias)
