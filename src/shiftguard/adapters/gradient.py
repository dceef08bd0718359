"""The one loop of the gradient adapters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import pydantic
import torch
from torch import Tensor, nn

from shiftguard.adapters._shared.correction import without_graph
from shiftguard.adapters._shared.forked import BatchNormAdapter
from shiftguard.adapters._shared.network import Scope, trained_layers
from shiftguard.adapters._shared.optimisers import Optimiser, direction, gradient_of
from shiftguard.adapters.base import Feed, State
from shiftguard.core import Inputs, Signals
from shiftguard.models import TappedModel
from shiftguard.parts import Count, Positive, streaming

# A backward pass costs a little more than a forward pass. So while fewer rows than this are kept,
# it is cheaper to answer without a graph and to run the kept rows again.
_WORTH_A_SECOND_PASS = 0.5


@dataclass(frozen=True)
class Selection:
    """The rows of a batch that a step may learn from. Index it with a mask to keep fewer.

    Attributes:
        adapter: The adapter that takes the step.
        weights: θ, as the leaf of the graph.
        batch: The whole batch.
        answered: The whole batch's signals at θ, with or without a graph.
        rows: The selected positions in the batch, ascending.
        emphasis: Each selected row's weight in the loss, for a filter that works one out.
    """

    adapter: "GradientAdapter"
    weights: Tensor
    batch: Inputs
    answered: Signals
    rows: Tensor
    emphasis: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, mask: Tensor) -> "Selection":
        return replace(self, rows=self.rows[mask], emphasis=self.emphasis[mask])

    @property
    def logits(self) -> Tensor:
        """The selected rows' logits, without a graph."""
        return self.answered.z.detach()[self.rows]

    def traced(self) -> Signals:
        """Returns the selected rows' signals with a graph. Call it once: it may cost a pass."""
        return self.answered[self.rows] if self.answered.z.requires_grad else self.at(self.weights)

    @torch.enable_grad()
    def at(self, weights: Tensor) -> Signals:
        """Runs the model again.

        Args:
            weights: Another θ.

        Returns:
            The selected rows' signals at those weights, with a graph.
        """
        if self.adapter.rows_interact:
            return self.adapter.run(self.batch, weights)[self.rows]
        return self.adapter.run(self.batch[self.rows], weights)

    def viewed(self, view: Callable[[Tensor], Tensor]) -> Tensor:
        """Runs the model on altered images.

        Args:
            view: From the selected images to the altered ones.

        Returns:
            Their logits, with a graph if gradients are on.
        """
        inputs = self.batch[self.rows]
        weights = self.weights if torch.is_grad_enabled() else self.weights.detach()
        return self.adapter.run(inputs.with_main(view(inputs.main)), weights).z


