"""Parts as JSON in which every object has a tag, with their tensors aside."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftguard.errors import ShiftguardError, require
from shiftguard.parts import Part, find_kind


class Encoder:
    """Refuses what it could not bring back. Each tensor is kept once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._keys: dict[int, str] = {}

    def encode(self, value: Any, where: str = "") -> Any:
        match value:
            case Part():
                _require_declared(value)
                owner = type(value).__name__
                fields = {x: self.encode(getattr(value, x), f"{owner}.{x}") for x in value.fields()}
                return {"part": value.tag, "fields": fields}
            case Tensor() | bytes():
                return {"bytes" if isinstance(value, bytes) else "tensor": self._key(value)}
            case dict():
                return {"dict": [self.encode(list(pair), where) for pair in value.items()]}
            case tuple() if not hasattr(value, "_fields"):
                return {"tuple": self.encode(list(value), where)}
            case list():
                return [self.encode(item, where) for item in value]
            case None | str() | int() | float():
                return value
        raise ShiftguardError(
            f"{where} holds a {type(value).__name__}, which cannot be saved. Use tensors, numbers, "
            "texts and parts, or lists, tuples and dicts of these."
        )

    def _key(self, value: Tensor | bytes) -> str:
        key = self._keys.setdefault(id(value), str(len(self._keys)))
        if isinstance(value, bytes):
            value = torch.from_numpy(np.frombuffer(value, np.uint8).copy())
        self.tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return key


def _require_declared(part: Part) -> None:
    """An attribute that is no field must be as the constructor, or an adapter's `bind`, left it."""
    if not (attributes := part.undeclared()):
        return
    options = {name: getattr(part, name) for name, field in part.fields().items() if field.init}
    rebuilt = type(part)(**options).undeclared() | vars(part).get("_rebuilt", {})
    for name, summary in attributes.items():
        require(
            rebuilt.get(name) == summary,
            f"{type(part).__name__}.{name} would be lost, since it is not declared. Write "
            f"`{name}: TYPE = fitted()` in the class, or `streaming()` if a stream changes it.",
        )


def decode(tree: Any, tensors: dict[str, Tensor]) -> Any:
    match tree:
        case {"part": tag, "fields": saved}:
            kind = find_kind(tag)
            require(
                kind,
                f"The guard uses {tag}, which is not defined. Import its module before loading, "
                "install its plug-in, or upgrade shiftguard.",
            )
            assert kind is not None
            values = {name: decode(item, tensors) for name, item in saved.items()}
            part = kind(**{name: x for name, x in values.items() if kind.fields()[name].init})
            for name, value in values.items():
                setattr(part, name, value)
            return part
        case {"tensor": key}:
            return tensors[key]
        case {"bytes": key}:
            return tensors[key].numpy().tobytes()
        case {"dict": items}:
            return dict(decode(items, tensors))
        case {"tuple": items}:
            return tuple(decode(item, tensors) for item in items)
        case list():
            return [decode(item, tensors) for item in tree]
    return tree
