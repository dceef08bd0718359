"""Teacher forcing: what a generator shows while it reads a response that is given."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from shiftguard.core import Ragged, widen
from shiftguard.errors import require
from shiftguard.modalities.text.chat import Exchange
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models.tapped import Run
from shiftguard.models.tokens import states_of

_LOGITS_AT_ONCE = 2**25


class _Piece(NamedTuple):
    entry: int
    source: list[int]  # for an encoder
    fed: list[int]  # to the decoder, whose last places predict the `targets`
    targets: list[int]


def forced(run: Run, path: str | None) -> tuple[Ragged, Ragged | None]:
    """For each token of the responses, its surprisal and the state at `path` that predicts it."""
    tokenizer, device = run.model.modality, run.inputs.main.device
    module: Any = run.model.module
    assert isinstance(tokenizer, Tokenizer) and run.inputs.exchanges is not None
    has_encoder, pieces = module.config.is_encoder_decoder, []
    cut = _beside_encoder if has_encoder else _after_prompt
    rows: Any = run.inputs.exchanges
    for entry, row in enumerate(rows):
        if row is not None:
            exchange = tokenizer.chat.exchange(row, has_encoder)
            pieces += [_Piece(entry, *x) for x in cut(exchange, tokenizer, module)]
    lengths = torch.zeros(len(rows), dtype=torch.int64)
    for piece in pieces:
        lengths[piece.entry] += len(piece.targets)

    # Later windows of a long row have nothing to read, and yet need the states' width.
    pieces = pieces or [_Piece(0, [0], [0], [])]
    longest = max(len(piece.fed) for piece in pieces)
    step = max(1, _LOGITS_AT_ONCE // (tokenizer.backend.get_vocab_size() * longest))
    found = [
        x for at in range(0, len(pieces), step) for x in _read(run, pieces[at : at + step], path)
    ]
    surprisals, states = zip(*found, strict=True)
    lengths = lengths.to(device)
    surprisal = Ragged(torch.cat(surprisals), lengths)
    return surprisal, None if path is None else Ragged(torch.cat(states), lengths)


def _after_prompt(exchange: Exchange, tokenizer: Tokenizer, module: Any) -> Iterator[Any]:
    """Past the window, each token has at least half a window of what precedes it."""
    prompt = exchange.prompt or [module.config.bos_token_id or 0]
    ids, window, at = prompt + exchange.response, tokenizer.window, len(prompt)
    while at < len(ids):
        end = min(len(ids), max(window + 1, at + max(1, window // 2)))
        yield [], ids[max(0, end - 1 - window) : end - 1], ids[at:end]
        at = end


def _beside_encoder(exchange: Exchange, tokenizer: Tokenizer, module: Any) -> Iterator[Any]:
    """The encoder reads a long prompt's first window. A long response is read in parts."""
    (prompt, response), window = exchange, tokenizer.window
    if len(prompt) > window:
        closing = tokenizer.chat.closing
        prompt = prompt[: window - len(closing)] + closing
    start = getattr(module.config, "decoder_start_token_id", None)
    start = module.generation_config.decoder_start_token_id if start is None else start
    require(start is not None, "The model names no decoder_start_token_id. Set it in its config.")
    for at in range(0, len(response), window):
        targets = response[at : at + window]
        yield prompt, [start, *targets[:-1]], targets


def _read(run: Run, pieces: list[_Piece], path: str | None) -> Iterator[tuple[Tensor, Any]]:
    def padded(rows: list[list[int]], fill: int = 0) -> Tensor:
        ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=fill)
        return ids.to(run.inputs.main.device)

    # A decoder needs no mask: a token never sees the padding to its right.
    fed = padded([piece.fed for piece in pieces])
    arguments = {"input_ids": fed, "attention_mask": torch.ones_like(fed)}
    if pieces[0].source and run.model.module.config.is_encoder_decoder:  # type: ignore[union-attr]
        source = padded([piece.source for piece in pieces], -1)
        arguments = {"input_ids": source.clamp_min(0), "attention_mask": (source >= 0).long()}
        arguments["decoder_input_ids"] = fed
    with run.model.taps.recording([] if path is None else [path]) as (module, calls):
        logits = module(**arguments, use_cache=False).logits
    states = None
    if path is not None:
        states = states_of(calls[path][-1].output, path) if path in calls else None
        require(
            states is not None and states.shape[:2] == fed.shape,
            f"The layer {path!r} gives no state for each token of the response. Pass one of the "
            "decoder.",
        )
    for at, piece in enumerate(pieces):
        own = slice(len(piece.fed) - len(piece.targets), len(piece.fed))
        targets = fed.new_tensor(piece.targets)
        surprisal = F.cross_entropy(widen(logits[at, own]), targets, reduction="none")
        yield surprisal, None if states is None else states[at, own].clone()
