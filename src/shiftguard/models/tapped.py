"""Running our own copy of the user's model: inputs in, `Signals` out."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from shiftguard.core import Column, Head, Inputs, Signals, widen
from shiftguard.core.head import Task
from shiftguard.errors import OutOfMemoryError, ShiftguardError, UnsoundError, require
from shiftguard.modalities import Modality
from shiftguard.modalities.text.windows import merge_windows
from shiftguard.models import randomness, towers
from shiftguard.models.accelerate.folding import fast_twin, foldable_layers
from shiftguard.models.accelerate.quick_linear import QuickLinear
from shiftguard.models.copies import structural_copy
from shiftguard.models.failures import unsupported
from shiftguard.models.head_search import HeadSearch, is_one_vector_each
from shiftguard.models.heads import HeadSite, main_output, tensors_in
from shiftguard.models.pooling import Pooling
from shiftguard.models.probe import NamedProbe
from shiftguard.models.tap import Calls, Taps
from shiftguard.models.tracing import alike, first_rows, repeated, varied
from shiftguard.models.weights import WeightWatch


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


@dataclass(frozen=True)
class _Layers(Need):
    paths: tuple[str, ...]

    def recorded_layers(self) -> tuple[str, ...]:
        return self.paths


@dataclass(eq=False)
class TappedModel:
    module: nn.Module  # a structural copy
    name: str | None  # what it can be loaded by
    modality: Modality
    class_names: list[str] | None = None
    task: Task | None = None  # where the model or the user declares what its output is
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
    width: int | None = None  # of the features
    in_pairs: bool = False  # it drops the batch's axis from a lone row, so that is run twice

    def __post_init__(self) -> None:
        self.taps, self.watch = Taps(self.module), WeightWatch(self.module)
        self.batch_norms = [x for x in self.module.modules() if isinstance(x, _BatchNorm)]
        weights = (*self.module.parameters(), *self.module.buffers())
        reference = next((x for x in weights if x.is_floating_point()), torch.empty(0))
        self.device, self.dtype = reference.device, reference.dtype

    @property
    def head(self) -> Head | None:
        """The probe, or else the model's own head if that is linear."""
        return self.probe or self.own_head

    @property
    def logit_task(self) -> Task | None:
        """What the logits mean, or None if there are none. The head need not be linear."""
        if self.head:
            return self.head.task
        if self.probed or not (self.site and self.site.outputs):
            return None
        return self.site.task(self.task, self.site.outputs)

    @property
    def logit_count(self) -> int:
        if self.head or not (self.logit_task and self.site and self.site.outputs):
            return self.head.classes if self.head else 0
        return max(self.site.outputs, 2 if self.logit_task == "classification" else 1)

    @property
    def classes(self) -> list[str] | None:
        if self.class_names is None and self.logit_task:
            return list(map(str, range(self.logit_count)))
        return self.class_names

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
        kind = type(self.module)
        return self.name or (nn.Linear if kind is QuickLinear else kind).__name__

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
            named = self.probe is None or isinstance(self.probe, NamedProbe)
            other = self.with_probe(None, self.class_names if named else None)
        if self.signature is not None:  # the new data may have another shape
            other = copy.copy(other)
            other.example = other.signature = other.twin = other.width = None
        return other

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Self:
        """The model on another device or in another precision."""
        self.require_unchanged()
        module = structural_copy(self.module)._apply(convert)
        probe = self.probe and self.probe._apply(convert)
        site = self.site and copy.deepcopy(self.site)._apply(convert)
        return replace(self, module=module, probe=probe, site=site, example=None, twin=None)

    def fork(self) -> Self:
        """A copy whose modules an adapter may change. It must clone what it writes to."""
        fork = replace(self, module=structural_copy(self.module), twin=None)
        fork.taps = Taps(fork.module, in_place=True)
        return fork

    def require_unchanged(self, exactly: bool = False) -> None:
        """Refuses weights that have changed. With `exactly` it reads them all, and not a sample."""
        self.watch.require_unchanged(exactly)

    def trace(self, inputs: Inputs) -> None:
        """Finds the head and builds the twin, from the first rows that the model is given."""
        if self.example is not None:
            return
        example = first_rows(inputs, self.signature).to(self.device, self.dtype)
        foldable = foldable_layers(self.module) * (example.are_images and not inputs.keep_output)
        pair = repeated(example, 2)
        pair = varied(pair) if foldable else pair
        call = cache(lambda *paths: self.taps.call(self.entry, pair, paths))  # for all checks
        randomness.switch_off_masking(self.module)
        with torch.no_grad(), randomness.generators_kept(self.device):
            # A saved guard keeps the head, or the lack of one, that it was fitted with.
            self.attach(self.site if self.site or self.signature else self._find_head(pair, call))
            self.width, head = None, [self.site.path] if self.site else []
            expected = Signals(*self._read(pair, *call(*head)))
            needs = [_Layers(tuple(foldable))]
            lone = self._alone(repeated(pair, 1), needs)
            first, self.in_pairs = lone or self.run(pair, needs), lone is None
            randomness.require_repeatable(
                lambda: self.run(first.inputs).signals, first.signals, self.dtype, self.device
            )
            if foldable:
                other = pair if lone else varied(repeated(example, 3))
                self.twin = self._twin(first, other, expected if lone else self.run(other).signals)
        self.width = expected.features.shape[1]
        self.signature, self.example = example.signature(), example

    def _alone(self, row: Inputs, needs: Collection[Need]) -> Run | None:
        """The pass over one row, or None if that loses the rows' axis, as after a `.squeeze()`."""
        try:
            run = self.run(row, needs)
        except ShiftguardError:
            return None
        tensors = [main_output(run.output)]
        if self.site:
            tensors = [self.site.result(run.output), *run.calls[self.site.path][-1]]
        return None if any(isinstance(x, Tensor) and x.shape[:1] != (1,) for x in tensors) else run

    def _twin(self, smallest: Run, other: Inputs, expected: Signals) -> Taps | None:
        def agrees(twin: Taps) -> bool:
            batches = (smallest.inputs, smallest.signals), (other, expected)
            return all(alike(self.run(x, (), twin).signals, y, self.dtype) for x, y in batches)

        head = self.site and self.site.path
        calls = {path: seen for path, seen in smallest.calls.items() if path != head}
        return fast_twin(self.module, calls, agrees)

    def _find_head(self, example: Inputs, call: Callable[[str], Any]) -> HeadSite | None:
        if self.head_path is not None:
            require(self.task != "embedding", 'head= names logits, so drop it or task="embedding".')
        elif self.task == "embedding" or self.pooling:
            return None
        else:
            named = len(self.class_names or ()) == getattr(self.module, "num_classes", 0)
            if towers.lacks_classifier(self.module):
                self.class_names = None if named else self.class_names  # not the old head's
                return None
            if towers.is_contrastive_tower(self.module) and not named:
                return None
        names = len(self.class_names) if self.class_names and not self.probed else None
        search = HeadSearch(self.module, self.entry, example, call, self.task, names, self.probed)
        return search.find(self.head_path)

    def attach(self, site: HeadSite | None) -> None:
        self.site = site
        self.watch.seal()
        if site is None or self.probed:
            return
        self.own_head = site.head(self.module, self.task) if site.is_linear else None
        names, count = self.class_names, self.logit_count
        if names and len(names) == 1 and count == 2:
            self.class_names = names = [f"not {names[0]}", names[0]]
        require(
            names is None or len(names) == count,
            f"There are {len(names or ())} class names for the model's {count} classes. If it is "
            'an encoder, pass head="probe" to learn these classes.',
        )

    def __call__(self, inputs: Inputs, needs: Collection[Need] = ()) -> Signals:
        """Keeps a graph if the caller has gradients switched on. A compiler can trace it."""
        self.trace(inputs)
        inputs = inputs.to(self.device, self.dtype)
        as_given = inputs.keep_output or torch.compiler.is_compiling()
        if as_given or self.rows_interact:
            return merge_windows(self._gather(inputs, needs, None), inputs)
        hooked = torch.is_grad_enabled() or any(need.recorded_layers() for need in needs)
        taps, (parts, order) = None if hooked else self.twin, self.modality.split(inputs)
        signals = Signals.concatenate([self._in_any_size(part, needs, taps) for part in parts])
        if order is not None:
            signals = signals[order.argsort().to(self.device)]
        return merge_windows(signals, inputs)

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
        logits, rows = None, inputs.main.shape[0]
        if self.site:
            require(
                self.site.path in calls,
                f"The model did not call its head {self.site.path!r} on these inputs. One that "
                "takes different ways for different inputs cannot be guarded.",
            )
            features, logits = self.site.read(calls[self.site.path][-1], output, rows, inputs.mask)
        elif self.pooling:
            features = self.pooling(output, inputs.mask)
        else:
            features = main_output(output)
            squeezed = isinstance(features, Tensor) and features.ndim == 1 and rows == 1
            if not (squeezed or (is_one_vector_each(features, rows) and features.ndim > 1)):
                raise unsupported(features, tensors_in(output))
            features = widen(features.reshape(rows, -1))
        if self.width not in (None, features.shape[1]):
            raise ShiftguardError(
                f"Inputs of shape {tuple(inputs.main.shape)} give features of width "
                f"{features.shape[1]}, and the guard's have width {self.width}. Pass inputs of "
                "the shape that it was fitted on."
            )
        if self.probe:
            return features, self.probe(features)
        if self.probed or logits is None:
            return features, None
        single = logits.shape[1] < self.logit_count
        return features, F.pad(logits, (1, 0)) if single else logits
