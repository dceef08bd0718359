"""Our own copy of the user's model: inputs in, `Signals` out."""

import copy
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from shiftguard.data import Modality
from shiftguard.errors import ShiftguardError, UnsoundError, first_line, require
from shiftguard.models import pieces
from shiftguard.models.copies import structural_copy
from shiftguard.models.discovery import HeadSite, could_be_head, find_head, main_output
from shiftguard.models.folding import folded, is_foldable
from shiftguard.models.head import Head, Task
from shiftguard.models.inputs import Inputs
from shiftguard.models.pooling import Pooling
from shiftguard.models.preprocessing import Preprocess
from shiftguard.models.tap import Calls, Need, Run, recording, submodule
from shiftguard.signals import Signals, widen


@dataclass(eq=False)
class TappedModel:
    module: nn.Module  # a structural copy
    name: str | None = None  # what it can be loaded by
    preprocess: Preprocess | None = None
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
    twin: nn.Module | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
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
    def modality(self) -> Modality:
        return self.preprocess.modality if self.preprocess else None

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
        return replace(self, module=structural_copy(self.module), twin=None)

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
        self.attach(self.site or self._find_site(example))
        self.twin = None if inputs.keep_output else self._build_twin(example)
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

    def _find_site(self, example: Inputs) -> HeadSite | None:
        if self.pooling and self.head_path is None:
            return None
        scratch = structural_copy(self.module)  # keeps the many hooks off the copy that we run
        paths = [path for path, layer in scratch.named_modules() if could_be_head(layer)]
        if self.head_path is not None:
            layer = submodule(scratch, self.head_path)
            require(
                could_be_head(layer),
                f"head={self.head_path!r} is a {type(layer).__name__}. Name a Linear layer.",
            )
            paths = [self.head_path]
        output, calls = self._call(scratch, example, paths)
        site = find_head(calls, output)
        if self.head_path is not None:
            require(calls, f"head={self.head_path!r} is never called. Name the layer that is.")
            return site or HeadSite(self.head_path)
        require(
            site or not self.task,
            "No single linear layer produces this model's logits. Name the one to use with "
            f"head= (--head); the last ones are {list(calls)[-3:]}.",
        )
        return site

    def _build_twin(self, example: Inputs) -> nn.Module | None:
        paths = [path for path, layer in self.module.named_modules() if is_foldable(layer)]
        if len(paths) < 4 or not example.are_images:
            return None
        example = example.entries(slice(1))
        expected = self.run(example).signals.features
        calls = self._call(structural_copy(self.module), example, paths)[1]
        rounding = max(1e-4, 8 * torch.finfo(self.dtype).eps)
        for pack in (True, False):
            # A model that reads a layer's weight cannot be packed, nor one with a `.view` folded.
            with suppress(ShiftguardError, AttributeError):
                twin = folded(self.module, calls, pack)
                features = self.run(example, module=twin).signals.features
                if (features - expected).norm() <= rounding * expected.norm():
                    return twin
        return None

    def __call__(self, inputs: Inputs, needs: Collection[Need] = ()) -> Signals:
        """Keeps a graph if the caller has gradients switched on."""
        self.trace(inputs)
        inputs = inputs.to(self.device, self.dtype)
        plain = not torch.is_grad_enabled() and not any(x.recorded_layers() for x in needs)
        whole = inputs.keep_output or self.rows_interact
        parts, order = ([inputs], None) if whole else pieces.split(inputs)
        module = self.twin if plain and not inputs.keep_output else None
        signals = Signals.concatenate([self.gather(part, needs, module) for part in parts])
        if order is not None:
            signals = signals[order.argsort().to(self.device)]
        return pieces.merge_windows(signals, inputs)

    def gather(
        self, inputs: Inputs, needs: Collection[Need], module: nn.Module | None = None
    ) -> Signals:
        """One call of the module, with what the needs read from it."""
        run = self.run(inputs, needs, module)
        if not needs:
            return run.signals
        extras = {name: column for need in needs for name, column in need.read(run).items()}
        signals = run.signals if torch.is_grad_enabled() else run.signals.map(Tensor.detach)
        return replace(signals, extras=extras, output=run.signals.output)

    def run(
        self, inputs: Inputs, needs: Collection[Need] = (), module: nn.Module | None = None
    ) -> Run:
        """One call of the module, on inputs that are already on its device."""
        paths = [path for need in needs for path in need.recorded_layers()]
        traced = [path for need in needs if need.gradients for path in need.recorded_layers()]
        paths += [self.site.path] if self.site else []
        with torch.set_grad_enabled(torch.is_grad_enabled() or bool(traced)):
            output, calls = self._call(module or self.module, inputs, paths, traced)
            features, logits = self._read(inputs, output, calls)
        signals = Signals(features, logits, output=output if inputs.keep_output else None)
        return Run(self, inputs, output, calls, signals)

    def _call(
        self, module: nn.Module, inputs: Inputs, paths: Sequence[str], traced: Sequence[str] = ()
    ) -> tuple[Any, Calls]:
        with recording(module, paths, traced) as calls:
            try:
                return module.get_submodule(self.entry)(*inputs.args, **inputs.kwargs), calls
            except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
                raise ShiftguardError(
                    f"The model failed on {str(inputs.main.dtype).removeprefix('torch.')} inputs "
                    f"of shape {tuple(inputs.main.shape)}: {first_line(error)}. "
                    "Check the data and the preprocessing."
                ) from error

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
