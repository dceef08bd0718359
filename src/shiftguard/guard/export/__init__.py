"""A guard as one ONNX file: model, detector and threshold, with the preprocessing beside them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from onnxscript import ir

from shiftguard.adapters import Adapter, Neo
from shiftguard.adapters._shared.remedy import CorrectingAdapter
from shiftguard.core import widen
from shiftguard.core.files import replacing
from shiftguard.errors import ShiftguardError, UnsoundError, require, root_cause
from shiftguard.guard.export.checking import require_agreement
from shiftguard.guard.export.graph import Graph
from shiftguard.guard.export.metadata import metadata
from shiftguard.guard.export.samples import keeps_size, sample
from shiftguard.guard.fitted import Fitted
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import TappedModel
from shiftguard.models.accelerate.branches import Question, questions
from shiftguard.models.accelerate.conversion import PASS_OPSET, traced
from shiftguard.models.accelerate.passes import BATCH
from shiftguard.models.accelerate.quantisation import spliced

MAX_BYTES = 2**31 - 2**24  # one protobuf message, with room for the graph
OPSET = 18


def export(model: TappedModel, fitted: Fitted, adapter: Adapter | None, path: Path) -> None:
    """The file appears only once ONNX Runtime has agreed with the guard."""
    require(not path.is_dir(), f"{path} is a folder. Name a file, such as guard.onnx.")
    model.require_unchanged()
    _require_exportable(model, fitted, adapter)
    # The check feeds the adapter, so it gets a copy. Half precision has few kernels on a CPU.
    fitted = replace(copy.deepcopy(fitted).to("cpu"), projection=None)
    adapter = adapter and copy.deepcopy(adapter).to("cpu")
    model = _with_own_parts(model).converted(
        lambda x: widen(x.cpu()) if x.is_floating_point() else x.cpu()
    )
    model(sample(model, rows=3).for_guard, fitted.needs(model))
    graph = Graph(model, fitted, adapter, sample(model, rows=3, long=True).for_graph)
    if not model.int8 and any(keeps_size(port.model) for port in graph.ports):
        with suppress(ShiftguardError):  # the model takes only the size that it was fitted on
            return _write(graph, path, any_size=True)
    return _write(graph, path, any_size=False)


def _with_own_parts(model: TappedModel) -> TappedModel:
    """Parts move in place, so these are copies."""
    pooling = model.pooling and copy.deepcopy(model.pooling).to("cpu")
    encoder = model.encoder and _with_own_parts(model.encoder)
    return replace(model, probe=copy.deepcopy(model.probe), pooling=pooling, encoder=encoder)


def _write(graph: Graph, path: Path, any_size: bool) -> None:
    with replacing(path) as partial, _naming_failures(graph):
        exported, asked = _convert(graph, any_size)
        exported.metadata_props.update(metadata(graph))
        ir.save(exported, partial, format="protobuf")
        require_agreement(partial, graph, any_size, asked)


def _require_exportable(model: TappedModel, fitted: Fitted, adapter: Adapter | None) -> None:
    detector = fitted.detector
    if detector and (detector.extra_passes or any(x.gradients for x in fitted.needs(model))):
        raise UnsoundError(
            f"{detector} needs more than one forward pass, which is all that an ONNX graph is. "
            "Fit with a forward-only detector, such as auto, or use `shiftguard serve`."
        )
    if isinstance(adapter, CorrectingAdapter) and not adapter.final:
        raise UnsoundError(
            f"The adapter {adapter.name} cannot be exported before it has frozen a correction, "
            "since an ONNX graph does not learn. Run it on the shifted rows first, and calibrate; "
            "or fit with no adapter, or use `shiftguard serve`."
        )
    if adapter and not isinstance(adapter, Neo | CorrectingAdapter):
        raise UnsoundError(
            f"The adapter {adapter.name} cannot be exported. Fit with auto, neo, neo-continual or "
            "no adapter, or use `shiftguard serve`."
        )
    require(detector or adapter, "This guard has no detector and no adapter. Fit it with one.")
    models = list(filter(None, (model, model.encoder)))
    for each in models:
        if "spatial_shapes" in (each.signature or ()):
            raise UnsoundError(
                f"{each.title} cuts each image into a grid of its own, which an ONNX graph cannot. "
                "Choose a checkpoint of a fixed resolution, or use `shiftguard serve`."
            )
        if isinstance(each.modality, Tokenizer) and each.modality.padding == "none":
            raise UnsoundError(
                f"{each.title} answers differently when a text is padded, and an ONNX graph pads "
                "its texts to one length. Use `shiftguard serve`."
            )
    used = (x for each in models for x in each.module.get_submodule(each.entry).parameters())
    size = sum(x.numel() * max(4, x.element_size()) for x in used)
    require(
        size <= MAX_BYTES,
        f"The model's weights take {size / 2**30:.1f} GB, and one ONNX file holds 2. "
        "Use `shiftguard serve`.",
    )


def _convert(graph: Graph, any_size: bool) -> tuple[ir.Model, list[Question]]:
    in_int8 = [x.int8 for x in (graph.model, graph.model.encoder) if x and x.int8]
    program = traced(
        graph,
        graph.arguments(),
        input_names=graph.input_names,
        output_names=graph.output_names,
        dynamic_shapes=(graph.dynamic_axes(any_size),),
        opset_version=PASS_OPSET if in_int8 else OPSET,
    )
    exported = program.model
    exported = ir.from_proto(spliced(ir.to_proto(exported), in_int8)) if in_int8 else exported
    return exported, questions(program, [{0: BATCH}])


@contextmanager
def _naming_failures(graph: Graph) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # the exporter and the runtime share no base class
        method = graph.fitted.detector or graph.adapter
        raise ShiftguardError(
            f"{graph.model.title} with {method} cannot be "
            f"exported: {root_cause(error)}. Nothing was written. "
            "`shiftguard serve` runs any guard."
        ) from error
