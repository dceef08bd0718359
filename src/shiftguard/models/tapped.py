"""Running our own copy of the user's model: inputs in, `Signals` out."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from shiftguard.core import Column, Head, Inputs, Signals
from shiftguard.core.head import Task
from shiftguard.core.signals import ENCODER
from shiftguard.errors import OutOfMemoryError, UnsoundError, require
from shiftguard.modalities.text.windows import merge_windows
from shiftguard.models import first_trace, towers
from shiftguard.models.accelerate.accelerator import Accelerator
from shiftguard.models.accelerate.int8 import Int8
from shiftguard.models.copies import structural_copy
from shiftguard.models.probe import NamedProbe
from shiftguard.models.runner import Need, Run, Runner
from shiftguard.models.tap import Taps
from shiftguard.models.tracing import repeated

__all__ = ["EncoderFeatures", "Need", "Run", "TappedModel"]


@dataclass(frozen=True)
class EncoderFeatures(Need):
    """The second encoder's features. It cuts texts its own way, so it takes the whole batch."""

    joins_the_pass = False


@dataclass(frozen=True)
class BatchNeed(Need):
    """What takes whole rows and calls of its own, after the model's pass."""

    joins_the_pass = False

    def gather(
        self, model: "TappedModel", inputs: Inputs, signals: Signals
    ) -> Mapping[str, Column]:
        raise NotImplementedError


