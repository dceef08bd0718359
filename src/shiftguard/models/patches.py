"""The features of an image's patches, laid out as the whole image is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from shiftguard.core import Column, Inputs, Ragged, Signals, widen
from shiftguard.errors import UnsoundError
from shiftguard.models.feature_maps import as_feature_map, first_stride, patch_layers, token_grid
from shiftguard.models.tapped import Need, Run, TappedModel
from shiftguard.models.tokens import InputTokens

_CHANNELS = 256  # of each of several layers; wider ones are averaged in groups
_SURROUNDINGS = 0.3


@dataclass(frozen=True)
class WholeImageNeed(Need):
    """What is read from all of an image, so that `fit` must see to it that none is cut off."""

    portable = True

    def settled(self, model: TappedModel) -> "Need":
        """The need for a model that has been traced."""
        return self


@dataclass(frozen=True)
class Patches(WholeImageNeed):
    """[rows, down, across, width], from each layer's features at length 1. No special tokens."""

    paths: tuple[str, ...] = ()  # none until the model has shown its layers
    stride: int = 1
    named: bool = False  # by the user
    wished: bool = False  # only for images without classes
    size: tuple[int, ...] | None = None  # of a pass's map, since `fit` stores them all in one shape

    @classmethod
    def of(cls, model: TappedModel, paths: tuple[str, ...] = (), **fields: Any) -> Self:
        return cls(paths, model.fact("stride", first_stride), **fields)

    @property
    def key(self) -> str:
        return f"{'named ' * self.named}patches of {'|'.join(self.paths)}"

    def found_in(self, signals: Signals) -> tuple[str, ...] | None:
        """The paths, of this need or of the one that it has been settled to."""
        keys = (x for x in signals.extras if x == self.key or not self.paths)
        key = next((x for x in keys if x.startswith(self.key)), None)
        return tuple(key.partition(" of ")[2].split("|")) if key else None

    def settled(self, model: TappedModel) -> Need:
        if model.example is None or not model.example.are_images:
            raise UnsoundError("patchcore works on images, and these rows are none. Choose auto.")
        example = replace(model.example, tiles=None, encoder=None)
        need = replace(self, paths=self.paths or patch_layers(model, example), wished=False)
        found = model(example, [need]).dense(need.key)
        return replace(need, size=tuple(found.shape[1:3]))

    def pooled_layers(self) -> tuple[str, ...]:
        return self.paths

    def gives_features(self) -> bool:
        return False

    def pool(self, output: Any, inputs: Inputs) -> Tensor:
        found = as_feature_map(output, inputs.main, self.stride)
        if found is None:
            return torch.empty(0)
        found = widen(found.detach())
        if len(self.paths) == 1:  # a last block, whose patches share much with their surroundings
            found = F.normalize(found, dim=3)
            return found - _SURROUNDINGS * _around(found)
        if (group := -(-found.shape[3] // _CHANNELS)) > 1:
            found = F.pad(found, (0, -found.shape[3] % group))
            found = found.unflatten(3, (group, -1)).sum(3)
        return F.normalize(_around(found), dim=3)  # inner layers see little of theirs

    def read(self, run: Run) -> Mapping[str, Column]:
        if run.inputs.tiles is not None:
            return {self.key: _stitched(_of_tiles(run, self).dense(self.key), run.inputs.tiles)}
        maps = [run.pooled.get((self, path), torch.empty(0)) for path in self.paths]
        for path, found in zip(self.paths, maps, strict=True):
            if found.ndim != 4:
                raise UnsoundError(
                    f"patchcore reads the layer {path!r}, which gives neither a feature map nor "
                    "patch tokens for these inputs. Pass others as layers=."
                )
        size = self.size or maps[0].shape[1:3]
        return {self.key: torch.cat([_resized(x, size).half() for x in maps], 3)} if maps else {}


@dataclass(frozen=True)
class ImageTokens(InputTokens, WholeImageNeed):
    """The tokens of all of an image, and their places. Other inputs give their tokens alone."""

    def read(self, run: Run) -> Mapping[str, Column]:
        if (tiles := run.inputs.tiles) is not None:
            return self._joined(_of_tiles(run, self), tiles)
        found, pixels = dict(super().read(run)), run.inputs.main
        output = run.calls[self.path][-1].output
        if run.inputs.are_images and (
            grid := token_grid(output, pixels, run.model.fact("stride", first_stride))
        ):
            special, down, across = grid
            places = special + torch.arange(down * across, device=pixels.device)
            found[places_of(self.key)] = places.view(down, across).repeat(pixels.shape[0], 1, 1)
        return found

    def _joined(self, signals: Signals, tiles: Tensor) -> dict[str, Column]:
        tokens, count = signals.ragged(self.key), tiles.shape[1] * tiles.shape[2]
        lengths = tokens.lengths.view(-1, count)
        found: dict[str, Column] = {self.key: Ragged(tokens.values, lengths.sum(1))}
        if (name := places_of(self.key)) in signals.extras:
            before = (lengths.cumsum(1) - lengths).view(-1, 1, 1)
            found[name] = _stitched(signals.dense(name) + before, tiles)
        return found


def places_of(key: str) -> str:
    """The extra that has, for each patch, the index of its token in the row."""
    return f"places of {key}"


def _of_tiles(run: Run, need: Need) -> Signals:
    assert isinstance(run.model, TappedModel) and run.inputs.tiles is not None
    inputs = replace(run.inputs, tiles=None, keep_output=False)
    with torch.no_grad():
        return run.model(inputs.with_main(run.inputs.tiles.flatten(0, 2)), [need])


def _stitched(maps: Tensor, tiles: Tensor) -> Tensor:
    """From [rows · tiles, down, across, ...] to one map for each row."""
    grid: Tensor = maps.unflatten(0, (-1, *tiles.shape[1:3]))
    return grid.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _around(found: Tensor) -> Tensor:
    """The mean of each 3 by 3 patches."""
    means = F.avg_pool2d(found.permute(0, 3, 1, 2), 3, 1, 1, count_include_pad=False)
    return means.permute(0, 2, 3, 1)


def _resized(found: Tensor, size: Any) -> Tensor:
    if tuple(found.shape[1:3]) == tuple(size):
        return found
    return F.interpolate(found.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)
