"""Finding which of a model's outputs are its logits, and the head that makes them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.core import Inputs, widen
from shiftguard.core.head import Task
from shiftguard.errors import require
from shiftguard.models.failures import unsupported
from shiftguard.models.flow import Flow, Node
from shiftguard.models.heads import (
    ACTIVATIONS,
    HeadSite,
    Keys,
    could_be_head,
    main_output,
    tensors_in,
)
from shiftguard.models.tail import Tail, main_parents
from shiftguard.models.tap import Calls, submodule
from shiftguard.models.tracing import rounding_of

_SIDE_OUTPUTS = re.compile("feat|emb|hidden|proj|latent|repr|pool|aux", re.IGNORECASE)
_HIDDEN = "hidden"  # the making of a tensor that no operation shows
_FAR = 1024.0  # a logit at which any cap or clamp shows


@dataclass(frozen=True, eq=False)
class Output:
    """One of the tensors that a model returns, with one vector for each row."""

    keys: Keys
    values: Tensor  # [rows, width]
    node: Node
    tail: Tail
    rounding: float

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def activation(self) -> str:
        """What the values show to have been applied last."""
        values, tolerance = self.values[self.values.sum(1).isnan().logical_not()], self.rounding
        shares = bool(((values >= 0) & (values <= 1)).all())
        if self.width > 1 and shares and ((values.sum(1) - 1).abs() < tolerance).all():
            return "softmax"
        if self.width > 1 and (values.logsumexp(1).abs() < tolerance).all():
            return "log-softmax"
        return "sigmoid" if shares and any(x.name == "sigmoid" for x in self.tail.steps) else "none"

    def are_logits(self) -> bool:
        if "softmax" in self.activation:
            return True
        divided = any(x.name in ("div", "mul") and len(x.parents) == 2 for x in self.tail.steps)
        unit = divided and ((self.values.norm(dim=1) - 1).abs() < self.rounding).all()
        return not unit and self.tail.gives_logits()


@dataclass(frozen=True)
class HeadSearch:
    """What is known of a model before its head is looked for."""

    module: nn.Module
    entry: str
    example: Inputs  # of several rows
    call: Callable[[str], tuple[Any, Calls]]  # a plain pass over them, which records one layer
    task: Task | None = None  # a model with one has logits
    classes: int | None = None  # how many names there are
    probed: bool = False  # only the features will be used

    def find(self, path: str | None) -> HeadSite | None:
        """The head, or None for an encoder. `path` is the user's choice of a layer."""
        flow = Flow(self.module, self.entry, self.example)
        if not any(map(flow.node, tensors_in(flow.output).values())):
            flow = Flow(self.module, self.entry, self.example, from_linear=True)
        outputs = _outputs(flow)
        if path is not None:
            return self._named(flow, outputs, path)
        if not outputs:
            raise unsupported(main_output(flow.output), tensors_in(flow.output))
        chosen = self._chosen(outputs)
        if chosen is None:
            require(
                self.probed or outputs[0].node.name != _HIDDEN,
                "The model's output is computed outside PyTorch's eager mode, so logits cannot be "
                'told from an embedding. Pass task="classification" or task="embedding".',
            )
            return None
        return self._linear(flow, chosen) or self._opaque(chosen, *_last_features(flow, chosen))

    def _chosen(self, outputs: list[Output]) -> Output | None:
        named = [x for x in outputs if x.keys[-1:] == ("logits",)]
        counted = [x for x in outputs if self.classes in (x.width, max(2, x.width))]
        found = named or [x for x in counted or outputs if x.are_logits()] or counted
        if not found and self.task:
            found = outputs
        # Features may come from a linear layer too, but the head then reads them.
        read = {y for x in found for product in x.tail.products for y in product.ancestors()}
        found = [x for x in found if not read.intersection(x.tail.products)] or found
        found = [x for x in found if not _SIDE_OUTPUTS.search(str(x.keys[-1:]))] or found
        require(
            self.probed or len({x.width for x in found}) < 2,
            f"The model returns tensors of widths {[x.width for x in found]} that could each be "
            "its logits. Pass classes=, or name the layer that gives them with head= (--head).",
        )
        return found[0] if found else None

    def _named(self, flow: Flow, outputs: list[Output], path: str) -> HeadSite:
        layer = submodule(self.module, path)
        require(path in flow.layers, f"head={path!r} is never called. Name the layer that is.")
        given, made = flow.layers[path]
        for output in outputs if given and made else ():
            assert given is not None and made is not None
            ends = any(given.order < x.order <= made.order for x in output.tail.products)
            feeds = made is output.node or made in output.node.ancestors()
            if feeds and (ends or made.size == output.node.size):
                site = self._linear(flow, output)
                if site and site.path == path:
                    return site
                if output.are_logits() or made.size == output.node.size:
                    return self._opaque(output, path, "input", given, given)
        kind = type(layer).__name__
        require(could_be_head(layer), f"head={path!r} is a {kind}. Name a Linear layer.")
        require(
            made is None or is_one_vector_each(torch.empty(made.shape, device="meta"), flow.rows),
            f"head={path!r} gives several vectors for each input. Name the layer of the logits.",
        )
        return HeadSite(path)

    def _linear(self, flow: Flow, output: Output) -> HeadSite | None:
        """The site of the one linear layer that decides the output, if there is one."""
        products = output.tail.products
        paths = [
            path
            for path, call in flow.layers.items()
            if call.output in products and could_be_head(self.module.get_submodule(path))
        ]
        if len(products) != 1 or not paths:
            return None
        path, product = paths[0], products[0]
        if product.size == output.node.size:
            site = _affine_site(path, product, output)
        elif len(product.shape) == 3 and product.shape[::2] == output.values.shape:
            site = HeadSite(path, per_token=True, keys=output.keys)
        else:
            return None
        return site if site and self._agrees(site, output) else None

    def _agrees(self, site: HeadSite, output: Output) -> bool:
        """A subclass of Linear, or a hook, may compute something else."""
        result, calls = self.call(site.path)
        features, logits = site.read_layer(calls[site.path][-1], result, len(output.values))
        head = site.head(self.module.get_submodule(site.path), "regression")
        return (
            features.shape[1] == head.weight.shape[1]
            and _close(head(features), logits, max(1e-2, output.rounding))  # as TF32 rounds
            and _close(site.as_output(logits), output.values, output.rounding)
        )

    def _opaque(
        self, output: Output, path: str, side: Any, tapped: Node | None, read: Node | None
    ) -> HeadSite:
        """`tapped` is the tensor on that side of the layer, and `read` the one the head reads."""
        activation = "none" if self.task == "regression" else output.activation
        site = HeadSite(path, activation, keys=output.keys, outputs=output.width, side=side)
        rows = len(output.values)
        if tapped is None or read is None or tapped.shape[:1] != (rows,):
            site.path, site.side = self.entry, "logits"
        elif sum(size > 1 for size in tapped.shape[1:]) > 1:
            last, width = len(tapped.shape) - 1, read.size // rows
            by_linear = output.tail.products[:1] and "conv" not in output.tail.products[0].name
            if sum(size > 1 for size in read.shape[1:]) > 1:  # the head sees every position
                site.axis = last if by_linear else 1
            elif tapped.size != read.size:
                axes = (1, last) if last > 2 else (last, 1)
                site.axis = next((x for x in axes if tapped.shape[x] == width), axes[0])
        return site


