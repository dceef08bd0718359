"""What a generator shows while it writes, and how surprised a language model is by a text."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from shiftguard.core import Column, Ragged, widen
from shiftguard.errors import ShiftguardError, UnsoundError, first_line, require
from shiftguard.models.forcing import forced
from shiftguard.models.tapped import Need, Run, TappedModel
from shiftguard.models.tokens import states_of

_LOGITS_AT_ONCE = 2**25


def generator(model: TappedModel, method: str) -> Any:
    module: Any = model.module
    if not (hasattr(module, "generate") and hasattr(module, "generation_config")):
        raise UnsoundError(
            f"{method} needs a model that generates text, such as T5, BART or GPT-2, and this "
            "one does not. Choose auto, or a detector on the input side."
        )
    return module


class Written(NamedTuple):
    """One entry for each generated token, the end token included."""

    surprisal: Ragged  # −log P of the token
    states: Ragged | None  # the state that predicted it


class _Chooser:
    """A logits processor that notes the surprisal of the token that greedy search will take.

    Each seed adds Gumbel noise to one copy of the prompts, which makes that choice a sample. All
    rows get the same noise, so that a row's sample does not depend on its batch.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self.randoms = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.surprisals: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ranked = scores
        if self.randoms:
            uniform = torch.stack([torch.rand(scores.shape[1], generator=x) for x in self.randoms])
            noise = -uniform.clamp_min(1e-30).to(scores.device).log().neg().log()
            ranked = (scores.unflatten(0, (len(noise), -1)) + noise[:, None]).flatten(0, 1)
        self.surprisals.append(F.cross_entropy(scores, ranked.argmax(1), reduction="none"))
        return ranked


def write(run: Run, max_tokens: int, path: str | None = None, seeds: Sequence[int] = ()) -> Written:
    """Generates greedily for each entry of the run, or samples for them all, seed after seed.

    A response that is given is read in place of that.
    """
    if run.inputs.exchanges is not None:
        if seeds:
            raise UnsoundError(
                "entropy samples outputs of its own, and these rows bring a response. Pass the "
                "prompts alone, or choose perplexity."
            )
        return Written(*forced(run, path))
    module: Any = run.model.module
    settings, copies = module.generation_config, max(1, len(seeds))
    positions = getattr(module.config, "max_position_embeddings", None) or math.inf
    max_tokens = int(min(max_tokens, settings.max_new_tokens or math.inf, positions / 2))
    if module.config.is_encoder_decoder:
        prompts, owner = _encoded(run, copies), torch.arange(copies * len(run.signals))
    else:
        prompts, owner = _left_padded(copies * _token_ids(run), positions - max_tokens)
    chooser, end = _Chooser(seeds), settings.eos_token_id
    ends = torch.tensor([] if end is None else end, dtype=torch.int64).flatten()
    with run.model.taps.recording([] if path is None else [path]) as (module, calls):
        try:
            ids = module.generate(
                **prompts,
                logits_processor=[chooser],
                max_new_tokens=max_tokens,
                max_length=None,
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                return_dict_in_generate=False,
                pad_token_id=int(ends[0]) if len(ends) else None,
            )
        except (RuntimeError, ValueError, IndexError) as error:
            raise ShiftguardError(
                f"The model failed to generate: {first_line(error)} Check its generation_config."
            ) from error
    ended = torch.isin(ids[:, -len(chooser.surprisals) :], ends.to(ids.device)).long()
    real = ended.cumsum(1) == ended
    lengths = real.new_zeros(copies * len(run.signals), dtype=torch.int64)
    lengths.index_add_(0, owner.to(real.device), real.sum(1))
    surprisal = Ragged(torch.stack(chooser.surprisals, 1)[real], lengths)
    if path is None:
        return Written(surprisal, None)
    require(
        len(calls.get(path, ())) == real.shape[1],
        f"The layer {path!r} is not called once for each generated token. Pass one of the decoder.",
    )
    states = torch.stack([states_of(call.output, path)[:, -1] for call in calls[path]], 1)
    return Written(surprisal, Ragged(states[real], lengths))


def _token_ids(run: Run) -> list[Tensor]:
    ids = Ragged.from_padded(run.inputs.main, run.inputs.mask)
    return list(ids.values.split(ids.lengths.tolist()))


def _encoded(run: Run, copies: int) -> dict[str, Any]:
    from transformers.modeling_outputs import BaseModelOutput

    states, mask = run.output.last_hidden_state.repeat(copies, 1, 1), run.inputs.mask
    masks = {} if mask is None else {"attention_mask": mask.repeat(copies, 1)}
    return {"encoder_outputs": BaseModelOutput(states), **masks}


def _left_padded(texts: list[Tensor], room: float) -> tuple[dict[str, Any], Tensor]:
    """Prompts, and the entry of each. One that leaves no room to write is cut in parts."""
    parts = [ids.tensor_split(max(1, math.ceil(len(ids) / room))) for ids in texts]
    prompts = [part for entry in parts for part in entry]
    ids = pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
    owner = torch.repeat_interleave(torch.tensor([len(entry) for entry in parts]))
    return {"input_ids": ids.clamp_min(0), "attention_mask": (ids >= 0).long()}, owner


@dataclass(frozen=True)
class OutputTokens(Need):
    key: str
    path: str
    max_tokens: int

    def read(self, run: Run) -> Mapping[str, Column]:
        surprisal, states = write(run, self.max_tokens, self.path)
        assert states is not None
        return {self.key: states, str(OutputSurprisal(self.max_tokens)): surprisal}


@dataclass(frozen=True)
class OutputSurprisal(Need):
    max_tokens: int

    def read(self, run: Run) -> Mapping[str, Column]:
        return {str(self): write(run, self.max_tokens).surprisal}


def reads_output(needs: Collection[Need]) -> bool:
    return any(isinstance(need, OutputTokens | OutputSurprisal) for need in needs)


@dataclass(frozen=True)
class GivenSurprisal(Need):
    """Of a pair's response, or else of the whole input."""

    output: OutputSurprisal

    def read(self, run: Run) -> Mapping[str, Column]:
        return (InputSurprisal() if run.inputs.exchanges is None else self.output).read(run)


@dataclass(frozen=True)
class InputSurprisal(Need):
    """Of a decoder-only model. The first token is predicted from the start token alone."""

    def read(self, run: Run) -> Mapping[str, Column]:
        module: Any = run.model.module
        texts, config = _token_ids(run), module.config
        start = config.eos_token_id if config.bos_token_id is None else config.bos_token_id
        opening = run.inputs.main.new_tensor(start or 0).flatten()[:1]
        first = -widen(module(opening[None]).logits[0, 0]).log_softmax(0)
        first = first.index_fill(0, opening, 0)  # the tokenizer may have put it there itself
        step = max(1, _LOGITS_AT_ONCE // (len(first) * run.inputs.main.shape[1]))
        surprisals = []
        for at in range(0, len(texts), step):
            # The mask may be all ones: a token never sees the padding to its right.
            ids = pad_sequence(texts[at : at + step], batch_first=True)
            logits = module(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
            for text, row in zip(texts[at : at + step], logits, strict=True):
                rest = F.cross_entropy(widen(row[: len(text) - 1]), text[1:], reduction="none")
                surprisals += [first[text[:1]], rest]
        lengths = opening.new_tensor([len(text) for text in texts])
        return {str(self): Ragged(torch.cat(surprisals), lengths)}
