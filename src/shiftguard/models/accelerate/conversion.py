"""From a module to an ONNX graph. As a program, it converts the pass on its standard input."""

import faulthandler
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxscript.optimizer
import torch
from onnxscript import ir
from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.onnx import ONNXProgram

from shiftguard.core.files import replacing
from shiftguard.errors import root_cause
from shiftguard.models.accelerate import branches, shipping
from shiftguard.models.accelerate.first_token import narrow_to_first_token
from shiftguard.models.accelerate.passes import Pass, free_axes, tensors_of

PASS_OPSET = 23  # the first with attention as one operator
_SIZES = {0: 3, 1: 7}  # of the free axes; the exporter would take 1 for a constant


def traced(module: nn.Module, tensors: Sequence[Tensor], **options: Any) -> ONNXProgram:
    with quiet():
        program = torch.onnx.export(module, tuple(tensors), verbose=False, **options)
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
    return program


def without_weights(job: Pass) -> ir.Model:
    """The graph names each weight as a file of its own, which `Engine` supplies from memory."""
    axes = [free_axes(job.example, x) for x in tensors_of(job.example)]
    tensors = [
        x.new_ones([_SIZES[at] if at in free else size for at, size in enumerate(x.shape)])
        for x, free in zip(tensors_of(job.example), axes, strict=True)
    ]
    names = [f"input {at}" for at in range(len(tensors))]
    options = {"input_names": names, "dynamic_shapes": (tuple(axes),), "opset_version": PASS_OPSET}
    with torch.no_grad():
        program = traced(job.prepared(), tensors, optimize=False, **options)
    model = program.model
    model.metadata_props[branches.KEY] = json.dumps(branches.questions(program, axes))
    graph, weights = model.graph, shipping.weights_of(job.network)
    # As inputs, they cannot be folded into new constants.
    lifted = [
        x for name, x in graph.initializers.items() if name.removeprefix("network.") in weights
    ]
    for value in lifted:
        del graph.initializers[str(value.name)]
        value.const_value = None
        graph.inputs.append(value)
    onnxscript.optimizer.optimize_ir(model)
    narrow_to_first_token(graph)
    del graph.inputs[len(names) :]
    for value in (value for value in lifted if value.uses()):
        name = str(value.name).removeprefix("network.")
        assert value.dtype is not None and value.shape is not None
        size = weights[name].nbytes
        value.const_value = ir.ExternalTensor(
            name, 0, size, value.dtype, shape=value.shape, name=str(value.name)
        )
        graph.register_initializer(value)
    for value, name in zip(graph.outputs, job.names, strict=True):
        value.name = name
    return model


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and what matters is checked afterwards."""
    level, handler = logging.root.manager.disable, logging.NullHandler()
    logging.root.addHandler(handler)  # or a library's `logging.warning` would configure the root
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        logging.root.removeHandler(handler)


def _main(target: Path) -> None:
    """A pass that does not convert leaves the reason in place of its graph."""
    faulthandler.dump_traceback_later(shipping.MOST_SECONDS, exit=True)
    job = shipping.unpacked(sys.stdin.buffer)
    try:
        content = ir.to_proto(without_weights(job)).SerializeToString()
    except MemoryError:
        raise
    except Exception as error:  # the exporter's errors share no base class
        content = shipping.FAILED + root_cause(error).encode()
    with replacing(target) as partial:
        partial.write_bytes(shipping.sealed(content))
    shipping.marker_of(target).unlink(missing_ok=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
