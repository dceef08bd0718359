"""Running our own copy of the user's model: inputs in, `Signals` out."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from shiftguard.core import Column, Head, Inputs, Signals, widen
from shiftguard.core.head import Task
from shiftguard.errors import UnsoundError, require
from shiftguard.modalities import Modality
from shiftguard.modalities.text.windows import merge_windows
from shiftguard.models.accelerate.folding import fast_twin
from shiftguard.models.copies import structural_copy
from shiftguard.models.heads import HeadSite, find_head, main_output
from shiftguard.models.pooling import Pooling
from shiftguard.models.tap import Calls, Taps


@dataclass(frozen=True)
class Run:
    """One pass of the model over a few rows or windows."""

    model: "TappedModel"
    inputs: Inputs
    output: Any
    calls: Calls
    signals: Signals


@dataclass(frozen=True)
class Need:
    """Something that a method wants in `Signals.extras`. Equal needs are gathered once."""

    gradients: ClassVar[bool] = False  # the pass keeps a graph from the recorded layers on
    uses_logits: ClassVar[bool] = False  # so a probe must be fitted before it is gathered

    def recorded_layers(self) -> tuple[str, ...]:
        return ()

    def read(self, run: Run) -> Mapping[str, Column]:
        """Over the windows of a long text, tensors are averaged and ragged columns joined."""
        raise NotImplementedError


@dataclass(eq=False)
class TappedModel:
    module: nn.Module  # a structural copy
    name: str | None  # what it can be loaded by
    modality: Modality
    class_names: list[str] | None = None
    task: Task | None = None  # where the model declares that it has a head
    pooling: Pooling | None = None  # where it declares that it has none
    entry: str = ""  # the submodule that takes the inputs, such as a generator's encoder
    head_path: str | None = None  # the user's choice
    probed: bool = False  # the model's own head gives way to `probe`
    probe: Head | None = None
    precision: str | None = None  # what the weights were cast to, if the user asked

    # Set by `trace`.
    example: Inputs | None = field(default=None, repr=False)
    signature: dict[str, Any] | None = None
    site: HeadSite | None = None
    own_head: Head | None = None
    twin: Taps | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.taps = Taps(self.module)
        self._weights = [*self.module.parameters(), *self.module.buffers()]
        self._edits = self._count_edits()
        self.batch_norms = [x for x in self.module.modules() if isinstance(x, _BatchNorm)]
        floats = (x for x in self._weights if x.is_floating_point())
        reference = next(floats, torch.empty(0))
        self.device, self.dtype = reference.device, reference.dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def head(self) -> Head | None:
        return self.probe or self.own_head

    @property
    def classes(self) -> list[str] | None:
        if self.class_names is None and self.head:
            return list(map(str, range(self.head.classes)))
        return self.class_names

    @property
    def answers(self) -> list[str]:
        """The columns of a verdict that the model gives."""
        task = self.head.task if self.head else self.task or "classification"
        chooses = ["label", "confidence"] if task == "classification" else []
        return ["logits", *chooses] if self.classes else []

    @property
    def title(self) -> str:
        return self.name or type(self.module).__name__

    @property
    def rows_interact(self) -> bool:
        return any(layer.training or layer.running_var is None for layer in self.batch_norms)

    def softmax_head(self, method: str) -> Head:
        """The head, for a method that needs classes which exclude each other."""
        if self.head is None:
            raise UnsoundError(
                f"{method} needs a linear head, and this model has none. Fit on labelled data, so "
                "that a probe is learnt, or name the layer with head=."
            )
        if self.head.task != "classification":
            raise UnsoundError(
                f"{method} assumes one class for each input, and this is a {self.head.task} model. "
                "Choose a method that works on features, such as mahalanobis++, knn or neo."
            )
        return self.head

    def with_probe(self, probe: Head | None, classes: list[str] | None) -> Self:
        """The same model with its head replaced or, for None, taken off."""
        other = copy.copy(self)
        other.probed, other.probe, other.own_head, other.class_names = True, probe, None, classes
        return other

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """The model on another device or in another precision."""
        module = structural_copy(self.module)._apply(convert)
        probe = self.probe and self.probe._apply(convert)
        return replace(self, module=module, probe=probe, example=None, twin=None)

    def fork(self) -> Self:
        """A copy whose modules an adapter may change. It must clone what it writes to."""
        fork = replace(self, module=structural_copy(self.module), twin=None)
        fork.taps = Taps(fork.module, in_place=True)
        return fork

    def require_unchanged(self) -> None:
        require(
            self._count_edits() == self._edits,
            "The model's weights changed after shiftguard wrapped it. Wrap it, and fit, again.",
        )

    def _count_edits(self) -> int:
        return sum(tensor._version for tensor in self._weights)

    def trace(self, inputs: Inputs) -> None:
        """Finds the head and builds the twin, from the first rows that the model is given."""
        if self.example is not None:
            return
        example = replace(inputs[torch.arange(min(2, len(inputs)))], keep_output=False)
        example = example.to(self.device, self.dtype)
        example = example.with_main(example.main.clone())
        site = self.site
        if site is None and (self.head_path is not None or not self.pooling):
            site = find_head(self.module, self.entry, example, self.head_path, bool(self.task))
        self.attach(site)
        if not inputs.keep_output:
            self.twin = fast_twin(self.module, self.entry, example, site.path if site else None)
        self.signature = example.signature()
        self.example = example

    def attach(self, site: HeadSite | None) -> None:
        self.site = site
        if site is None or self.probed:
            return
        self.own_head = site.head(self.module, self.task or "classification")
        names, count = self.class_names, self.own_head.classes
        if names and len(names) == 1 and count == 2:
            self.class_names = names = [f"not {names[0]}", names[0]]
        require(
            names is None or len(names) == count,
            f"There are {len(names or ())} class names for the model's {count} classes.",
        )

    def __call__(self, inputs: Inputs, needs: Collection[Need] = ()) -> Signals:
        """Keeps a graph if the caller has gradients switched on. A compiler can trace it."""
        self.trace(inputs)
        inputs = inputs.to(self.device, self.dtype)
        as_given = inputs.keep_output or torch.compiler.is_compiling()
        hooked = torch.is_grad_enabled() or any(need.recorded_layers() for need in needs)
        taps = None if as_given or hooked else self.twin
        whole = as_given or self.rows_interact
        parts, order = ([inputs], None) if whole else self.modality.split(inputs)
        signals = Signals.concatenate([self._gather(part, needs, taps) for part in parts])
        if order is not None:
            signals = signals[order.argsort().to(self.device)]
        return merge_windows(signals, inputs)

    def _gather(self, inputs: Inputs, needs: Collection[Need], taps: Taps | None) -> Signals:
        """One call of the module, with what the needs read from it."""
        run = self.run(inputs, needs, taps)
        if not needs:
            return run.signals
        extras = {name: column for need in needs for name, column in need.read(run).items()}
        signals = run.signals if torch.is_grad_enabled() else run.signals.map(Tensor.detach)
        return replace(signals, extras=extras, output=run.signals.output)

    def run(self, inputs: Inputs, needs: Collection[Need] = (), taps: Taps | None = None) -> Run:
        """One call of the module, on inputs that are already on its device."""
        paths = [path for need in needs for path in need.recorded_layers()]
        traced = [path for need in needs if need.gradients for path in need.recorded_layers()]
        paths += [self.site.path] if self.site else []
        with torch.set_grad_enabled(torch.is_grad_enabled() or bool(traced)):
            output, calls = (taps or self.taps).call(self.entry, inputs, paths, traced)
            features, logits = self._read(inputs, output, calls)
        signals = Signals(features, logits, output=output if inputs.keep_output else None)
        return Run(self, inputs, output, calls, signals)

    def _read(self, inputs: Inputs, output: Any, calls: Calls) -> tuple[Tensor, Tensor | None]:
        logits = None
        if self.site:
            features, logits = self.site.read(calls[self.site.path][-1], output)
        elif self.pooling:
            features = self.pooling(output, inputs.mask)
        else:
            features = main_output(output)
            require(
                isinstance(features, Tensor) and sum(size > 1 for size in features.shape[1:]) == 1,
                "The model returns neither logits from a linear layer nor one vector for each "
                "input. Wrap it in a module that does, or name its head with head=.",
            )
            features = widen(features.flatten(1))
        if self.probe:
            return features, self.probe(features)
        if self.own_head is None or logits is None:
            return features, None
        single = logits.shape[1] < self.own_head.classes
        return features, F.pad(logits, (1, 0)) if single else logits
