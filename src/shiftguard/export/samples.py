"""Seeded inputs of the kind that a model takes, since a saved guard keeps no data."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from shiftguard.data import Batch
from shiftguard.errors import require
from shiftguard.models import Inputs, TappedModel
from shiftguard.models.preprocessing import prepare


def sample_inputs(model: TappedModel, rows: int) -> Inputs:
    """Other `rows` give other values and, where there is a mask, another number of tokens."""
    signature = model.signature or _preprocessed_signature(model)
    random = torch.Generator().manual_seed(rows)
    masked = "attention_mask" in signature
    tokens = min(rows + 6, getattr(model.preprocess, "window", rows + 6))
    lengths = torch.randint(2, tokens, (rows, 1), generator=random)
    lengths[0] = tokens
    mask = torch.arange(tokens) < lengths

    def sample(name: str, spec: dict[str, Any]) -> Tensor:
        dtype = getattr(torch, spec["dtype"])
        shape = (rows, tokens, *spec["shape"][1:]) if masked else (rows, *spec["shape"])
        if name == "attention_mask":
            return mask.to(dtype)
        if dtype.is_floating_point:
            return torch.randn(shape, generator=random, dtype=model.dtype)
        if name not in ("0", "input_ids"):
            return torch.zeros(shape, dtype=dtype)
        ids = torch.randint(_vocabulary(model), shape, generator=random, dtype=dtype)
        return ids.masked_fill(~mask, getattr(model.preprocess, "pad_id", 0)) if masked else ids

    # A saved signature keeps its order, which is that of the call.
    tensors = {name: sample(name, spec) for name, spec in signature.items()}
    args = tuple(tensors.pop(name) for name in signature if name.isdigit())
    return Inputs(args, tensors)


def _vocabulary(model: TappedModel) -> int:
    tables = (x for x in model.module.modules() if isinstance(x, nn.Embedding))
    return next((table.num_embeddings for table in tables), 2)


def _preprocessed_signature(model: TappedModel) -> dict[str, Any]:
    require(
        model.preprocess,
        "The shape of this model's inputs is not known yet. Call the guard on one batch first.",
    )
    item = "one two" if model.modality == "text" else Image.new("RGB", (256, 256))
    inputs = prepare(Batch([item], ["sample"]), model.preprocess).inputs
    assert inputs is not None
    return inputs.signature()
