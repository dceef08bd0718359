"""What a saved guard remembers of its model: everything but the weights."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

from shiftguard.core import Head
from shiftguard.core.concepts import ConceptHead
from shiftguard.core.digests import digest
from shiftguard.core.head import Task
from shiftguard.errors import ShiftguardError, require
from shiftguard.modalities import Modality, Vectors
from shiftguard.modalities.text.texts import TextFunction
from shiftguard.modalities.text.tokenizer import Tokenizer
from shiftguard.models import texts, zero_shot
from shiftguard.models.accelerate.int8 import Int8
from shiftguard.models.checkpoints import UNUSED_BY_ENCODERS
from shiftguard.models.dual_encoder import ImageTower
from shiftguard.models.encoder import paired_with, split_encoder
from shiftguard.models.fingerprints import Digests, differing, matches_format_1, weight_digests
from shiftguard.models.heads import HeadSite
from shiftguard.models.loading import DeviceLike, EncoderLike, ModelLike, Opened, Origin, open_model
from shiftguard.models.pooling import Pooling
from shiftguard.models.preprocessing import given_preprocessing
from shiftguard.models.sentences import SentenceModel
from shiftguard.models.stand_in import StandIn
from shiftguard.models.tapped import TappedModel
from shiftguard.models.witness import Witness, agree, witness
from shiftguard.parts import Part

_RESTORED = (
    *("class_names", "task", "pooling", "entry", "head_path"),
    *("probed", "probe", "signature", "precision", "shares_inputs", "accelerate", "int8"),
)


class ModelRecord(Part, tag="model"):
    role: ClassVar[str] = "model"  # the argument of `load` that passes it again

    fingerprint: Digests | str  # format 1 has one for all the weights
    name: str | None
    preprocess: Modality | None
    site: HeadSite | None
    class_names: list[str] | None
    task: Task | None
    pooling: Pooling | None
    entry: str
    head_path: str | None
    probed: bool
    probe: Head | None
    signature: dict[str, Any] | None
    precision: str | None
    as_format_1: bool = True
    revision: str | None = None
    base_revision: str | None = None
    relative_path: str | None = None  # of a model's folder, from the guard's
    witness: Witness | None = None  # this and `prefix` stand for a function of the user's
    prefix: str = ""
    encoder: "EncoderRecord | None" = None
    shares_inputs: bool = False
    accelerate: bool = True
    int8: Int8 | None = None
    concepts: ConceptHead | None = None  # of a zero-shot classifier: all that its text tower gave
    text_digest: str | None = None  # of that tower's weights

    @classmethod
    def of(cls, model: TappedModel, folder: Path | None = None) -> Self:
        """`folder` is where the guard is to be saved."""
        modality, restored = model.modality, {name: getattr(model, name) for name in _RESTORED}
        preprocess = None if modality.user_code else modality
        record = cls({}, model.name, preprocess, model.site, **restored)
        if isinstance(model, StandIn):
            record = replace(record, fingerprint=model.brief.digests, **model.brief.origin)
        else:
            record = replace(record, **vars(Origin.of(model.module)))
            record.fingerprint = weight_digests(model.module, record._is_unused)
            if isinstance(tower := model.module, ImageTower) and tower.head is not None:
                record.concepts, record.text_digest = tower.head.concepts(), tower.text_digest
        if modality.user_code:
            record.witness, record.prefix = witness(modality), getattr(modality, "prefix", "")
        if folder and model.name and Path(model.name).is_absolute():
            with suppress(ValueError):  # on another drive
                record.relative_path = Path(
                    os.path.relpath(model.name, folder.resolve())
                ).as_posix()
        record.encoder = EncoderRecord.of(model.encoder, folder) if model.encoder else None
        return record

    def restore(
        self,
        folder: Path,
        model: ModelLike | None,
        preprocess: Any,
        device: DeviceLike,
        encoder: EncoderLike | None = None,
    ) -> TappedModel:
        """The guard's model, from where it now is if not `model`, and checked."""
        *nearby, last = self._places(folder) if model is None else [model]
        opened = None
        for place in nearby:
            with suppress(ShiftguardError):
                opened = opened or self._opened(place, device)
        opened = opened or self._opened(last, device)
        modality = self._modality(opened, preprocess).for_model(opened.module)
        tapped = self.completed(
            TappedModel(opened.module, opened.name, modality, settings=opened.settings)
        )
        tapped.watch.seal()
        if self.encoder is None:
            require(encoder is None, "This guard has no encoder. Leave it out, or fit with it.")
            return tapped
        return paired_with(tapped, self.encoder.restore_beside(tapped, folder, encoder))

    def completed(self, model: TappedModel) -> TappedModel:
        self.to(model.device)
        for name in _RESTORED:
            setattr(model, name, getattr(self, name))
        model.attach(self.site)
        return model

    def _places(self, folder: Path) -> list[str | Path]:
        if self.name is None:
            raise ShiftguardError(
                f"This guard's {self.role} is a module of your own. Pass it again: "
                f"sg.load(folder, {self.role}=module), or --{self.role} package.module:function."
            )
        saved, folder = Path(self.name), folder.resolve()
        if not (saved.is_absolute() or self.relative_path):
            return [self.name]
        moved = [folder / self.relative_path] if self.relative_path else []
        places = (*moved, saved, folder.parent / saved.name, folder / saved.name)
        found = list(dict.fromkeys(x.resolve() for x in places if x.is_dir()))
        require(
            found,
            f"The guard's {self.role} was in {self.name}, and is neither there nor beside the "
            f"guard. Pass its folder: sg.load(folder, {self.role}=...), or --{self.role}.",
        )
        return [*found]

    def _opened(self, model: ModelLike, device: DeviceLike) -> Opened:
        origin = Origin(as_format_1=self.as_format_1)
        if isinstance(model, str) and model == self.name:
            origin = Origin(self.revision, self.base_revision, self.as_format_1)
        opened = open_model(model, device, self.precision, origin)
        module, which = opened.module, ""
        if self.concepts and isinstance(module, ImageTower):
            require(
                module.text_digest == self.text_digest,
                "The weights of the model's text tower, or their precision, differ from those that "
                "the guard was fitted with. Pass the original as model=, or fit again.",
            )
            module.attach(self.concepts)
        if isinstance(self.fingerprint, str):
            same = matches_format_1(module, self.fingerprint)
        else:
            names = differing(module, weight_digests(module, self._is_unused), self.fingerprint)
            same, which = not names, f" ({', '.join(names[:2])}{', ...' if names[2:] else ''})"
        require(
            same,
            f"The {self.role}'s weights, or their precision, differ from those that the guard was "
            f"fitted with{which}. Pass the original as {self.role}=, or fit again.",
        )
        if opened.sentence and opened.sentence.pooling and self.pooling:
            require(
                digest(opened.sentence.pooling) == digest(replace(self.pooling, skip=0)),
                f"The {self.role}'s pooling, or the layers after it, differ from those that the "
                f"guard was fitted with. Pass the original as {self.role}=, or fit again.",
            )
        return opened

    def _is_unused(self, name: str) -> bool:
        is_replaced = ".original_module." in name  # by the copy that PEFT has trained
        encodes = self.pooling and not self.site
        return is_replaced or bool(encodes and UNUSED_BY_ENCODERS.search(name))

    def _modality(self, opened: Opened, given: Any) -> Modality:
        saved = self.preprocess
        if isinstance(saved, Tokenizer):
            # Format 1 could hold a window that the model fails on.
            limit = texts.position_limit(opened.module) or saved.window
            saved = replace(saved, window=min(saved.window, limit))
            texts.allow_batches(opened.module, saved)
        if (given := zero_shot.for_images(given, opened.module)) is None:
            return saved or Vectors()
        given = given.transforms() if hasattr(given, "meta") else given
        # An encoder's files may have set another window than its tokenizer has.
        window = getattr(saved, "window", None) if self.pooling else None
        sentence = opened.sentence or SentenceModel(window=window)
        modality = given_preprocessing(given, opened.module, sentence)
        if isinstance(modality, Tokenizer | TextFunction):
            modality = replace(modality, prefix=getattr(saved, "prefix", self.prefix))
        if type(saved) is Vectors or not (saved or self.witness):  # nothing to compare it with
            return modality
        require(
            _alike(saved, modality) if saved else agree(self.witness or [], witness(modality)),
            "preprocess gives other tensors than the one that the guard was fitted with. "
            + ("Leave it out, since the guard holds its own" if saved else "Pass the original")
            + ", or fit again.",
        )
        return saved or modality


class EncoderRecord(ModelRecord, tag="encoder"):
    role: ClassVar[str] = "encoder"

    def restore_beside(
        self, model: TappedModel, folder: Path, given: EncoderLike | None
    ) -> TappedModel:
        source, preprocess = split_encoder(given)
        require(
            preprocess is not None or self.witness is None,
            "The encoder's preprocessing is a function of your own. Pass it again: "
            "sg.load(folder, encoder=(module, preprocess)).",
        )
        require(
            preprocess is None or not self.shares_inputs,
            "The encoder was fitted on the model's own inputs. Pass it without a preprocessing.",
        )
        encoder = self.restore(folder, source, preprocess, model.device)
        encoder.watch.follow(source)
        return encoder


def _alike(saved: Modality, given: Modality) -> bool:
    if isinstance(saved, Tokenizer) and isinstance(given, Tokenizer):
        if saved.backend.get_vocab() != given.backend.get_vocab():
            return False
        settled = ("padding", "pad_id", "token_types", "split_special_tokens")
        given = replace(given, **{name: getattr(saved, name) for name in settled})
    return agree(witness(saved), witness(given))
