"""What a saved guard holds. `saving` puts it on disk."""

from pathlib import Path
from typing import Any, Self

from shiftguard.guard.fitted import Fitted
from shiftguard.guard.settling import restored, saved_range
from shiftguard.guard.stream import Stream
from shiftguard.modalities import Images
from shiftguard.modalities.image.values import FORMAT_1
from shiftguard.models import TappedModel
from shiftguard.models.loading import DeviceLike, EncoderLike, ModelLike
from shiftguard.models.record import ModelRecord
from shiftguard.parts import Part


class SavedGuard(Part, tag="guard"):
    model: ModelRecord
    fitted: Fitted
    stream: Stream
    value_range: tuple[Any, ...] | None = FORMAT_1  # of images of more than 8 bits
    view: tuple[Any, ...] | None = None  # of whole images; a function of the user's is not saved

    @classmethod
    def of(cls, model: TappedModel, fitted: Fitted, stream: Stream, folder: Path) -> Self:
        view = model.modality.view if isinstance(model.modality, Images) else None
        return cls(ModelRecord.of(model, folder), fitted, stream, saved_range(model), view)

    def restore(
        self,
        folder: Path,
        model: ModelLike | None,
        preprocess: Any,
        device: DeviceLike,
        encoder: EncoderLike | None = None,
    ) -> tuple[TappedModel, Fitted, Stream]:
        tapped = self.model.restore(folder, model, preprocess, device, encoder)
        tapped.modality = restored(tapped, self.value_range)
        if isinstance(tapped.modality, Images):
            tapped.modality = tapped.modality.with_view(self.view)
        return tapped, self.fitted.to(tapped.device), self.stream.to(tapped.device)