class GradientAdapter(BatchNormAdapter):
    """An adapter that answers a batch, and then takes a gradient step on some of its rows.

    A method is a choice of parameters (`trains`), a filter (`select`) and a `loss`. A step is
    skipped if no row passes the filter, or if the gradient is not finite.

    Args:
        lr: The learning rate, used as given whatever the batch size. By default 2.5e-4 for a
            ConvNet with 100 classes or more and else 1e-3, scaled down for small batches.
        optimiser: "sgd", "nesterov" or "adam". By default Adam for a ConvNet with fewer than 100
            classes, and else SGD.
        momentum: Also Adam's β₁. Default 0.9.
        trains: "norms", the default, is the scale and shift of the normalisation layers.
            "lower-norms" leaves out a ResNet's `layer4`, or else the last quarter. "backbone" is
            all but the head, and "all" is everything.
        layers: Train only what lies under these module paths, such as `["blocks.*.norm1"]`. Default
            None.
        reset_every: The batches until it starts again; 1 is episodic. Default None, for never.
        prior: The source's share of BatchNorm's statistics; 1 leaves them alone. Default 0.
        min_rows: A batch of n rows uses a prior of at least 1 − n / `min_rows`; 1 gives the
            published rule. Default 16.

    Raises:
        UnsoundError: The model has no classes that exclude each other, it has no layer to train, no
            gradient reaches those layers, or "backbone" finds no linear head.
        ShiftguardError: `layers` matches nothing.
    """

    needs_company: ClassVar[bool] = False  # its loss compares the rows of a batch

    lr: Positive | None = None
    optimiser: Optimiser | None = None
    momentum: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.9
    trains: Scope = "norms"
    layers: tuple[str, ...] | None = None
    reset_every: Count | None = None

    weights: Tensor | None = streaming()  # θ; None is θ₀
    moments: State = streaming({})  # the optimiser's
    kept: float = streaming(1.0)  # the recent share of rows that passed the filter

    def bind(self, model: TappedModel) -> None:
        self.classes = model.softmax_classes(self.name)
        self.fork(model, trained_layers(model, self.trains, self.layers, self.name))
        groups = any(isinstance(layer, nn.GroupNorm) for layer in model.module.modules())
        self.convolutional = groups or bool(model.batch_norms)

    @property
    def few_classes(self) -> bool:
        """Whether a paper's settings for CIFAR-10 apply, rather than those for ImageNet."""
        return self.classes < 100

    def select(self, selection: Selection) -> Selection:
        """The filter. It runs without gradients, and by default keeps every row.

        Args:
            selection: The rows that may be learnt from.

        Returns:
            Those to take the step on.
        """
        return selection

    def loss(self, selection: Selection) -> Tensor:
        """What a step lowers.

        Args:
            selection: What `select` kept: one row or more.

        Returns:
            A scalar with a graph, as made from `selection.traced()`.
        """
        raise NotImplementedError

    def default_optimiser(self) -> Optimiser:
        """Returns the optimiser that is used if `optimiser` is None."""
        return "adam" if self.convolutional and self.few_classes else "sgd"

    def default_lr(self, rows: int) -> float:
        """Returns the rate for a batch of `rows` rows if `lr` is None: CIFAR's or ImageNet's."""
        if self.convolutional and not self.few_classes:
            return 2.5e-4 * min(1, rows / 32)
        return 1e-3 * min(1, rows / 64)

    def forward(self, feed: Feed) -> Signals:
        inputs = feed.inputs
        if self.frozen or (self.needs_company and self.is_lone_row(len(inputs))):
            return self.run(inputs, self.weights)
        weights = self.current_weights().requires_grad_()
        if self.rows_interact:
            with_graph = feed.learnable is None or bool(feed.learnable.all())
        else:
            with_graph = self.kept >= _WORTH_A_SECOND_PASS
        signals = self.run(inputs, weights if with_graph else weights.detach())
        selection = self._selection(feed, weights, signals)
        chosen = self.select(selection) if len(selection) > self.needs_company else None
        self.kept = (self.kept + len(chosen or ()) / len(inputs)) / 2
        if chosen is not None:
            self.learn(chosen)
        self.count_step()
        return without_graph(signals)

    def _selection(self, feed: Feed, weights: Tensor, signals: Signals) -> Selection:
        batch, allowed = replace(feed.inputs, keep_output=False), feed.may_learn(signals)
        rows = allowed.nonzero()[:, 0]
        if self.rows_interact and 0 < len(rows) < len(batch):
            # The other rows would reach the step through the statistics.
            batch = batch[rows]
            signals = self.run(batch, weights)
            rows = signals.finite().nonzero()[:, 0]
        elif len(rows) < len(batch) and not signals.finite().all():
            signals = signals.map(Tensor.detach)  # a NaN in the graph would spread backwards
        return Selection(self, weights, batch, signals, rows, signals.z.new_ones(len(rows)))

    def learn(self, selection: Selection) -> None:
        """Takes one step on the selection's `loss`, unless it is empty."""
        if len(selection):
            self.step(
                self.gradient(lambda: self.loss(selection), selection.weights), len(selection.batch)
            )

    def gradient(self, loss: Callable[[], Tensor], weights: Tensor) -> Tensor:
        """Returns the gradient of `loss()` with respect to `weights`."""
        with torch.enable_grad():
            return gradient_of(loss(), weights, self.network.model.dtype, self.name)

    def step(self, gradient: Tensor, rows: int) -> None:
        """Moves θ by the optimiser, at the rate for `rows` rows, if the gradient is finite."""
        if gradient.square().sum().isfinite():
            optimiser = self.optimiser or self.default_optimiser()
            self.moments, ahead = direction(optimiser, self.moments, gradient, self.momentum)
            self.weights = self.current_weights().sub(ahead, alpha=self.rate(rows))

    def rate(self, rows: int) -> float:
        """Returns the learning rate for a batch of `rows` rows."""
        return self.lr or self.default_lr(rows)

    def count_step(self) -> None:
        """Counts a batch, and starts again if `reset_every` says so."""
        self.steps += 1
        if self.reset_every and self.steps % self.reset_every == 0:
            self.restart()

    def restart(self) -> None:
        """Goes back to the source model in mid-stream."""
        steps, has_had_company = self.steps, self.has_had_company
        self.reset()
        self.steps, self.has_had_company = steps, has_had_company

    def current_weights(self) -> Tensor:
        """Returns θ as one flat tensor, without a graph."""
        return self.network.source_weights() if self.weights is None else self.weights.detach()

    def named_weights(self) -> dict[str, Tensor]:
        """Returns the trained parameters as they are now, by their names in the model."""
        return self.network.named(self.current_weights())