@dataclass(eq=False)
class TappedModel(Runner):
    encoder: "TappedModel | None" = None  # a second, general one, which sees the same rows
    shares_inputs: bool = False  # of such an encoder: it takes the tensors of the guard's model
    int8: Int8 | None = None  # which makes every pass, once `fit` has made it

    def __post_init__(self) -> None:
        super().__post_init__()
        self._twin_shows: dict[tuple[Need, ...], bool] = {}
        self.accelerator: Accelerator | None = None

    @property
    def encoder_needs(self) -> tuple[Need, ...]:
        return (EncoderFeatures(),) if self.encoder else ()

    @property
    def classes(self) -> list[str] | None:
        if self.class_names is None and self.logit_task:
            return list(map(str, range(self.logit_count)))
        return self.class_names

    @property
    def has_learnt_classes(self) -> bool:
        """Whether its classes are a probe's labels, and not names that the user has given."""
        return self.probe is not None and not isinstance(self.probe, NamedProbe)

    @property
    def answers(self) -> list[str]:
        """The columns of a verdict that the model gives."""
        task = self.logit_task
        if task is None and self.signature is None and self.classes:  # it has seen no row yet
            task = self.task or "classification"
        chooses = ["label", "confidence"] if task == "classification" else []
        return ["logits", *chooses] if task else []

    @property
    def title(self) -> str:
        return self.name or type(self.module).__name__

    @property
    def has_engine(self) -> bool:
        return bool(self.int8 or (self.accelerator and self.accelerator.is_on))

    @property
    def rows_interact(self) -> bool:
        return any(layer.training or layer.running_var is None for layer in self.batch_norms)

    def softmax_classes(self, method: str) -> int:
        """How many classes there are, for a method that needs them to exclude each other."""
        if self.logit_task is None:
            raise UnsoundError(
                f"{method} needs logits, and this model is an encoder. Fit on labelled data, so "
                'that a probe is learnt, or pass task="classification" if it does return logits.'
            )
        if self.logit_task != "classification":
            raise UnsoundError(
                f"{method} assumes one class for each input, and this is a {self.logit_task} "
                "model. Choose a method that works on features, such as mahalanobis++, knn or neo."
            )
        return self.logit_count

    def softmax_head(self, method: str) -> Head:
        """The head, for a method that needs its weights too."""
        if self.head is None and self.logit_task:
            raise UnsoundError(
                f"{method} needs the weights of a linear head, and no single linear layer gives "
                "this model's logits. Choose a method that reads logits or features, such as "
                'auto, or learn a linear head from labels with head="probe".'
            )
        self.softmax_classes(method)
        assert self.head is not None
        return self.head

    def with_probe(self, probe: Head | None, classes: list[str] | None) -> Self:
        """The same model with its head replaced or, for None, taken off."""
        other = copy.copy(self)
        other.probed, other.probe, other.own_head, other.class_names = True, probe, None, classes
        return other

    def with_own_words(self, classes: Sequence[str] | None, task: Task | None) -> Self:
        """The same model, where what the user has said outranks what its library declares."""
        other = copy.copy(self)
        if self.probed or task == "embedding":
            other.class_names = None if classes is None else list(map(str, classes))
        elif task and not classes and towers.is_contrastive_tower(self.module):
            other.class_names = list(map(str, range(getattr(self.module, "num_classes", 0))))
        return other

    def for_fitting(self) -> Self:
        """The model without what an earlier fit has taught it."""
        self.require_unchanged(exactly=True)
        other = self
        if self.probed:
            other = self.with_probe(None, None if self.has_learnt_classes else self.class_names)
        if self.signature is not None:  # the new data may have another shape
            other = copy.copy(other)
            other.example = other.signature = other.twin = other.width = other.int8 = None
            other.encoder = self.encoder and self.encoder.for_fitting()
        return other

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """The model on another device or in another precision."""
        self.require_unchanged()
        module = structural_copy(self.module)._apply(convert)
        probe = self.probe and self.probe._apply(convert)
        site = self.site and copy.deepcopy(self.site)._apply(convert)
        encoder = self.encoder and self.encoder.converted(convert)
        return replace(
            self, module=module, probe=probe, site=site, encoder=encoder, example=None, twin=None
        )

    def fork(self) -> Self:
        """A copy whose modules an adapter may change. It must clone what it writes to."""
        if self.precision == "int8":
            raise UnsoundError(
                "This adapter changes the model's layers, which int8 has fixed. Leave out "
                'precision="int8", or choose an adapter of the head, such as neo.'
            )
        return self.in_place()

    def in_place(self) -> Self:
        """A copy that runs its own module, and no copy of that."""
        fork = replace(self, module=structural_copy(self.module), twin=None)
        fork.taps, fork._twin_shows = Taps(fork.module, in_place=True), self._twin_shows
        return fork

    def require_unchanged(self, exactly: bool = False) -> None:
        """Refuses weights that have changed. With `exactly` it reads them all, and not a sample."""
        # A model by name is in no user's hands, and an engine has its own copy of a mapped file.
        self.watch.require_unchanged(exactly, sample=not (self.name and self.has_engine))
        if self.encoder:
            self.encoder.require_unchanged(exactly)

    def trace(self, inputs: Inputs) -> None:
        """Finds the head and builds the twin, from the first rows that the model is given."""
        if self.example is None:
            self._twin_shows = {}
            first_trace.trace(self, inputs)
            may = self.accelerate and self.is_plain_cpu and self.precision != "int8"
            self.accelerator = Accelerator() if may else None
        if self.encoder and self.encoder.example is None and inputs.encoder is not None:
            self.encoder.trace(inputs.encoder)

    def __call__(self, inputs: Inputs, needs: Collection[Need] = ()) -> Signals:
        """Keeps a graph if the caller has gradients switched on. A compiler can trace it."""
        self.trace(inputs)
        own = [need for need in needs if need.joins_the_pass]
        signals = self._own_signals(replace(inputs, encoder=None), own)
        if any(isinstance(need, EncoderFeatures) for need in needs):
            signals = replace(signals, extras={**signals.extras, ENCODER: self._encoded(inputs)})
        for need in needs:
            if isinstance(need, BatchNeed):
                more = need.gather(self, inputs, signals)
                signals = replace(signals, extras={**signals.extras, **more})
        return signals

    def _encoded(self, inputs: Inputs) -> Tensor:
        assert self.encoder is not None
        require(
            inputs.encoder is not None or self.encoder.shares_inputs,
            "The encoder reads files or texts with its own preprocessing, and these are only the "
            "model's tensors. Call a Guard on the files or texts, or leave encoder= out.",
        )
        given = replace(inputs, keep_output=False) if inputs.encoder is None else inputs.encoder
        with torch.no_grad():
            return self.encoder(given).features

    def _own_signals(self, inputs: Inputs, needs: Collection[Need]) -> Signals:
        inputs = inputs.to(self.device, self.dtype)
        as_given = inputs.keep_output or torch.compiler.is_compiling()
        if as_given or self.rows_interact:
            run = self.int8.run(self, inputs, needs) if self.int8 else self.run(inputs, needs)
            return merge_windows(gathered(run, needs), inputs)
        taps, (parts, order) = self._twin_for(needs), self.modality.split(inputs)
        signals = Signals.concatenate([self._in_any_size(part, needs, taps) for part in parts])
        if order is not None:
            signals = signals[order.argsort().to(self.device)]
        return merge_windows(signals, inputs)

    def _twin_for(self, needs: Collection[Need]) -> Taps | None:
        if not self.twin or torch.is_grad_enabled() or any(x.recorded_layers() for x in needs):
            return None
        pooling = tuple(need for need in needs if need.pooled_layers())
        if pooling not in self._twin_shows:
            self._twin_shows[pooling] = not pooling or first_trace.twin_shows(self, pooling)
        return self.twin if self._twin_shows[pooling] else None

    def _in_any_size(self, inputs: Inputs, needs: Collection[Need], taps: Taps | None) -> Signals:
        """Rows do not interact, so a batch that the model cannot take may be doubled or halved."""
        entries = len(inputs.main)
        if entries == 1 and self.in_pairs:
            return self._gather(repeated(inputs, 2), needs, taps)[:1]
        try:
            return self._gather(inputs, needs, taps)
        except OutOfMemoryError:
            if entries == 1:
                raise
        halves = map(inputs.entries, (slice(entries // 2), slice(entries // 2, None)))
        return Signals.concatenate([self._in_any_size(half, needs, taps) for half in halves])

    def _gather(self, inputs: Inputs, needs: Collection[Need], taps: Taps | None) -> Signals:
        if self.int8:
            return self._in_int8(self.int8, inputs, needs)
        eager = partial(self.run, inputs, needs, taps)
        if self.accelerator and not torch.is_grad_enabled() and all(x.portable for x in needs):
            return gathered(self.accelerator(self, inputs, needs, eager), needs)
        return gathered(eager(), needs)

    def _in_int8(self, int8: Int8, inputs: Inputs, needs: Collection[Need]) -> Signals:
        """A row far outside the graph's ranges gets the module's own answer."""
        rounded = gathered(int8.run(self, inputs, needs), needs)
        if not (int8.limits and (beyond := int8.beyond(inputs)).any()):
            return rounded
        both = Signals.concatenate([rounded, gathered(self.run(inputs, needs), needs)])
        return both[torch.arange(len(beyond)) + len(beyond) * beyond]


def gathered(run: Run, needs: Collection[Need]) -> Signals:
    """Its signals, with what the needs read from it."""
    if not needs:
        return run.signals
    extras = {name: column for need in needs for name, column in need.read(run).items()}
    signals = run.signals if torch.is_grad_enabled() else run.signals.map(Tensor.detach)
    return replace(signals, extras=extras, output=run.signals.output)
