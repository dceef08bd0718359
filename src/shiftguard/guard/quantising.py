"""Quantising a model at `fit`, and refusing it if it no longer agrees with itself."""

import copy
import logging
from collections.abc import Collection
from dataclasses import replace

import torch

from shiftguard.core import Inputs, Signals, progress
from shiftguard.data import Source
from shiftguard.data.spool import Spool
from shiftguard.errors import ShiftguardError, UnsoundError, require, root_cause
from shiftguard.guard.extraction import prepared_batches
from shiftguard.models import Need, TappedModel
from shiftguard.models.accelerate import graphs, passes
from shiftguard.models.accelerate.int8 import IN_FLOAT32, Agreement, Int8
from shiftguard.models.accelerate.shipping import weights_of

_ROWS, _BATCH = 192, 4
_FOR_RANGES = 3  # one batch in so many; the others measure the agreement
_MARGIN = 0.25  # of the inputs' range, by which a row may be clipped
_LEAST_LABELS, _MOST_LOSS, _MOST_ERROR = 0.85, 0.015, 0.4


def in_int8(
    model: TappedModel, held_out: Source, needs: Collection[Need]
) -> tuple[TappedModel, Source]:
    """The quantised model, and the source to read in place of the one that is read here."""
    needs = [need for need in needs if need.joins_the_pass]
    if not all(need.portable for need in needs) or model.rows_interact:
        raise UnsoundError(f"This detector or model needs more than an int8 graph. {IN_FLOAT32}")
    every, sample = Spool(held_out.name), Spool(held_out.name)
    every.extend(held_out.rows())
    rows = enumerate(every.source().rows())
    sample.extend(row for at, row in rows if at * _ROWS % len(every) < _ROWS)  # evenly spaced
    batches = [x.inputs for x in prepared_batches(model, sample.source(), _BATCH) if x.inputs]
    require(len(batches) > 2, f"int8 needs {3 * _BATCH} usable held-out rows or more. Add data.")
    with progress.task("Quantising"):
        model = _quantised(model, batches, needs)
        if encoder := model.encoder:
            model.encoder = _quantised(encoder, [x.encoder or x for x in batches], [])
    return model, replace(held_out, size=len(every), batches=every.source().batches)


def _quantised(model: TappedModel, batches: list[Inputs], needs: list[Need]) -> TappedModel:
    from shiftguard.models.accelerate.quantisation import has_fixed_ranges, quantised

    model.trace(batches[0])
    batches = [replace(x, encoder=None, tiles=None).to(model.device, model.dtype) for x in batches]
    ranging = [x.entries(slice(None)) for x in batches[::_FOR_RANGES]]
    layout = passes.layout(ranging[0])
    try:
        require(layout and {layout} == set(map(passes.layout, batches)), "its inputs vary in shape")
        job = passes.Pass(model.run(model.modality.split(ranging[0])[0][0], needs), needs)
        graphs.require_convertible(job.network)
        graph = graphs.cached(job) or graphs.built(job)
        graph = quantised(graph, weights_of(model.module), list(map(passes.tensors_of, ranging)))
    except Exception as error:  # the runtime's errors share no base class
        raise ShiftguardError(
            f"{model.title} cannot be run in int8: {root_cause(error)}. Leave out precision=."
        ) from error
    other = copy.copy(model)
    other.int8 = Int8(graph, str(layout), sorted(passes.layer_names(needs)))
    other.int8.limits = _limits(ranging) if has_fixed_ranges(graph) else None
    compared = [x for at, x in enumerate(batches) if at % _FOR_RANGES]
    exact, rounded = (Signals.concatenate(list(map(x, compared))) for x in (model, other))
    other.int8.agreement = found = _agreement(exact, rounded, model.logit_task == "classification")
    require(
        found.error <= _MOST_ERROR
        and (found.labels is None or found.labels >= _LEAST_LABELS)
        and (found.loss or 0) <= _MOST_LOSS,
        f"int8 changes {model.title} too much: {found}. Leave out precision=, or try bfloat16.",
    )
    logging.getLogger("shiftguard").warning("%s in int8: %s.", model.title, found)
    return other


def _limits(ranging: list[Inputs]) -> tuple[float, float] | None:
    if not ranging[0].main.is_floating_point():
        return None
    low = min(0, *(float(x.main.min()) for x in ranging))  # the graph's ranges include 0
    high = max(0, *(float(x.main.max()) for x in ranging))
    return low - _MARGIN * (high - low), high + _MARGIN * (high - low)


def _agreement(exact: Signals, rounded: Signals, classifies: bool) -> Agreement:
    exact, rounded = (x[exact.finite()] for x in (exact, rounded))
    spread = (exact.features - exact.features.mean(0)).norm()
    error = float((rounded.features - exact.features).norm() / spread)
    if not classifies:
        return Agreement(len(exact), None, None, error)
    chances, chosen = exact.z.softmax(1), rounded.z.argmax(1)
    lost = chances.amax(1) - chances[torch.arange(len(chosen)), chosen]
    same = (chosen == exact.z.argmax(1)).float().mean()
    return Agreement(len(exact), float(same), float(lost.mean()), error)
