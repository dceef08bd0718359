"""Finding the head and building the twin, from the first rows that a model is given."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.core import Inputs, Signals
from shiftguard.errors import ShiftguardError, require
from shiftguard.models import randomness, towers
from shiftguard.models.accelerate.folding import Twin, fast_twin, foldable_layers
from shiftguard.models.head_search import HeadSearch
from shiftguard.models.heads import HeadSite, main_output
from shiftguard.models.runner import Need, Run, Runner
from shiftguard.models.tap import Taps, submodule
from shiftguard.models.tracing import alike, first_rows, repeated, varied


@dataclass(frozen=True)
class _Layers(Need):
    paths: tuple[str, ...]

    def recorded_layers(self) -> tuple[str, ...]:
        return self.paths


def trace(model: Runner, inputs: Inputs) -> None:
    example = first_rows(inputs, model.signature).to(model.device, model.dtype)
    folds = model.precision != "int8" and example.are_images and not inputs.keep_output
    foldable = foldable_layers(model.module) * folds
    pair = repeated(example, 2)
    pair = varied(pair) if foldable else pair
    call = cache(lambda *paths: model.taps.call(model.entry, pair, paths))  # for all checks
    randomness.switch_off_masking(model.module)
    with torch.no_grad(), randomness.generators_kept(model.device):
        # A saved guard keeps the head, or the lack of one, that it was fitted with.
        model.watch.seal()
        model.attach(model.site if model.site or model.signature else _find_head(model, pair, call))
        model.width, head = None, [model.site.path] if model.site else []
        expected = Signals(*model.read(pair, *call(*head)))
        needs = [_Layers(tuple(foldable))]
        lone = _alone(model, repeated(pair, 1), needs)
        first, model.in_pairs = lone or model.run(pair, needs), lone is None
        randomness.require_repeatable(
            lambda: model.run(first.inputs).signals, first.signals, model.dtype, model.device
        )
        if foldable:
            other = pair if lone else varied(repeated(example, 3))
            twin = _twin(model, first, other, expected if lone else model.run(other).signals)
            model.twin, model.folds = twin if model.accelerate else None, twin.folds if twin else {}
    model.width = expected.features.shape[1]
    model.signature, model.example = example.signature(), example


def _alone(model: Runner, row: Inputs, needs: Collection[Need]) -> Run | None:
    """The pass over one row, or None if that loses the rows' axis, as after a `.squeeze()`."""
    try:
        run = model.run(row, needs)
    except ShiftguardError:
        return None
    tensors = [main_output(run.output)]
    if model.site:
        tensors = [model.site.result(run.output), *run.calls[model.site.path][-1]]
    return None if any(isinstance(x, Tensor) and x.shape[:1] != (1,) for x in tensors) else run


def _twin(model: Runner, smallest: Run, other: Inputs, expected: Signals) -> Twin | None:
    def agrees(twin: Taps) -> bool:
        batches = (smallest.inputs, smallest.signals), (other, expected)
        return all(alike(model.run(x, (), twin).signals, y, model.dtype) for x, y in batches)

    head = model.site and model.site.path
    calls = {path: seen for path, seen in smallest.calls.items() if path != head}
    return fast_twin(model.module, calls, agrees)


def _find_head(model: Runner, example: Inputs, call: Callable[[str], Any]) -> HeadSite | None:
    if model.head_path is not None:
        require(model.task != "embedding", 'head= names logits, so drop it or task="embedding".')
    elif model.task == "embedding" or model.pooling:
        return None
    else:
        named = len(model.class_names or ()) == getattr(model.module, "num_classes", 0)
        if towers.lacks_classifier(model.module):
            model.class_names = None if named else model.class_names  # not the old head's
            return None
        if towers.is_contrastive_tower(model.module) and not named:
            return None
    names = len(model.class_names) if model.class_names and not model.probed else None
    search = HeadSearch(model.module, model.entry, example, call, model.task, names, model.probed)
    site = search.find(model.head_path)
    # The input of a linear last layer holds all that its output does. Any other may hold less.
    return None if model.is_second and site and not (site.is_linear or model.task) else site


def twin_shows(model: Runner, needs: Collection[Need]) -> bool:
    """Whether the twin gives what these needs pool. Folding moves a BatchNorm into the
    convolution before it, which changes the output of a block that ends between the two."""
    assert model.example is not None
    layers = (submodule(model.module, path) for need in needs for path in need.pooled_layers())
    if any(isinstance(layer, nn.Conv2d) for layer in layers):  # copies of the twin share these
        return False
    pair = varied(repeated(model.example, 2))
    plain, fast = (model.run(pair, needs, taps).pooled for taps in (None, model.twin))
    return plain.keys() == fast.keys() and all(
        alike(Signals(fast[key]), Signals(x), model.dtype) for key, x in plain.items()
    )
