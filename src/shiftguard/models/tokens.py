"""Token states: where a model has them, and reading them without their padding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from shiftguard.core import Column, Ragged
from shiftguard.errors import UnsoundError, require
from shiftguard.models.heads import states_in
from shiftguard.models.hub import is_transformer, path_of, stack_of
from shiftguard.models.tap import submodule
from shiftguard.models.tapped import Need, Run, TappedModel

Layer = int | str | None  # a block's index, a module's path, or None to let the model decide


def token_layer(model: TappedModel, layer: Layer, method: str, decoder: bool = False) -> str:
    """The path of the module whose output holds the token states."""
    name = f"token layer {layer!r}, {decoder}"
    return model.fact(name, lambda module: _find_layer(module, layer, method, decoder))


def _find_layer(module: Any, layer: Layer, method: str, decoder: bool) -> str:
    if isinstance(layer, str):
        submodule(module, layer)
        return layer
    if is_transformer(module) and hasattr(module.config, "num_attention_heads"):
        last = stack = stack_of(module, decoder)
    elif all(hasattr(module, name) for name in ("blocks", "norm", "num_prefix_tokens")):
        last, stack = module.norm, module  # timm's vision transformers
    else:
        raise UnsoundError(
            f"{method} works on token states, and this is no transformer that shiftguard knows. "
            "Pass layer=, the path of a module that returns [rows, tokens, width], or choose auto."
        )
    # A decoder-only model's last states describe the next token, more than the text that it read.
    # XLNet can write, and yet reads in both directions.
    reads_to_write = hasattr(module, "generate") and not (
        module.config.is_encoder_decoder or module.config.model_type == "xlnet"
    )
    if layer is None and (decoder or not reads_to_write):
        return path_of(module, last)
    lists = (x for x in stack.modules() if isinstance(x, nn.ModuleList | nn.Sequential))
    blocks = max(lists, key=lambda x: sum(p.numel() for p in x.parameters()), default=())
    layer = (len(blocks) - 1) // 2 if layer is None else layer
    require(
        -len(blocks) <= layer < len(blocks),
        f"{method}: layer={layer} is out of range. The blocks are 0 to {len(blocks) - 1}.",
    )
    return path_of(module, blocks[layer])


def states_of(output: Any, path: str) -> Tensor:
    """[rows, tokens, width]. The positions of a feature map count as tokens."""
    states = states_in(output)
    require(
        isinstance(states, Tensor) and states.ndim in (3, 4),
        f"The layer {path!r} does not return [rows, tokens, width]. Pass another as layer=.",
    )
    tokens: Tensor = states.flatten(2).transpose(1, 2) if states.ndim == 4 else states
    return tokens


@dataclass(frozen=True)
class InputTokens(Need):
    portable = True
    key: str
    path: str

    def recorded_layers(self) -> tuple[str, ...]:
        return (self.path,)

    def read(self, run: Run) -> Mapping[str, Column]:
        require(self.path in run.calls, f"The layer {self.path!r} is never called. Pass another.")
        states, mask = states_of(run.calls[self.path][-1].output, self.path), run.inputs.mask
        expected = run.inputs.main.shape[:1] if mask is None else mask.shape
        if states.shape[: len(expected)] != expected:
            raise UnsoundError(
                f"The layer {self.path!r} returns {tuple(states.shape)}, which does not start "
                f"with the inputs' {tuple(expected)}. Pass another as layer=."
            )
        return {self.key: Ragged.from_padded(states.detach(), mask)}
