"""Noticing that the user has changed the weights that our copy of the model shares."""

import math
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.errors import require
from shiftguard.models.copies import fingerprint

_SAMPLE = 64  # values of each tensor, at least


class WeightWatch:
    """A tensor counts its in-place edits, but not those through `.data` or by a fused optimiser.
    So every call also compares a sample of each tensor, and saving compares all of it."""

    sampled: list[Tensor]

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module, "digest": None})
        self.sampled = self._sample()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("module", "digest", "sampled")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module: nn.Module = state["module"]
        self.digest: str | None = state["digest"]
        self.sampled = state.get("sampled", [])
        self._original: _Original | None = None
        self._tensors = _weights(self.module)
        self._edits = self._count_edits()
        self._views: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in filter(_is_dense, self._tensors):
            self._views[tensor.device, tensor.dtype].append(_spread_view(tensor.detach()))

    def follow(self, model: object) -> None:
        """Watches the user's own module too, where they have passed one."""
        if isinstance(model, nn.Module):
            self._original = _Original(model)

    def seal(self) -> None:
        """Takes the digest, which costs a pass over all weights, before anything is fitted."""
        self.digest = self.digest or fingerprint(self.module)

    def require_unchanged(self, exactly: bool, sample: bool = True) -> None:
        require(
            self._count_edits() == self._edits
            and (not sample or all(map(torch.equal, self._sample(), self.sampled)))
            and not (self._original and self._original.has_other_weights())
            and not (exactly and self.digest and self.digest != fingerprint(self.module)),
            "The model's weights changed after shiftguard wrapped it. Wrap it, and fit, again.",
        )

    def _count_edits(self) -> int:
        return sum(tensor._version for tensor in self._tensors)

    def _sample(self) -> list[Tensor]:
        """As bytes, in which a NaN equals itself."""
        return [torch.cat(views).view(torch.uint8) for views in self._views.values()]


class _Original:
    """A tensor or layer that is put in another's place leaves our copy with the old one."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)  # which may hold the only weights in full precision
        self.addresses, self.digest = _addresses(module), fingerprint(module)

    def has_other_weights(self) -> bool:
        module = self.module()
        if module is None or (addresses := _addresses(module)) == self.addresses:
            return False
        if fingerprint(module) != self.digest:
            return True
        self.addresses = addresses  # they have only moved, as to another device
        return False


def _weights(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _addresses(module: nn.Module) -> list[int]:
    """For every call, so it spares the names that `parameters()` makes on its way."""
    layers, seen, found = [module], {id(module)}, []
    for layer in layers:
        for x in (*layer._parameters.values(), *layer._buffers.values()):
            found.append(x.data_ptr() if x is not None and _is_dense(x) else id(x))
        for child in layer._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                layers.append(child)
    return found


def _is_dense(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return plain and type(tensor) in (Tensor, nn.Parameter) and tensor.numel() > 0


def _spread_view(tensor: Tensor) -> Tensor:
    """Values from every row and every column, so that an edit of one neuron shows."""
    tensor = torch.atleast_1d(tensor.squeeze())
    ordered = tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis]))
    width = ordered[0].numel()
    step = max(1, min(len(ordered), width, ordered.numel() // _SAMPLE))
    while math.gcd(step, width) > 1:
        step -= 1
    return ordered.reshape(-1)[::step]
