"""What a saved guard holds. `saving` puts it on disk."""

from pathlib import Path
from typing import Any, Self

from shiftguard.guard.fitted import Fitted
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
    # These stand beside the preprocessing, which may be a function of the user's.
    value_range: tuple[Any, ...] | None = FORMAT_1  # of images of more than 8 bits
    view: tuple[Any, ...] | None = None  # of whole images

    @classmethod
    def of(cls, model: TappedModel, fitted: Fitted, stream: Stream, folder: Path) -> Self:
        images = model.modality if isinstance(model.modality, Images) else None
        settled = (images.value_range, images.view) if images else (None, None)
        return cls(ModelRecord.of(model, folder), fitted, stream, *settled)

    def restore(
        self,
        folder: Path,
        model: ModelLike | None,
        preprocess: Any,
        device: DeviceLike,
        encoder: EncoderLike | None = None,
    ) -> tuple[TappedModel, Fitted, Stream]:
        return self.around(self.model.restore(folder, model, preprocess, device, encoder))

    def around(self, model: TappedModel) -> tuple[TappedModel, Fitted, Stream]:
        if isinstance(model.modality, Images):
            model.modality = model.modality.with_value_range(self.value_range).with_view(self.view)
        return model, self.fitted.to(model.device), self.stream.to(model.device)
