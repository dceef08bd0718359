"""A correction is a few small tensors. A fork of the model runs it, and can fold it in."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shiftguard.adapters._shared.spectral import Filter
from shiftguard.core import Inputs, Signals
from shiftguard.models import Need, TappedModel
from shiftguard.models.accelerate.accelerator import Accelerator
from shiftguard.models.accelerate.folding import Twin
from shiftguard.parts import Part

_LAYERS_A_ROW = 3


class Alignment(Part, tag="alignment"):
    """An affine map of one BatchNorm layer's input, as changes to weights that the model has."""

    statistics: Tensor  # [2, channels]: the mean and variance that the layer then takes
    convolution: str | None = None  # whose output channels are mixed
    mixing: Tensor | None = None  # [blocks, channels, channels]


class Correction(Part, tag="correction"):
    filter: Filter | None = None
    alignments: list[Alignment] | None = None  # of the lowest BatchNorm layers
    weights: dict[str, Tensor] | None = None  # by their names in the model

    @property
    def changes_layers(self) -> bool:
        return bool(self.alignments or self.weights)

    @property
    def is_empty(self) -> bool:
        return not (self.filter or self.changes_layers)


class Corrector:
    """The model as a function of a correction. Its rows never interact."""

    def __init__(self, model: TappedModel) -> None:
        self.source, self.fork = model, model.fork()
        self.layers: dict[str, Any] = dict(self.fork.module.named_modules())
        tracked = {x for x in self.fork.batch_norms if x.running_var is not None}
        self.norms = [path for path, layer in self.layers.items() if layer in tracked]
        self._originals: dict[str, Tensor] = {}
        self._installed: list[tuple[Any, dict[str, Tensor]]] = [(None, {}), (None, {})]
        self._folding: Iterator[Twin | None] | None = None

    def __call__(
        self, inputs: Inputs, correction: Correction, needs: Collection[Need] = ()
    ) -> Signals:
        if correction.changes_layers:
            return self.run_fork(inputs, correction, needs)
        return self.source(self._filtered(inputs, correction), needs)

    def run_fork(
        self, inputs: Inputs, correction: Correction, needs: Collection[Need] = ()
    ) -> Signals:
        """As a call, through `layers`, which may have hooks."""
        self.install(correction)
        inputs = self._filtered(inputs, correction)
        # The model's twin shows that it can take this layout, which a twin finds by itself.
        if self.source.twin and not self.fork.twin and inputs.are_images:
            inputs = inputs.with_main(inputs.main.contiguous(memory_format=torch.channels_last))
        return self.fork(inputs, needs)

    def fold(self, correction: Correction, rows: int) -> None:
        """Works towards making this correction as fast as the model itself, for about as long as
        a pass over so many rows takes. Running another correction undoes it."""
        self.install(correction)
        if self.source.accelerator and self._originals and not self.fork.accelerator:
            self.fork.accelerator = Accelerator(like=self.source.module)
        if isinstance(self.source.twin, Twin) and self._originals and not self.fork.twin:
            paths = {name.rpartition(".")[0] for name in self._originals}
            self._folding = self._folding or self.source.twin.changed(self.fork.module, paths)
            self.fork.twin = next(filter(None, islice(self._folding, _LAYERS_A_ROW * rows)), None)

    def tied(self, correction: Correction) -> nn.Module:
        """The corrected module around the model's own parameters, which an export then has once."""
        self.install(correction)
        for name, values in self.source.module.named_parameters(remove_duplicate=False):
            if name not in self._originals:
                self._put(name, values)
        return self.fork.module

    def original(self, name: str) -> Any:
        path, _, attribute = name.rpartition(".")
        return self._originals.get(name, getattr(self.layers[path], attribute))

    def install(self, correction: Correction) -> None:
        """Only what differs from the last correction is worked out again."""
        for at, part in enumerate((correction.alignments, correction.weights)):
            if part is not self._installed[at][0]:
                for name in self._installed[at][1]:
                    self._put(name, self._originals.pop(name))
                tensors = part if isinstance(part, dict) else dict(self._aligned(part or []))
                for name, values in tensors.items():
                    self._originals[name] = self.original(name)
                    self._put(name, values.to(self._originals[name].dtype))
                self._installed[at] = part, tensors
                self.fork.twin = self.fork.accelerator = self._folding = None

    def _aligned(self, alignments: list[Alignment]) -> Iterator[tuple[str, Tensor]]:
        for path, alignment in zip(self.norms, alignments, strict=False):
            yield f"{path}.running_mean", alignment.statistics[0]
            yield f"{path}.running_var", alignment.statistics[1]
            if (mixing := alignment.mixing) is not None:
                for name in (f"{alignment.convolution}.{x}" for x in ("weight", "bias")):
                    if (values := self.original(name)) is not None:
                        mixed = mixing @ values.to(mixing).reshape(*mixing.shape[:2], -1)
                        yield name, mixed.view(values.shape)

    def _put(self, name: str, values: Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        layer = self.layers[path]
        if attribute in layer._buffers:
            layer._buffers[attribute] = values
        else:  # one with a graph is no parameter
            plain = values.requires_grad or isinstance(values, nn.Parameter)
            layer._parameters[attribute] = values if plain else nn.Parameter(values, False)

    def _filtered(self, inputs: Inputs, correction: Correction) -> Inputs:
        inputs = inputs.to(self.source.device, self.source.dtype)
        return inputs.with_main(correction.filter(inputs.main)) if correction.filter else inputs


def without_graph(signals: Signals) -> Signals:
    output = tree_map_only(Tensor, Tensor.detach, signals.output)
    return replace(signals.map(Tensor.detach), output=output)