def is_one_vector_each(values: Any, rows: int) -> bool:
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        return False
    return values.shape[:1] == (rows,) and sum(size > 1 for size in values.shape[1:]) <= 1


def _outputs(flow: Flow) -> list[Output]:
    tensors = tensors_in(flow.output)
    if any("boxes" in str(keys) for keys in tensors):
        return []
    return [
        Output(
            keys,
            widen(values).reshape(flow.rows, -1),
            node := flow.node(values) or Node(_HIDDEN, values.shape, True, 0),
            Tail.of(node, flow.rows),
            rounding_of(values.dtype),
        )
        for keys, values in tensors.items()
        if is_one_vector_each(values, flow.rows)
    ]


def _affine_site(path: str, product: Node, output: Output) -> HeadSite | None:
    """Gives the layer made-up outputs z, to see whether the model's is activation(a·z + b)."""
    rows, like = len(output.values), output.values

    def after(node: Node, logits: Tensor) -> Tensor:
        values = node.given(product, logits.view(product.shape))
        usable = values is not None and values.numel() == like.numel()
        return (
            widen(values).reshape(rows, -1) if values is not None and usable else like * torch.nan
        )

    drawn = torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
    last = next((x for x in output.tail.steps if x.name.replace("_", "-") in ACTIVATIONS), None)
    activation = last.name.replace("_", "-") if last else "none"
    before = last.parents[0] if last else output.node
    offset = after(before, torch.zeros_like(like))[0]
    scale = float((after(before, torch.full_like(like, _FAR))[0] - offset).mean()) / _FAR
    if scale and all(
        _close(after(before, z), scale * z + offset, output.rounding) for z in (drawn, _FAR * drawn)
    ):
        site = HeadSite(path, activation, scale, keys=output.keys)
        site.offset = offset if offset.any() else None
        whole = _close(
            after(output.node, drawn), site.as_output(after(before, drawn)), output.rounding
        )
        if whole and offset.isfinite().all():
            return site
    for activation in ACTIVATIONS.keys() - {"none"}:  # written out by hand
        if _close(
            after(output.node, 5 * drawn), ACTIVATIONS[activation](5 * drawn), output.rounding
        ):
            return HeadSite(path, activation, keys=output.keys)
    return None


def _last_features(flow: Flow, output: Output) -> tuple[str, str, Node | None, Node | None]:
    """The layer and side that show the latest tensor before the head; that tensor; the head's."""
    products = sorted(output.tail.products, key=lambda x: x.size == flow.rows)
    node = read = products[0].parents[0] if products else None
    while node and node.shape[:1] == (flow.rows,):
        for side in ("input", "output"):
            for path, call in flow.layers.items():
                if getattr(call, side) is node:
                    return path, side, node, read
        node = next(iter(main_parents(node, flow.rows)), None)
    return "", "logits", None, None


def _close(ours: Tensor, theirs: Tensor, rounding: float) -> bool:
    largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(ours, theirs, rtol=rounding, atol=rounding * largest, equal_nan=True)
