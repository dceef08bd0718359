"""Telling whether a model has the weights that a guard was fitted with."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, permutations
from typing import Any

import xxhash
from torch import Tensor, fx, nn

from shiftguard.models.copies import stored, structural_copy

Digests = dict[str, str]  # by the weight's name

_BOOKKEEPING = ("num_batches_tracked", "position_ids", "relative_position_index")
_SEARCHED_BYTES, _SEARCHED_ORDERS = 2**35, 5000  # a few seconds
# The orders that ViT's kin and Swin had, in today's names.
_IN_TRANSFORMERS_5_0 = (
    [
        ("attention", "mlp", "layernorm_before", "layernorm_after"),
        ("distillation_token", "position_embeddings"),
    ],
    [
        ("layernorm_before", "attention", "layernorm_after", "mlp"),
        ("relative_position_bias", "q_proj", "k_proj", "v_proj", "o_proj"),
    ],
)


def weight_digests(module: nn.Module, is_unused: Callable[[str], object]) -> Digests:
    digests = {}
    for name, value in sorted(module.state_dict().items()):
        if not (name.endswith(_BOOKKEEPING) or is_unused(name)) and (data := [*stored(value)]):
            digests[name] = _digest(data)[:16]
    for path, layer in module.named_modules():
        if hasattr(layer, "adapter_layer_names") and hasattr(layer, "base_layer"):
            digests[f"{path}.active_adapters"] = _digest(_applied_by_peft(layer))[:16]
    return digests


def digest_of(weight: Tensor) -> str:
    return _digest(stored(weight))[:16]


def _applied_by_peft(layer: Any) -> Iterator[memoryview]:
    """The weights do not tell which of a layer's adapters are on, or how they are scaled."""
    for adapter in () if layer.disable_adapters else layer.active_adapters:
        yield memoryview(f"{getattr(layer, 'scaling', {}).get(adapter, 1):.6g}".encode())
        yield from stored([x for name, x in layer.named_parameters() if adapter in name.split(".")])


def differing(module: nn.Module, found: Digests, saved: Digests) -> list[str]:
    """The names of the weights that differ, but for those that the module never reads."""
    if found.keys() == saved.keys():
        names = [name for name in found if found[name] != saved[name]]
    else:  # a library has renamed them, or the user has wrapped the model
        shared = set(found.values()) & set(saved.values())
        names = [name for name, x in (*found.items(), *saved.items()) if x not in shared]
    read = _read_by(module) if names else None
    if read is None:
        return names
    # One that the module lacks may stand for a layer that it no longer applies.
    return [x for x in names if x not in found or x.startswith(read)]


def matches_format_1(module: nn.Module, fingerprint: str) -> bool:
    """That format ran the floating-point weights through one digest, in the order of their keys."""
    state = module.state_dict().items()
    data = {k: next(stored(x)) for k, x in state if isinstance(x, Tensor) and x.is_floating_point()}
    affordable = _SEARCHED_BYTES // max(1, sum(map(len, data.values())))
    orders = islice(_orders(module, list(data)), max(1, min(affordable, _SEARCHED_ORDERS)))
    return any(_digest(data[name] for name in order) == fingerprint for order in orders)


def _orders(module: nn.Module, names: list[str]) -> Iterator[list[str]]:
    """Today's, known older ones, and those in which one class has its parts in another order."""
    yield from (names, sorted(names), names[::-1])
    kinds = {path: type(layer) for path, layer in module.named_modules(remove_duplicate=False)}
    # Each name as the steps down to it: the class of a module, and its attribute.
    routes = {
        name: [(kinds.get(".".join(parts[:at])), parts[at]) for at in range(len(parts))]
        for name in names
        for parts in [name.split(".")]
    }
    attributes: dict[Any, dict[str, int]] = {}
    for kind, attribute in (step for route in routes.values() for step in route):
        ranks = attributes.setdefault(kind, {})
        ranks.setdefault(attribute, len(ranks))

    def ordered(changes: Iterable[tuple[Any, Sequence[str]]]) -> list[str]:
        tried = {kind: dict(ranks) for kind, ranks in attributes.items()}
        for kind, order in changes:
            tried[kind] |= zip(order, sorted(map(attributes[kind].__getitem__, order)), strict=True)
        return sorted(names, key=lambda name: [tried[kind][x] for kind, x in routes[name]])

    for known in _IN_TRANSFORMERS_5_0:
        yield ordered(
            (kind, x) for kind in attributes for x in known if {*x} <= {*attributes[kind]}
        )
    for kind in sorted(attributes, key=lambda kind: len(attributes[kind])):
        if kind not in (nn.Sequential, nn.ModuleList):
            for order in islice(permutations(attributes[kind]), 1, None):
                yield ordered([(kind, order)])


def _digest(chunks: Iterable[memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(m.children()) or super().is_leaf_module(m, module_qualified_name)


def _read_by(module: nn.Module) -> tuple[str, ...] | None:
    """The weights, and layers with a dot, that any input can reach. None if that is not known."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = _Tracer().trace(structural_copy(module)).nodes
    except Exception:  # its path depends on its input
        return None
    read = [f"{node.target}." for node in nodes if node.op == "call_module"]
    read += [str(node.target) for node in nodes if node.op == "get_attr"]
    if any(name.startswith("_tensor_constant") for name in read):  # made of who knows what
        return None
    # A tied weight is traced under one of its names.
    state = module.state_dict(keep_vars=True)
    reached = {id(x) for name, x in state.items() if name.startswith(tuple(read))}
    return (*read, *(name for name, x in state.items() if id(x) in reached))
