"""Which layers of an image model keep the image's layout, and what that layout is."""

import math
from functools import partial
from typing import Any

from torch import Tensor, jit, nn

from shiftguard.core import Inputs
from shiftguard.errors import UnsoundError
from shiftguard.models.heads import states_in
from shiftguard.models.tapped import TappedModel

_MOST_SPECIAL = 16  # class, distillation and register tokens, which come first
_STRIDE, _LEAST_SIDE = 8, 16  # of the finer of a ConvNet's two maps
_LEAST_WIDTH = 5  # fewer channels are still the image


def first_stride(module: nn.Module) -> int:
    """A vision transformer's patch size."""
    return next((x.stride[0] for x in module.modules() if isinstance(x, nn.Conv2d)), 1)


def token_grid(output: Any, pixels: Tensor, stride: int) -> tuple[int, int, int] | None:
    """How many special tokens a layer's output starts with, and its patches down and across."""
    states, (rows, _, height, width) = states_in(output), pixels.shape
    if not isinstance(states, Tensor) or states.ndim not in (3, 4) or states.shape[0] != rows:
        return None
    if states.ndim == 4:
        return (0, *states.shape[2:]) if _has_channels_first(states, pixels) else None  # type: ignore[return-value]
    # 9 tokens may be 3 by 3 patches, or 2 by 2 and five others, so the model's own stride leads.
    for sizes in [stride << n for n in range(6)], range(2, min(height, width)):
        grids = [((height + up) // x, (width + up) // x) for x in sizes for up in (0, x - 1)]
        found = [(states.shape[1] - y * x, y, x) for y, x in grids if min(y, x) > 1]
        if found := [x for x in found if 0 <= x[0] <= _MOST_SPECIAL]:
            return min(found)
    return None


def as_feature_map(output: Any, pixels: Tensor, stride: int) -> Tensor | None:
    """[rows, down, across, width], from tokens or from a map with its channels first or last."""
    states = states_in(output)
    if isinstance(states, Tensor) and states.ndim == 4 and states.shape[0] == pixels.shape[0]:
        return states.permute(0, 2, 3, 1) if _has_channels_first(states, pixels) else states
    if (grid := token_grid(output, pixels, stride)) is None:
        return None
    found: Tensor = states[:, grid[0] :].unflatten(1, grid[1:])
    return found


def patch_layers(model: TappedModel, example: Inputs) -> tuple[str, ...]:
    """A vision transformer's last block, or else the ends of the stages with strides 8 and 16."""
    stride, maps = first_stride(model.module), {}

    def note(path: str, output: Any) -> None:
        found = as_feature_map(output, example.main, stride)
        if found is not None and found.shape[3] >= _LEAST_WIDTH and min(found.shape[1:3]) > 1:
            maps[path] = found.shape[1], states_in(output).ndim == 3

    layers = {k: x for k, x in model.module.named_modules() if not isinstance(x, jit.ScriptModule)}
    readers = [(path, partial(note, path)) for path in layers if path]
    model.taps.call(model.entry, example, (), (), readers)
    if not maps:
        raise UnsoundError(
            "patchcore needs a layer that gives a feature map or patch tokens, and this model has "
            "none. Use a ConvNet or a vision transformer."
        )
    # Attention weights look like maps too, but only a block's inner layers give those.
    tokens = [path for path, (_, is_tokens) in maps.items() if is_tokens]
    blocks = [x for x in tokens if x[-1].isdigit() and [*layers[x].children()]]
    if len({maps[x][0] for x in blocks}) == 1:
        return (_last_outermost(blocks),)
    height = example.main.shape[2]
    wanted = min(height, max(_LEAST_SIDE, height / _STRIDE))
    sides = sorted({side for side, _ in maps.values()}, reverse=True)
    fine = min(sides, key=lambda side: abs(math.log(side / wanted)))
    chosen = [fine, *[side for side in sides if side < 0.6 * fine][:1]]
    return tuple(_last_outermost([x for x in maps if maps[x][0] == side]) for side in chosen)


def _last_outermost(paths: list[str]) -> str:
    """Of paths in the order in which their layers finish."""
    return min(reversed(paths), key=lambda path: path.count("."))


def _has_channels_first(states: Tensor, pixels: Tensor) -> bool:
    """Unless only the two axes after the rows have the image's proportions, as in Swin."""
    height, width = pixels.shape[2:]
    first, last = (abs(states.shape[x] * width - states.shape[x + 1] * height) for x in (2, 1))
    return bool(first <= height + width or last > height + width)
