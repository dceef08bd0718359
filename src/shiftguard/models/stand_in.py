"""A model that runs as its cached graph, and is opened only for what that cannot do."""

from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from shiftguard.core import Inputs, Signals
from shiftguard.errors import require
from shiftguard.modalities import Modality
from shiftguard.models.accelerate import graphs, passes
from shiftguard.models.accelerate.engine import Engine
from shiftguard.models.brief import Brief, Trial, sampled, seeded_inputs
from shiftguard.models.heads import HeadSite
from shiftguard.models.runner import Need, Run
from shiftguard.models.tap import Taps
from shiftguard.models.tapped import TappedModel, gathered
from shiftguard.models.tracing import same_columns


class StandIn(TappedModel):
    """Whatever asks for its module gets the real one, which `opened` loads and checks.

    Raises:
        ShiftguardError: The model's files have changed, or its graph is not at hand.
    """

    def __init__(self, brief: Brief, modality: Modality, opened: Callable[[], TappedModel]) -> None:
        graph = brief.graph and graphs.named(brief.graph)
        require(graph or not brief.graph, "its graph is not in the cache")
        self.brief, self._opened, self._weights = brief, opened, brief.weights()
        self.name, self.modality, self.width = brief.name, modality, brief.width
        self.device, self.dtype = torch.device("cpu"), torch.float32
        self.batch_norms, self.facts, self.accelerator = [], brief.facts, None
        self._engine = Engine(graph, self._weights) if graph else None
        self._passed: dict[Hashable, bool] = {}

    @property
    def module(self) -> nn.Module:  # type: ignore[override]
        return self._opened().module

    @property
    def has_engine(self) -> bool:
        return True

    def require_unchanged(self, exactly: bool = False) -> None:
        """The engine has the only copy of the weights that it reads."""

    def trace(self, inputs: Inputs) -> None:
        """The brief has all that a trace would find."""

    def run(self, inputs: Inputs, needs: Collection[Need] = (), taps: Taps | None = None) -> Run:
        return self._traced(inputs).run(inputs, needs)

    def _gather(self, inputs: Inputs, needs: Collection[Need], taps: Taps | None) -> Signals:
        if self.int8:
            return super()._gather(inputs, needs, taps)
        run = None
        with suppress(Exception):  # the module names the cause, if the inputs are at fault
            if self._engine and self._serves(self._engine, inputs, needs):
                run = self._run(self._engine, inputs, needs)
        if run:
            return gathered(run, needs)
        model = self._traced(inputs)
        return model._gather(inputs, needs, model._twin_for(needs))

    def _serves(self, engine: Engine, inputs: Inputs, needs: Collection[Need]) -> bool:
        """Whether it gives the module's answers in the trial for this class of size."""
        names = passes.layer_names(needs)
        shows = names <= set(self.brief.layers) and all(need.portable for need in needs)
        if not shows or torch.is_grad_enabled() or passes.layout(inputs) != self.brief.layout:
            return False
        size = engine.size_class(passes.sizes_of(inputs))
        if (size, names) not in self._passed:
            trial = next((x for x in self.brief.trials if engine.size_class(x.sizes) == size), None)
            self._passed[size, names] = trial is not None and self._passes(engine, trial, needs)
        return self._passed[size, names]

    def _passes(self, engine: Engine, trial: Trial, needs: Collection[Need]) -> bool:
        inputs = seeded_inputs(self, trial.rows, trial.tokens)
        found = sampled(self._run(engine, inputs, needs), needs)
        expected = {name: trial.answers[name] for name in found}
        return all(x.isfinite().all() for x in found.values()) and same_columns(
            found, expected, self.dtype
        )

    def _run(self, engine: Engine, inputs: Inputs, needs: Collection[Need]) -> Run:
        return passes.as_run(self, inputs, needs, engine(passes.tensors_of(inputs)))

    def _traced(self, inputs: Inputs) -> TappedModel:
        (model := self._opened()).trace(inputs)
        return model

    def _head_layer(self, site: HeadSite) -> Any:
        weight, bias = (self._weights.get(f"{site.path}.{x}") for x in ("weight", "bias"))
        require(weight is not None, "its head's weights are computed")
        return SimpleNamespace(weight=weight, bias=bias)
