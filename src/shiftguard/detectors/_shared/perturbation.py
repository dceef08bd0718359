"""Nudging the input along a gradient, and running the model again."""

from collections.abc import Callable

import torch
from torch import Tensor

from shiftguard.core import Signals
from shiftguard.errors import UnsoundError
from shiftguard.models import Run


def require_continuous(inputs_are: bool, method: str) -> None:
    if not inputs_are:
        raise UnsoundError(f"{method} perturbs its inputs, and token ids cannot be. Choose auto.")


def input_gradient(run: Run, objective: Callable[[Tensor], Tensor], method: str) -> Tensor:
    """The gradient of each row's top `objective(logits)`."""
    require_continuous(run.inputs.main.is_floating_point(), method)
    with torch.enable_grad():
        values = run.inputs.main.detach().requires_grad_()
        logits = run.model.run(run.inputs.with_main(values)).signals.z
        top = objective(logits).gather(1, logits.argmax(1, keepdim=True))
        return torch.autograd.grad(top.sum(), values)[0]


def signals_after(run: Run, step: Tensor) -> Signals:
    return run.model.run(run.inputs.with_main(run.inputs.main + step)).signals
