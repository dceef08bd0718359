"""One call of our copy of the user's module, and what is read from it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from shiftguard.core import Column, Head, Inputs, Signals, widen
from shiftguard.core.head import Task
from shiftguard.core.threads import all_threads
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Modality
from shiftguard.models import quick_products
from shiftguard.models.failures import unsupported
from shiftguard.models.head_search import is_one_vector_each
from shiftguard.models.heads import HeadSite, main_output, tensors_in
from shiftguard.models.pooling import Pooling
from shiftguard.models.tap import Calls, Taps
from shiftguard.models.weights import WeightWatch

T = TypeVar("T")


@dataclass(frozen=True)
class Run:
    """One pass of the model over a few rows or windows."""

    model: "Runner"
    inputs: Inputs
    output: Any
    calls: Calls
    signals: Signals
    pooled: Mapping[tuple["Need", str], Tensor]  # by the need and the layer's path


@dataclass(frozen=True)
class Need:
    """Something that a method wants in `Signals.extras`. Equal needs are gathered once."""

    gradients: ClassVar[bool] = False  # the pass keeps a graph from the recorded layers on
    uses_logits: ClassVar[bool] = False  # so a probe must be fitted before it is gathered
    # `read` takes no more of the run than its signals, what was pooled, and the main output of a
    # recorded layer. So another runtime than PyTorch can make the pass.
    portable: ClassVar[bool] = False
    joins_the_pass: ClassVar[bool] = True  # and does not make calls of its own after it

    def recorded_layers(self) -> tuple[str, ...]:
        return ()

    def pooled_layers(self) -> tuple[str, ...]:
        """Layers of which `pool` keeps all that is wanted. They cost no copy, nor the twin."""
        return ()

    def gives_features(self) -> bool:
        """Whether it adds a vector to each row's own."""
        return bool(self.pooled_layers())

    def pool(self, output: Any, inputs: Inputs) -> Tensor:
        """A new tensor for `Run.pooled`, made before a later layer can overwrite `output`."""
        raise NotImplementedError

    def read(self, run: Run) -> Mapping[str, Column]:
        """Over the windows of a long text, tensors are averaged and ragged columns joined."""
        raise NotImplementedError


@dataclass(eq=False)
class Runner:
    """A module, with what is known of its head."""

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
    is_second: bool = False  # it is the encoder beside a guard's model
    accelerate: bool = True
    settings: str | None = None  # the digest of the files that it was built from

    # Set by `trace`.
    example: Inputs | None = field(default=None, repr=False)
    signature: dict[str, Any] | None = None
    site: HeadSite | None = None
    own_head: Head | None = None
    twin: Taps | None = field(default=None, repr=False)
    # For each convolution, the BatchNorm layer that it feeds and nothing else, if there is one.
    folds: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    width: int | None = None  # of the features
    in_pairs: bool = False  # it drops the batch's axis from a lone row, so that is run twice

    def __post_init__(self) -> None:
        self.taps, self.watch = Taps(self.module), WeightWatch(self.module)
        self.facts: dict[str, Any] = {}
        self.batch_norms = [x for x in self.module.modules() if isinstance(x, _BatchNorm)]
        weights = (*self.module.parameters(), *self.module.buffers())
        reference = next((x for x in weights if x.is_floating_point()), torch.empty(0))
        self.device, self.dtype = reference.device, reference.dtype
        self.modality = self.modality.on_device(self.device)
        self.is_plain_cpu = reference.is_cpu and self.dtype == torch.float32
        self._quickens = self.is_plain_cpu and quick_products.pays(self.module)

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

    def fact(self, name: str, find: Callable[[nn.Module], T]) -> T:
        """What `find` tells of the module's structure. It is asked once."""
        if name not in self.facts:
            self.facts[name] = find(self.module)
        found: T = self.facts[name]
        return found

    def attach(self, site: HeadSite | None) -> None:
        self.site = site
        if site is None or self.probed:
            return
        self.own_head = site.head(self._head_layer(site), self.task) if site.is_linear else None
        names, count = self.class_names, self.logit_count
        if names and len(names) == 1 and count == 2:
            self.class_names = names = [f"not {names[0]}", names[0]]
        require(
            names is None or len(names) == count,
            f"There are {len(names or ())} class names for the model's {count} classes. If it is "
            'an encoder, pass head="probe" to learn these classes.',
        )

    def _head_layer(self, site: HeadSite) -> Any:
        return self.module.get_submodule(site.path)

    def run(self, inputs: Inputs, needs: Collection[Need] = (), taps: Taps | None = None) -> Run:
        """One call of the module, on inputs that are already on its device."""
        all_threads()
        paths = [path for need in needs for path in need.recorded_layers()]
        traced = [path for need in needs if need.gradients for path in need.recorded_layers()]
        paths += [self.site.path] if self.site else []
        pooled: dict[tuple[Need, str], Tensor] = {}

        def keep(need: Need, path: str, output: Any) -> None:
            pooled[need, path] = need.pool(output, inputs)

        readers = [(path, partial(keep, x, path)) for x in needs for path in x.pooled_layers()]
        quick = self._quickens and self.accelerate and not torch.compiler.is_compiling()
        with torch.set_grad_enabled(torch.is_grad_enabled() or bool(traced)):
            with quick_products.QuickProducts() if quick else nullcontext():
                output, calls = (taps or self.taps).call(self.entry, inputs, paths, traced, readers)
            features, logits = self.read(inputs, output, calls)
        signals = Signals(features, logits, output=output if inputs.keep_output else None)
        return Run(self, inputs, output, calls, signals, pooled)

    def read(self, inputs: Inputs, output: Any, calls: Calls) -> tuple[Tensor, Tensor | None]:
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
        return self.answer(features, logits)

    def answer(self, features: Tensor, logits: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """With the logits that the guard gives, where the module's own are these."""
        if self.probe:
            return features, self.probe(features)
        if self.probed or logits is None:
            return features, None
        single = logits.shape[1] < self.logit_count
        return features, F.pad(logits, (1, 0)) if single else logits
