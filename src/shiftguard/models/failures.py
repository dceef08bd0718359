"""Calling a model, and naming the cause when it fails or returns nothing that can be judged."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shiftguard.core import Inputs
from shiftguard.errors import OutOfMemoryError, ShiftguardError, first_line

_DETECTOR = (
    "The model is an object detector, and shiftguard judges one answer for each input. Guard a "
    "classifier of the crops, or wrap the detector's backbone in a module that returns one vector "
    "for each image."
)
# Only CUDA's allocator has an exception of its own.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
_FAILURES = (RuntimeError, ValueError, TypeError, LookupError, AssertionError, AttributeError)


def called(module: nn.Module, inputs: Inputs) -> Any:
    """What the module returns for `inputs`.

    Raises:
        OutOfMemoryError: The device has no room for the pass.
        ShiftguardError: The module cannot take these inputs.
    """
    try:
        return module(*inputs.args, **inputs.kwargs)
    except (MemoryError, *_FAILURES) as error:
        raise _explained(error, module, inputs) from error


def _explained(error: Exception, module: nn.Module, inputs: Inputs) -> ShiftguardError:
    main, reason = inputs.main, first_line(error).removesuffix(".")
    given = f"{str(main.dtype).removeprefix('torch.')} inputs of shape {tuple(main.shape)}"
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in reason for words in _NO_MEMORY
    ):
        return OutOfMemoryError(
            f"The model ran out of memory on {main.device}, with {given}. Free some memory, or "
            'lower batch_size, or pass precision="bfloat16" or another device.'
        )
    if isinstance(error, NotImplementedError) and "forward" in reason:
        return ShiftguardError(f"The model cannot be called: {reason}. Pass a whole model.")
    if "not implemented for" in reason and main.element_size() == 2:
        return ShiftguardError(
            f'The model cannot run in half precision here: {reason}. Pass precision="float32".'
        )
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*inputs.args, **inputs.kwargs)
    except TypeError as mismatch:
        return ShiftguardError(
            f"The model's forward({', '.join(signature.parameters)}) does not take the data's "
            f"arguments ({mismatch}). Wrap it in a module that takes one batch of inputs."
        )
    first = next((x for x in module.modules() if list(x.parameters(recurse=False))), None)
    width = getattr(first, "in_features", getattr(first, "num_features", None))
    if main.ndim == 2 and main.is_floating_point() and width not in (None, main.shape[1]):
        return ShiftguardError(
            f"The model failed on {given}: these are vectors of width {main.shape[1]}, and its "
            f"first layer takes {width}. Pass vectors of the width that it was trained on."
        )
    tokens = getattr(first, "num_embeddings", None)
    if tokens and "index out of range" in reason and main.max() >= tokens:
        return ShiftguardError(
            f"The model has embeddings for {tokens:,} tokens, and was given token "
            f"{int(main.max()):,}. Pass the tokenizer that it was trained with."
        )
    return ShiftguardError(
        f"The model failed on {given}: {reason}. Check the data and the preprocessing."
    )


def unsupported(result: Any, tensors: Mapping[tuple[Any, ...], Tensor]) -> ShiftguardError:
    """Why a model whose main output is `result`, among these `tensors`, cannot be judged."""
    if any("box" in str(key) for keys in tensors for key in keys):
        return ShiftguardError(_DETECTOR)
    if not isinstance(result, Tensor):
        found = f"a {type(result).__name__}"
    elif not result.is_floating_point():
        found = "whole numbers, such as labels"
    else:
        shape = tuple(result.shape)
        kinds = {
            3: ", as for the tokens of a sequence or an object detector's boxes",
            4: ", as for a feature map or a segmentation",
        }
        found = f"a tensor of shape {shape}{kinds.get(len(shape), '')}"
    return ShiftguardError(
        f"The model returns {found}, and not logits or one vector for each input. Wrap it in a "
        "module that does, or name the layer that gives its logits with head=."
    )
