"""What a saved guard remembers of its model: everything but the weights."""

from typing import Any, Self

from shiftguard.core import Head
from shiftguard.core.head import Task
from shiftguard.errors import require
from shiftguard.modalities import Modality
from shiftguard.models.copies import fingerprint
from shiftguard.models.heads import HeadSite
from shiftguard.models.loading import DeviceLike, ModelLike, load_model
from shiftguard.models.pooling import Pooling
from shiftguard.models.tapped import TappedModel
from shiftguard.parts import Part

_RESTORED = (
    *("class_names", "task", "pooling", "entry", "head_path"),
    *("probed", "probe", "signature", "precision"),
)


class ModelRecord(Part, tag="model"):
    fingerprint: str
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

    @classmethod
    def of(cls, model: TappedModel) -> Self:
        preprocess = None if model.modality.user_code else model.modality
        restored = {name: getattr(model, name) for name in _RESTORED}
        return cls(fingerprint(model.module), model.name, preprocess, model.site, **restored)

    def restore(self, model: ModelLike | None, preprocess: Any, device: DeviceLike) -> TappedModel:
        model = self.name if model is None else model
        require(
            model is not None,
            "This guard was made from a module of your own. Pass it again: "
            "sg.load(folder, model=module), or --model package.module:function.",
        )
        assert model is not None
        preprocess = self.preprocess if preprocess is None else preprocess
        tapped = load_model(
            model,
            preprocess=preprocess,
            device=device,
            precision=self.precision,
            find_preprocessing=False,
        )
        require(
            fingerprint(tapped.module) == self.fingerprint,
            "The model's weights, or their precision, differ from those that the guard was fitted "
            "with. Pass the original as model=, or fit again.",
        )
        self.to(tapped.device)
        for name in _RESTORED:
            setattr(tapped, name, getattr(self, name))
        tapped.attach(self.site)
        return tapped
