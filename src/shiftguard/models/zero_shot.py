"""From class names to the head of a zero-shot classifier. Only here does the text tower run."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shiftguard.core import plain_tensors, widen
from shiftguard.core.concepts import ConceptHead
from shiftguard.errors import ShiftguardError, extra, require
from shiftguard.models.dual_encoder import ImageTower, is_zero_shot
from shiftguard.models.repository import Repository, loading

PROMPT = "This is a photo of {}."  # as in transformers' pipeline
_TEXTS_AT_ONCE = 128
_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt")


def checked_names(given: Any, option: str) -> list[str]:
    require(
        isinstance(given, Iterable) and not isinstance(given, str | bytes | set | frozenset),
        f'{option} must be a list of texts, such as ["cat", "dog"], not {given!r:.80}.',
    )
    names = list(given)
    require(names, f"{option} is empty. Give it a text, or leave it out.")
    for name in names:
        require(
            isinstance(name, str) and name.strip(),
            f"{option} has {name!r:.80}, and a zero-shot model reads words. Give each entry some.",
        )
    return list(map(str, names))


def for_images(preprocess: Any, module: nn.Module) -> Any:
    """What of the user's `preprocess` reads the inputs. A tokenizer only reads the class names."""
    if not (isinstance(module, ImageTower) and _is_tokenizer(preprocess)):
        return preprocess
    require(
        is_zero_shot(module),
        "This model is guarded on images, and its tokenizer only reads classes=. To guard texts, "
        "pass its text encoder alone.",
    )
    return None


def tokenizer_of(preprocess: Any, repositories: Sequence[Repository]) -> Any:
    """The user's, or else the model's own."""
    if _is_tokenizer(given := getattr(preprocess, "tokenizer", preprocess)):
        return given
    import transformers

    for repository in repositories:
        if any(map(repository.find, _TOKENIZER_FILES)):
            if repository.find("spiece.model"):
                _require_sentencepiece()
            with loading(repository.name):
                return transformers.AutoTokenizer.from_pretrained(
                    repository.name, revision=repository.revision, trust_remote_code=False
                )
    raise ShiftguardError(
        "The model comes without a tokenizer, so it cannot read classes=. Pass its processor as "
        "preprocess=, or save that in the model's folder."
    )


def _require_sentencepiece() -> None:
    """Without these, transformers fails with a message that names neither."""
    with extra("zero-shot"):
        for package, module in ("sentencepiece",) * 2, ("protobuf", "google.protobuf"):
            if not (find_spec(module.partition(".")[0]) and find_spec(module)):
                raise ModuleNotFoundError(name=package)


def _is_tokenizer(given: Any) -> bool:
    return hasattr(given, "model_max_length")


@dataclass(frozen=True)
class Reader:
    """A text tower with its tokenizer."""

    tower: Any
    tokenizer: Any

    def concepts(self, classes: list[str], prompts: Any, negatives: Any) -> ConceptHead:
        require(
            len(classes) > 1,
            "A zero-shot classifier chooses among two classes or more. Name another or, to guard "
            "images of one kind, leave classes= out.",
        )
        prompts = PROMPT if prompts is None else prompts
        prompts = checked_names([prompts] if isinstance(prompts, str) else prompts, "prompts")
        for prompt in prompts:
            require(
                "{}" in prompt,
                f"The prompt {prompt!r:.80} has no {{}}. Put that where the name goes, as in "
                f"{PROMPT!r}",
            )
        names = classes + ([] if negatives is None else checked_names(negatives, "negatives"))
        self._require_distinct(names, len(classes))
        with plain_tensors():
            total = sum(self._embedded(names, prompt) for prompt in prompts)
            assert isinstance(total, Tensor)
            rows = F.normalize(total, dim=1) * widen(self.tower.logit_scale).exp()
            offset = getattr(self.tower, "logit_bias", None)
            weight, others = rows[: len(classes)].clone(), rows[len(classes) :].clone()
            bias = rows.new_zeros(len(classes)) + (0 if offset is None else widen(offset))
        require(
            rows.isfinite().all(),
            "The text tower's embeddings of the names are not finite. Check the model's weights.",
        )
        return ConceptHead(
            weight, bias, offset is not None, negatives=others if len(others) else None
        )

    def _require_distinct(self, names: list[str], classes: int) -> None:
        """A tokenizer may drop case, punctuation or a whole script."""
        first: dict[tuple[int, ...], int] = {}
        tokens = self.tokenizer(names, add_special_tokens=False, verbose=False)["input_ids"]
        for at, ids in enumerate(tokens):
            require(
                self.tokenizer.decode(ids, skip_special_tokens=True).strip(),
                f"The model's tokenizer knows nothing of the name {names[at]!r:.80}. Write it in "
                "words of a language that the model reads.",
            )
            other = first.setdefault(tuple(ids), at)
            kind = "class" if at < classes else "negative"
            require(
                other == at or other >= classes,
                f"The class {names[other]!r:.80} and the {kind} {names[at]!r:.80} are the same "
                "text to the model, which could not tell them apart. Reword or drop one.",
            )

    def _embedded(self, names: list[str], prompt: str) -> Tensor:
        """[names, width], at unit length."""
        texts = [prompt.replace("{}", name) for name in names]  # other braces are plain text
        config = self.tower.config.text_config
        limit = min(self.tokenizer.model_max_length, config.max_position_embeddings)
        for text, ids in zip(texts, self.tokenizer(texts, verbose=False)["input_ids"], strict=True):
            require(
                len(ids) <= limit,
                f"The text {text!r:.80} has {len(ids)} tokens, and the model reads {limit}. "
                "Shorten the name or the prompt.",
            )
            require(
                max(ids) < config.vocab_size,
                f"The model has embeddings for {config.vocab_size:,} tokens, and the tokenizer "
                f"gives token {max(ids):,}. Pass the processor that it was trained with.",
            )
        # SigLIP pools its last position, which in training was always the limit.
        fixed = config.model_type.startswith("siglip")
        padding = {"padding": "max_length", "max_length": limit} if fixed else {"padding": True}
        taken, parts = inspect.signature(self.tower.get_text_features).parameters, []
        for at in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = self.tokenizer(texts[at : at + _TEXTS_AT_ONCE], **padding, return_tensors="pt")
            inputs = {name: x.to(self.tower.device) for name, x in batch.items() if name in taken}
            output = self.tower.get_text_features(**inputs, return_dict=True)
            parts.append(widen(output.pooler_output))
        return F.normalize(torch.cat(parts), dim=1)
