"""A vision transformer that takes extra tokens, and shows its class token after every block."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.core import Inputs, Signals, widen
from shiftguard.errors import ShiftguardError, UnsoundError
from shiftguard.models import Need, Run, TappedModel

_CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")


@dataclass(frozen=True)
class ClassTokens(Need):
    """The class token after each of these norms, and then the features, side by side."""

    norms: tuple[str, ...]

    def recorded_layers(self) -> tuple[str, ...]:
        return self.norms

    def read(self, run: Run) -> Mapping[str, Tensor]:
        tokens = [widen(run.calls[path][0].output[:, 0]) for path in self.norms]
        return {"class_tokens": torch.cat([*tokens, run.signals.features], 1)}


class Prompted:
    def __init__(self, model: TappedModel, method: str) -> None:
        self.model, self.prompt = model.fork(), torch.empty(0)
        module, example = self.model.module, model.example
        refusal = UnsoundError(
            f"{method} needs a plain vision transformer with a class token, to which it can add "
            "tokens, and this model is none. Use neo, which needs no gradients either."
        )
        tokens = [x for name, x in module.named_parameters() if name.endswith(_CLASS_TOKENS)]
        path, blocks = _blocks(module)
        if not tokens or not blocks or example is None or not example.are_images:
            raise refusal
        self.width = tokens[0].shape[-1]
        norms = (f"{path}.{name}.{_first_norm(block)}" for name, block in blocks[1:])
        self.need = ClassTokens(tuple(x.lstrip(".") for x in norms))
        # Positions are already embedded, so attention does not care where the prompt goes.
        blocks[0][1].register_forward_pre_hook(self._append)
        blocks[-1][1].register_forward_hook(self._remove)
        try:
            self(example, torch.zeros(1, self.width, device=model.device))
        except ShiftguardError as error:  # relative or rotary positions fix the number of tokens
            raise refusal from error

    def __call__(self, inputs: Inputs, prompt: Tensor | None = None) -> Signals:
        self.prompt = torch.empty(0) if prompt is None else prompt.view(-1, self.width)
        return self.model(inputs, [self.need])

    def _append(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not len(self.prompt):
            return args
        tokens = args[0]
        return torch.cat([tokens, self.prompt.to(tokens).expand(len(tokens), -1, -1)], 1), *args[1:]

    def _remove(self, block: nn.Module, args: Any, output: Any) -> Any:
        own = slice(-len(self.prompt) or None)
        return (output[0][:, own], *output[1:]) if isinstance(output, tuple) else output[:, own]


def _first_norm(block: nn.Module) -> str | None:
    return next((x for x, layer in block.named_modules() if isinstance(layer, nn.LayerNorm)), None)


def _blocks(module: nn.Module) -> tuple[str, list[tuple[str, nn.Module]]]:
    """The first list of like modules that each hold a LayerNorm."""
    for path, layer in module.named_modules():
        alike = len({type(child) for child in layer.children()}) == 1
        listed = isinstance(layer, nn.ModuleList | nn.Sequential)
        if listed and alike and all(map(_first_norm, layer.children())):
            return path, list(layer.named_children())
    return "", []
