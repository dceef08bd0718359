"""From the user's `model` and `preprocess` arguments to a tapped model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

from shiftguard.core import plain_tensors
from shiftguard.core.head import Task
from shiftguard.errors import ShiftguardError, first_line, require
from shiftguard.modalities import Modality, Vectors
from shiftguard.modalities.image.recipe import ImageRecipe
from shiftguard.modalities.text.texts import TextFunction
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import hub, sentences, texts, zero_shot
from shiftguard.models.checkpoints import load_checkpoint
from shiftguard.models.copies import structural_copy
from shiftguard.models.dual_encoder import ImageTower, is_dual_encoder, is_zero_shot, text_tower
from shiftguard.models.encoder import about_the_encoder, paired_with, split_encoder
from shiftguard.models.precision import cast
from shiftguard.models.preprocessing import given_preprocessing, own_preprocessing
from shiftguard.models.repository import Repository
from shiftguard.models.sentences import SentenceModel
from shiftguard.models.support import require_module, require_supported
from shiftguard.models.tapped import TappedModel

ModelLike = str | os.PathLike[str] | nn.Module
EncoderLike = ModelLike | tuple[ModelLike, Any]  # or with its preprocessing
DeviceLike = str | torch.device | None
Precision = Literal["float32", "bfloat16", "float16", "int8"]


@dataclass(frozen=True)
class Origin:
    """How a module was loaded. Our copy of it carries this, so that a saved guard can repeat it."""

    revision: str | None = None
    base_revision: str | None = None  # under an adapter
    as_format_1: bool = False  # which cast every weight, and left out heads that it did not know

    @staticmethod
    def of(module: nn.Module) -> "Origin":
        return getattr(module, "shiftguard_origin", Origin())


@dataclass(frozen=True)
class Opened:
    """Our copy of a model, and what came with it."""

    module: nn.Module
    repositories: tuple[Repository, ...] = ()  # of a model by name
    tokenizer: Any = None  # this and `sentence` come with an object of sentence-transformers
    sentence: SentenceModel | None = None
    text_tower: Any = None  # of a dual encoder, whose image tower is `module`
    settings: str | None = None  # the digest of a repository's, before they were read

    @property
    def name(self) -> str | None:
        return self.repositories[0].name if self.repositories else None


def load_model(
    model: ModelLike,
    *,
    head: str | None = None,
    preprocess: Any = None,
    prefix: str | None = None,
    classes: Sequence[str] | None = None,
    prompts: str | Sequence[str] | None = None,
    negatives: Sequence[str] | None = None,
    task: Task | None = None,
    device: DeviceLike = None,
    precision: str | None = None,
    fast_decoding: bool = False,
    encoder: EncoderLike | None = None,
    accelerate: bool = True,
) -> TappedModel:
    """A model by name goes to the GPU if there is one; a module stays where it is."""
    require(task in (None, *get_args(Task)), f"task must be one of {get_args(Task)}, not {task!r}.")
    require(
        precision in (None, *get_args(Precision)),
        f"precision must be one of {get_args(Precision)}, not {precision!r}.",
    )
    require(isinstance(prefix, str | None), f"prefix must be a text, not {prefix!r}.")
    require(accelerate or precision != "int8", "int8 is no plain module. Drop accelerate=False.")
    opened = open_model(model, device, precision, Origin())
    module = opened.module
    wants_logits = head != "probe" and task != "embedding" and (classes is not None or task)
    if isinstance(module, ImageTower) and wants_logits:
        require(classes is not None, f"This model has logits for task={task!r} only with classes=.")
        require(
            negatives is None or task in (None, "classification"),
            f"negatives= need classes that exclude each other. Drop them, or task={task!r}.",
        )
        classes = zero_shot.checked_names(classes, "classes")
        tokenizer = zero_shot.tokenizer_of(preprocess, _repositories(opened))
        reader = zero_shot.Reader(opened.text_tower.to(module.model.device), tokenizer)
        module.attach(reader.concepts(classes, prompts, negatives))
    require(
        is_zero_shot(module) or (prompts is None and negatives is None),
        "prompts= and negatives= serve a zero-shot classifier: a CLIP or SigLIP model with "
        'classes=, and without head="probe". Leave them out, or name the classes of such a model.',
    )
    inner = hub.without_adapter(module)
    require_supported(type(inner), getattr(inner, "config", None), type(inner).__name__)
    sentence = opened.sentence or _sentence_model(opened)
    described: dict[str, Any] = hub.describe(module, sentence.pooling)
    described |= {"precision": precision, "accelerate": accelerate, "settings": opened.settings}
    names = classes
    if hasattr(preprocess, "meta"):  # torchvision's weights carry both
        names, preprocess = classes or preprocess.meta.get("categories"), preprocess.transforms()
    if names is not None:
        described["class_names"] = list(map(str, names))
    if task is not None:
        described["task"] = task
    modality: Any = _modality(opened, preprocess, sentence, described.get("entry", ""), prefix)
    if isinstance(modality, Tokenizer) and sentence.pooling and not sentence.pools_prompt:
        sentence.pooling.skip = texts.prompt_tokens(modality)
    if fast_decoding:
        require(
            isinstance(modality, ImageRecipe),
            "fast_decoding needs a known input size, as timm's and torchvision's preprocessing "
            "has. Leave it out for this model.",
        )
        modality = replace(modality, draft=True)
    tapped = TappedModel(module, opened.name, modality, **described)
    if isinstance(modality, ImageRecipe) and accelerate:
        tapped.modality = modality.quickest_for(tapped.device)
    if tapped.pooling:
        tapped.pooling.to(tapped.device)
    tapped = tapped.with_probe(None, None) if head == "probe" else replace(tapped, head_path=head)
    tapped = tapped.with_own_words(classes, task)
    return tapped if encoder is None else paired_with(tapped, _load_encoder(encoder, tapped))


def _load_encoder(given: EncoderLike, model: TappedModel) -> TappedModel:
    """On the model's device and in its precision. Of a classifier, the head's input is read."""
    source, preprocess = split_encoder(given)
    alike = {name: getattr(model, name) for name in ("device", "precision", "accelerate")}
    load = partial(load_model, source, head="probe", **alike)
    with about_the_encoder():
        encoder = load(preprocess=preprocess)
        if type(encoder.modality) is Vectors:
            if isinstance(model.modality, Tokenizer):  # which is tried on it, for its padding
                encoder = load(preprocess=model.modality)
            encoder.shares_inputs = True
    encoder.watch.follow(source)
    encoder.modality = encoder.modality.for_model(encoder.module)
    return encoder


def open_model(model: Any, device: DeviceLike, precision: str | None, origin: Origin) -> Opened:
    """At the revisions of `origin`, where it has any."""
    repositories: tuple[Repository, ...] = ()
    if precision == "int8":  # which is made of float32
        require(str(device or "cpu") == "cpu", f"int8 runs on the CPU, and not on {device}.")
        device, precision = "cpu", "float32"
    tokenizer = sentence = for_texts = settings = None
    with plain_tensors():
        if isinstance(model, str | os.PathLike):
            repository = Repository.open(model, origin.revision)
            settings = repository.settings_digest()
            model, repositories = load_checkpoint(
                repository, origin.as_format_1, origin.base_revision
            )
            device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        model = _unwrapped(model)
        if sentences.is_sentence_model(model):
            model, tokenizer, sentence = sentences.from_object(model)
        if is_dual_encoder(type(whole := hub.without_adapter(model))):
            model, for_texts = ImageTower(whole), text_tower(whole)
        module: Any = _moved(structural_copy(model), device)
        if precision and origin.as_format_1:
            module.to(getattr(torch, precision))
        elif precision:
            cast(module, getattr(torch, precision))
    revision, base_revision, *_ = (*(x.revision for x in repositories), None, None)
    module.shiftguard_origin = Origin(revision, base_revision, origin.as_format_1)
    return Opened(module, repositories, tokenizer, sentence, for_texts, settings)


def _unwrapped(model: Any) -> Any:
    require_module(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else _unwrapped(compiled)


def _moved(module: nn.Module, device: DeviceLike) -> nn.Module:
    try:
        return module if device is None else module.to(device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        raise ShiftguardError(
            f'Cannot use the device {device!r}: {first_line(error)} Pass device="cpu".'
        ) from error


def _repositories(opened: Opened) -> tuple[Repository, ...]:
    """A module of transformers remembers where it was loaded from."""
    if opened.repositories or not hub.is_transformer(opened.module):
        return opened.repositories
    found = Repository.if_any(getattr(opened.module, "name_or_path", ""))
    return (found,) if found else ()


def _sentence_model(opened: Opened) -> SentenceModel:
    module: Any = opened.module
    if not hub.is_transformer(module) or module.main_input_name != "input_ids":
        return SentenceModel()
    if hub.classifies(module) and not Path(opened.name or "").is_absolute():
        return SentenceModel()  # so the hub need not be asked
    declared = map(sentences.from_repository, _repositories(opened))
    return next((x for x in declared if x != SentenceModel()), SentenceModel())


def _modality(
    opened: Opened, preprocess: Any, sentence: SentenceModel, entry: str, prefix: str | None
) -> Modality:
    module, given = opened.module, opened.tokenizer if preprocess is None else preprocess
    given = zero_shot.for_images(given, module)
    if given is None:
        modality = own_preprocessing(module, _repositories(opened), sentence) or Vectors()
    else:
        modality = given_preprocessing(given, module, sentence)
    if not isinstance(modality, Tokenizer | TextFunction):
        require(
            not prefix,
            "prefix is put before texts, and this model has no tokenizer. Leave it out, or pass "
            "the tokenizer as preprocess=.",
        )
        return modality
    modality = replace(
        modality, prefix=(modality.prefix or sentence.prompt) if prefix is None else prefix
    )
    if isinstance(modality, TextFunction):
        return modality
    texts.allow_batches(module, modality)
    with plain_tensors():
        texts.choose_padding(module, entry, modality)
    return modality
