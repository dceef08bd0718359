"""Fitting a tokenizer to its model: how many tokens the model takes, and how it may be padded."""

import inspect
from contextlib import suppress
from typing import Any

import tokenizers
import torch
from tokenizers import normalizers
from torch import Tensor, nn

from shiftguard.core import Inputs
from shiftguard.errors import require
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.modalities.text.windows import Padding
from shiftguard.models.hub import classifies, is_transformer, without_adapter
from shiftguard.models.randomness import generators_kept
from shiftguard.models.sentences import SentenceModel

_POSITIONS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")


def as_tokenizer(tokenizer: Any, module: nn.Module, sentence: SentenceModel) -> Tokenizer:
    """From a tokenizer of the transformers library."""
    require(
        hasattr(tokenizer, "backend_tokenizer"),
        f"{type(tokenizer).__name__} is not backed by the tokenizers library. Pass preprocess=, "
        "a function from a list of texts to the model's keyword arguments.",
    )
    definition = tokenizer.backend_tokenizer.to_str()
    if sentence.lower_case:
        backend = tokenizers.Tokenizer.from_str(definition)
        steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        definition = backend.to_str()
    config = getattr(module, "config", None)
    # Tokenizers without a limit report an enormous one.
    limits = (sentence.window or tokenizer.model_max_length, position_limit(module))
    pad_ids = (
        getattr(config, "pad_token_id", None),
        tokenizer.pad_token_id,
        tokenizer.eos_token_id,
    )
    takes_types = "token_type_ids" in inspect.signature(without_adapter(module).forward).parameters
    return Tokenizer(
        definition.encode(),
        min((x for x in limits if x and 0 < x < 1e9), default=512),
        next((x for x in pad_ids if x is not None and x >= 0), 0),
        "token_type_ids" in tokenizer.model_input_names
        and (takes_types or hasattr(config, "type_vocab_size")),
        split_special_tokens=tokenizer.split_special_tokens,
        # A sentence encoder may have kept the template of the model that it was made from.
        chat_template=None if sentence.pooling else _chat_template(tokenizer),
        named_tokens={k: x for k, x in tokenizer.special_tokens_map.items() if isinstance(x, str)},
        scores_pairs=classifies(module) and getattr(config, "num_labels", 0) == 1,
        form=None,
    )


def _chat_template(tokenizer: Any) -> str | None:
    template = getattr(tokenizer, "chat_template", None)
    return template.get("default") if isinstance(template, dict) else template or None


def position_limit(module: nn.Module) -> int | None:
    """The most tokens that a transformer, or a module of the user's around one, takes at once."""
    inner: Any = next(filter(is_transformer, module.modules()), module)
    config = getattr(inner, "config", None)
    limits = [x for name in _POSITIONS if (x := getattr(config, name, None)) and x > 0]
    for path, table in inner.named_modules():
        # In RoBERTa and its kin, positions start after the padding index.
        if (
            path.endswith(".position_embeddings")
            and getattr(table, "padding_idx", None) is not None
        ):
            limits.append(len(table.weight) - table.padding_idx - 1)
    virtual = getattr(getattr(module, "active_peft_config", None), "num_virtual_tokens", 0)
    return int(min(limits) - virtual) if limits else None


def prompt_tokens(tokenizer: Tokenizer) -> int:
    """What sentence-transformers leaves out of a pooling without the prompt."""
    encoding = tokenizer.backend.encode(tokenizer.prefix)
    return int(len(encoding) - encoding.special_tokens_mask[-1]) if tokenizer.prefix else 0


def allow_batches(module: nn.Module, tokenizer: Tokenizer) -> None:
    """A decoder's classifier reads the last token that is no padding, so it must know which is."""
    config: Any = getattr(module, "config", None)
    if classifies(module) and getattr(config, "pad_token_id", 0) is None:
        token = tokenizer.backend.get_added_tokens_decoder().get(tokenizer.pad_id)
        last = tokenizer.backend.encode("a").ids[-1:]
        is_free = token and token.special and last != [tokenizer.pad_id]
        config.pad_token_id = tokenizer.pad_id if is_free else -1


def choose_padding(module: nn.Module, entry: str, tokenizer: Tokenizer) -> None:
    """Sets the side on which padding leaves the answers as they are without it, by trying.

    A tokenizer's own side does not tell: GPT-2's is often left, which moves its positions.
    """
    backend, random = tokenizer.backend, torch.Generator().manual_seed(0)
    drawn = (torch.randint(backend.get_vocab_size(), (n,), generator=random) for n in (4, 7, 15))
    rows = backend.encode_batch(
        [f"{tokenizer.prefix}a {backend.decode(x.tolist())}" for x in drawn]
    )
    weight = next((x for x in module.parameters() if x.is_floating_point()), torch.empty(0))
    # A GPU may multiply float32 with fewer digits.
    tolerance = max(1e-4 if weight.is_cpu else 3e-3, 8 * torch.finfo(weight.dtype).eps)

    def answers(inputs: Inputs) -> Tensor:
        inputs = inputs.to(weight.device, weight.dtype)
        output = module.get_submodule(entry)(**inputs.kwargs)
        while not isinstance(output, Tensor):
            named = output if isinstance(output, dict) else {}
            output = named["logits"] if "logits" in named else next(iter(named.values() or output))
        assert inputs.mask is not None
        by_token = output.ndim == 3 and output.shape[:2] == inputs.mask.shape
        return (output[inputs.mask.bool()] if by_token else output).flatten().double()

    sides: tuple[Padding, ...] = ("right", "left")
    tokenizer.padding = "right"
    windows = tokenizer.collate(rows)
    assert windows.mask is not None
    # A model that fails here does so again on the user's texts, or takes no padding.
    with generators_kept(weight.device), suppress(Exception):
        lengths = enumerate(windows.mask.sum(1).tolist())
        alone = torch.cat([answers(windows.entries(slice(i, i + 1), n)) for i, n in lengths])
        margin = tolerance * float(alone.nan_to_num(0, 0, 0).abs().max())
        for side in sides:
            tokenizer.padding = side
            padded = answers(tokenizer.collate(rows))
            if padded.shape == alone.shape and torch.allclose(padded, alone, 0, margin, True):
                return
    tokenizer.padding = "none"
