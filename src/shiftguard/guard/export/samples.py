"""Seeded inputs of the kind that a model takes, since a saved guard keeps no data."""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftguard.core import Inputs
from shiftguard.errors import require
from shiftguard.modalities.image.preprocessing import Images
from shiftguard.modalities.image.recipe import ImageRecipe
from shiftguard.modalities.text.rows import Pair
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import TappedModel

_LONGEST_TRIED = 2048  # tokens in a window; attention over more would take minutes


class Sample(NamedTuple):
    """The same rows, which differ only where the graph cuts long texts into windows by itself."""

    for_guard: Inputs
    for_graph: Inputs


def sample(model: TappedModel, rows: int, long: bool = False, larger: int = 0) -> Sample:
    """Other `rows` give other values. With `long`, one text needs several windows.

    An image is `larger` by that many pixels in height, and by more in width.
    """
    ours = _sample(model, rows, long, larger)
    if model.encoder is None or model.encoder.shares_inputs:
        return ours
    theirs = _sample(model.encoder, rows, long, larger)
    return Sample(*(replace(x, encoder=y) for x, y in zip(ours, theirs, strict=True)))


def keeps_size(model: TappedModel) -> bool:
    """Whether the shape of its inputs depends on the image's."""
    recipe = model.modality
    return isinstance(recipe, ImageRecipe) and not recipe.crop and len(recipe.resize or ()) < 2


def _sample(model: TappedModel, rows: int, long: bool, larger: int) -> Sample:
    random = torch.Generator().manual_seed(rows)
    if isinstance(model.modality, Tokenizer):
        return _texts(model.modality, rows, long, random)
    inputs = _tensors(model, rows, random)
    if larger and keeps_size(model):
        inputs = inputs.with_main(F.pad(inputs.main, (0, 9 * larger, 0, larger), value=1))
    if isinstance(model.modality, Images) and (grid := model.modality.tile_grid):
        tiles = torch.randn(rows, *grid, *inputs.main.shape[1:], generator=random)
        inputs = replace(inputs, tiles=_in_range(model, tiles))
    return Sample(inputs, inputs)


def _texts(tokenizer: Tokenizer, rows: int, long: bool, random: torch.Generator) -> Sample:
    whole = tokenizer.exported()
    lengths = torch.randint(2, 12, (rows,), generator=random).tolist()
    if long and tokenizer.window <= _LONGEST_TRIED:
        lengths[0] = 3 * tokenizer.window // 2
    drawn = (torch.randint(whole.get_vocab_size(), (n,), generator=random) for n in lengths)
    texts = [f"a {whole.decode(ids.tolist())}" for ids in drawn]
    # Texts of several sentences, or pairs.
    texts[1:] = [f"{text}. {before[:80]}" for before, text in pairwise(texts)]
    given: list[Any] = [tokenizer.prefix + text for text in texts]
    if tokenizer.form == "pair":
        texts = [Pair(texts[-1][:40], text) for text in texts]
        given = [(tokenizer.prefix + x.first, x.second) for x in texts if isinstance(x, Pair)]
    windows = tokenizer.collate(list(map(tokenizer.decode, texts)))
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    encoded = whole.encode_batch(given)
    kwargs = {k: torch.tensor([getattr(x, fields[k]) for x in encoded]) for k in windows.kwargs}
    return Sample(windows, Inputs(kwargs=kwargs))


def _tensors(model: TappedModel, rows: int, random: torch.Generator) -> Inputs:
    signature = model.signature or _preprocessed_signature(model)
    masked = "attention_mask" in signature
    tokens = 6 + rows % 7
    lengths = torch.randint(2, tokens, (rows, 1), generator=random)
    lengths[0] = tokens
    mask = torch.arange(tokens) < lengths

    def draw(name: str, spec: dict[str, Any]) -> Tensor:
        dtype = getattr(torch, spec["dtype"])
        shape = (rows, tokens, *spec["shape"][1:]) if masked else (rows, *spec["shape"])
        if name == "attention_mask":
            return mask.to(dtype)
        if dtype.is_floating_point:
            return _in_range(model, torch.randn(shape, generator=random, dtype=model.dtype))
        if name not in ("0", "input_ids"):
            return torch.zeros(shape, dtype=dtype)
        ids = torch.randint(_vocabulary(model), shape, generator=random, dtype=dtype)
        return ids.masked_fill(~mask, 0) if masked else ids

    # A saved signature keeps its order, which is that of the call.
    tensors = {name: draw(name, spec) for name, spec in signature.items()}
    args = tuple(tensors.pop(name) for name in signature if name.isdigit())
    return Inputs(args, tensors)


def _in_range(model: TappedModel, values: Tensor) -> Tensor:
    return values.clamp(*model.int8.limits) if model.int8 and model.int8.limits else values


def _vocabulary(model: TappedModel) -> int:
    tables = (x for x in model.module.modules() if isinstance(x, nn.Embedding))
    return next((table.num_embeddings for table in tables), 2)


def _preprocessed_signature(model: TappedModel) -> dict[str, Any]:
    item = model.modality.example()
    require(
        item,
        "The shape of this model's inputs is not known yet. Call the guard on one batch first.",
    )
    inputs = model.modality.prepare([item])[0]
    assert inputs is not None
    return inputs.signature()
