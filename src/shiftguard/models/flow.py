"""One pass of a model as a graph of tensor operations, which shows how its outputs are made."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from shiftguard.core import Inputs
from shiftguard.models.copies import structural_copy
from shiftguard.models.failures import called

# These take only the shape or the type of a second tensor.
_MODELLED_ON = ("to", "type_as", "expand_as", "view_as", "reshape_as")


@dataclass(eq=False, repr=False)
class Node:
    """A tensor that depends on the inputs. Its values are not kept."""

    name: str  # of the operation that made it
    shape: torch.Size
    is_float: bool
    order: int
    parents: list["Node"] = field(default_factory=list)
    redo: Callable[[Callable[["Node"], Tensor]], Tensor] | None = None  # from the parents' values
    is_pointwise: bool = False  # a convolution of 1 × 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def ancestors(self) -> Iterator["Node"]:
        seen, stack = set(), list(self.parents)
        while stack:
            if (node := stack.pop()) not in seen:
                seen.add(node)
                stack += node.parents
                yield node

    def given(self, source: "Node", values: Tensor) -> Tensor | None:
        """Its value if `source` had these `values`, or None if that does not decide it."""

        @cache
        def value(node: Node) -> Tensor:
            if node is source:
                return values
            if node.order < source.order or node.redo is None:
                raise LookupError
            return node.redo(lambda parent: value(parent).clone())

        try:
            return value(self)
        except (LookupError, RuntimeError):
            return None


class LayerCall(NamedTuple):
    input: Node | None
    output: Node | None


class Flow(TorchFunctionMode):
    """Runs the model once. `layers` has each module's last call, by its path.

    With `from_linear`, a linear layer's input counts as depending on the model's input even where
    no operation shows it, as after a step in NumPy or TorchScript.
    """

    def __init__(
        self, module: nn.Module, entry: str, example: Inputs, from_linear: bool = False
    ) -> None:
        super().__init__()
        self.rows, self.from_linear = len(example.main), from_linear
        self.layers: dict[str, LayerCall] = {}
        self._nodes, self._count = WeakIdKeyDictionary(), 0
        module = structural_copy(module)
        for path, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                layer.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True)
                layer.register_forward_hook(partial(self._leave, path))
        example = example.with_main(example.main.clone())
        for tensor in _tensors((example.args, dict(example.kwargs))):
            self._add(tensor, "input")
        # A compiler would trace our hooks too. Asking for it costs an import of seconds.
        compiled = any(hasattr(x, "_orig_mod") or x._compiled_call_impl for x in module.modules())
        eager = torch.compiler.set_stance("force_eager") if compiled else nullcontext()
        with eager, torch.no_grad(), self:
            self.output = called(module.get_submodule(entry), example)

    def node(self, value: Any) -> Node | None:
        node: Node | None = self._nodes.get(value) if isinstance(value, Tensor) else None
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        name = name.partition(".")[0].strip("_")  # an exported module calls "linear.default"
        result = func(*args, **kwargs)
        made = _tensors(args[0] if name == "setitem" else result)
        if not made or name.startswith("new_") or name.endswith("_like"):
            return result
        read = _tensors(args[:1] if name in _MODELLED_ON else (args, kwargs))
        nodes = {id(x): node for x in read if (node := self.node(x))}
        call = tree_map_only(Tensor, lambda x: nodes.get(id(x), x), (args, kwargs))
        for at, tensor in enumerate(made if nodes else ()):
            node = self._add(tensor, name)
            node.parents = list(nodes.values())
            node.is_pointwise = name == "conv2d" and read[1].shape[2:] == (1, 1)
            node.redo = None if name == "setitem" else partial(_redo, func, call, at)
        return result

    def _add(self, tensor: Tensor, name: str) -> Node:
        self._count += 1
        shape = torch.Size() if tensor.is_nested else tensor.shape
        node = self._nodes[tensor] = Node(name, shape, tensor.is_floating_point(), self._count)
        return node

    def _enter(self, path: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(iter((*args, *kwargs.values())), None)
        hidden = isinstance(first, Tensor) and self.node(first) is None
        if hidden and self.from_linear and isinstance(layer, nn.Linear | nn.Conv2d):
            self._add(first, "input")  # type: ignore[arg-type]
        self.layers[path] = LayerCall(self.node(first), None)

    def _leave(self, path: str, layer: nn.Module, args: Any, output: Any) -> None:
        self.layers[path] = self.layers[path]._replace(output=self.node(output))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _redo(func: Any, call: Any, at: int, value: Callable[[Node], Tensor]) -> Tensor:
    args, kwargs = tree_map_only(Node, value, call)
    return _tensors(func(*args, **kwargs))[at]
