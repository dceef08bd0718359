"""Models that are random in eval mode, whose p-values would change from call to call."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shiftguard.core import Signals
from shiftguard.errors import require
from shiftguard.models.tracing import alike

_TRIES = 12  # a coin that is tossed once in each pass may fall alike for a while


def switch_off_masking(module: nn.Module) -> None:
    """ViT-MAE hides and shuffles patches in eval mode too. `module` must be our own copy."""
    for layer in module.modules():
        if type(layer).__name__ == "ViTMAEEmbeddings":
            embeddings: Any = layer
            embeddings.config.mask_ratio = 0.0
            embeddings.random_masking = partial(_in_order, embeddings)


def _in_order(embeddings: Any, sequence: Tensor, noise: Tensor | None = None) -> Any:
    rows, patches, _ = sequence.shape
    order = torch.arange(patches, device=sequence.device).expand(rows, -1)
    return type(embeddings).random_masking(embeddings, sequence, order)


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Puts back the global generators of PyTorch, NumPy and Python."""
    python, numpy = random.getstate(), np.random.get_state()
    on_device = torch.accelerator.current_accelerator() == torch.device(device.type)
    try:
        with torch.random.fork_rng(
            [device] * on_device, device_type=device.type if on_device else "cpu"
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def require_repeatable(
    answer: Callable[[], Signals], first: Signals, dtype: torch.dtype, device: torch.device
) -> None:
    """Refuses a model whose `answer` differs from its `first` by more than rounding."""
    states, expected = _states(device), _finite(first)
    for _ in range(_TRIES):
        require(
            alike(_finite(answer()), expected, dtype),
            "The model is random in eval mode: it answers the same input differently each time, "
            "as with dropout that is always on, random masking or sampling. No threshold would "
            "hold for it. Switch that off, for example with F.dropout(x, training=self.training).",
        )
        if _states(device) == states:
            return


def _finite(signals: Signals) -> Signals:
    return signals.map(lambda column: column.nan_to_num(0, 0, 0))


def _states(device: torch.device) -> str:
    states = [torch.get_rng_state()]
    if torch.accelerator.current_accelerator() == torch.device(device.type):
        states.append(torch.get_device_module(device).get_rng_state(device))
    numpy: Any = np.random.get_state()
    return repr((random.getstate(), numpy[1].tolist(), numpy[2:], [x.tolist() for x in states]))
