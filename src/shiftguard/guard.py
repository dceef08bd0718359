"""The guard: the one place where the model, the data and the methods meet."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

from shiftguard import adapters, detectors, progress, saving
from shiftguard.adapters import Adapter, Feed
from shiftguard.calibration.drift import DriftMonitor
from shiftguard.calibration.threshold import Promise, Threshold
from shiftguard.data import Source, open_data
from shiftguard.detectors import Detector
from shiftguard.detectors.watching import lookout_for, monitor_for
from shiftguard.errors import require
from shiftguard.extraction import default_batch_size, prepared_batches
from shiftguard.fitting import Gathering
from shiftguard.models import Inputs, TappedModel, load_model
from shiftguard.models.head import Task
from shiftguard.models.loading import DeviceLike, ModelLike
from shiftguard.models.preprocessing import Prepared
from shiftguard.models.record import ModelRecord
from shiftguard.parts import Part
from shiftguard.pipeline import Pipeline
from shiftguard.recalibration import recalibrate
from shiftguard.signals import Signals, plain_tensors
from shiftguard.verdict import Judged, Verdict

_STREAM_BATCH = 64  # what adapters' published settings assume


class SavedGuard(Part):
    model: ModelRecord
    pipeline: Pipeline


class Guard:
    """Wraps a trained model, to flag the inputs that it does not know and adapt to shifted ones.

    Args:
        model: A hub name, a model folder or an `nn.Module`. It is never modified.
        detector: A name from `detectors.names()`, a configured detector, or None.
        adapter: A name from `adapters.names()`, a configured adapter, or None.
        false_alarms: The share of normal inputs that may be flagged.
        certainty: The probability, over the calibration sample, that this share holds.
        head: The path of the layer that gives the logits, or "probe" to learn a new head.
        preprocess: A transform from a PIL image to a tensor, torchvision weights, a tokenizer,
            or a function from a list of texts to tensors. Hub models bring their own.
        classes: The class names, for a model that has none.
        task: "multi-label" or "regression", for a module whose outputs are no single choice.
        device: By default a GPU for a model by name, and a module's own device.
        batch_size: Rows for each verdict of `stream`, and for each step of an adapter.
        precision: "bfloat16" or "float16" runs a copy of the weights in half precision.
        fast_decoding: Whether large JPEGs are decoded at a reduced size.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        detector: str | Detector | None = "auto",
        adapter: str | Adapter | None = None,
        false_alarms: float = 0.05,
        certainty: float = 0.9,
        head: str | None = None,
        preprocess: Any = None,
        classes: Sequence[str] | None = None,
        task: Task | None = None,
        device: DeviceLike = None,
        batch_size: int | None = None,
        precision: str | None = None,
        fast_decoding: bool = False,
    ) -> None:
        require(
            batch_size is None or (isinstance(batch_size, int) and batch_size > 0),
            f"batch_size must be a whole number above 0, not {batch_size!r}.",
        )
        pipeline = Pipeline(
            None if detector is None else detectors.registry.create(detector),
            None if adapter is None else adapters.registry.create(adapter),
            Promise(false_alarms, certainty),
            batch_size or _STREAM_BATCH,
        )
        tapped = load_model(
            model,
            head=head,
            preprocess=preprocess,
            classes=classes,
            task=task,
            device=device,
            precision=precision,
            fast_decoding=fast_decoding,
        )
        if adapter is None:
            pipeline.batch_size = batch_size or default_batch_size(tapped)
        self.__setstate__({"model": tapped, "pipeline": pipeline})

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "pipeline": self.pipeline}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model: TappedModel = state["model"]
        self.pipeline: Pipeline = state["pipeline"]
        self._lock = threading.RLock()
        self._bound_to: TappedModel | None = None

    @property
    def detector(self) -> Detector | None:
        return self.pipeline.detector

    @property
    def adapter(self) -> Adapter | None:
        return self.pipeline.adapter

    @property
    def drift(self) -> DriftMonitor | None:
        """The stream's monitor, once the guard is fitted with a detector or the safe adapter."""
        return self.pipeline.monitor

    @property
    def classes(self) -> list[str] | None:
        return self.model.classes

    @property
    def p_threshold(self) -> float | None:
        """A row is unknown when its p-value is at most this."""
        return self.pipeline.threshold.p_value if self.pipeline.threshold else None

    def fit(self, held_out: Any, *, train: Any = None, outliers: Any = None) -> Self:
        """Fits the detector and sets the threshold. If it fails, the guard stays as it was.

        Args:
            held_out: Normal data that the model was not trained on.
            train: More normal data, for the probe and the detector's statistics only.
            outliers: Examples of unknown inputs.
        """
        old = self.pipeline
        detector, adapter = (
            old.detector and old.detector.fresh(),
            old.adapter and old.adapter.fresh(),
        )
        new = Pipeline(detector, adapter, old.promise, old.batch_size)

        def check(model: TappedModel) -> None:
            if detector:
                detector.check(model)
            if adapter:
                adapter.bind(model)

        source = self._open(held_out)
        with plain_tensors():
            material = Gathering(
                source,
                None if train is None else self._open(train),
                None if outliers is None else self._open(outliers),
                new.promise if detector else None,
                new.needs(self.model),
                max(new.batch_size, default_batch_size(self.model)),
                check,
                new.adapter_watches,
                detector.wishes(self.model) if detector else (),
            ).run(self.model)
            new.census = material.census
            if detector:
                with progress.task(f"Fitting {detector.name}"):
                    detector.fit(material.reference)
                    new.threshold = Threshold.fit(material.calibration.map(detector), new.promise)
                    if not new.adapter_watches:
                        new.lookout = material.reference.shared(lookout_for)
                        new.drift = monitor_for(material.calibration, new.lookout, detector)
            if adapter:
                adapter.fit(material.normal(source, new.batch_size))
        with self._lock:
            self.model, self.pipeline, self._bound_to = material.model, new, None
        return self

    def calibrate(self, held_out: Any) -> Self:
        """Sets the threshold again, on normal data scored through the frozen adapter."""
        self.require_fitted()
        with self._lock, plain_tensors():
            recalibrate(self.pipeline, self.model, self._open(held_out), self._get_ready)
        return self

    def __call__(self, inputs: Any) -> Verdict:
        """One verdict for all rows, in input order."""
        return self._verdict(list(self._judge_all(inputs)))

    def stream(self, inputs: Any) -> Iterator[Verdict]:
        """One verdict for each batch, in constant memory."""
        return (self._verdict([judged]) for judged in self._judge_all(inputs))

    def signals(self, inputs: Inputs) -> Signals:
        """The adapted model's signals for one batch of finite inputs."""
        with self._running(inputs):
            return self.pipeline.signals(Feed(self.model, inputs, self.pipeline.needs(self.model)))

    def reset(self) -> None:
        """Forgets the stream: the adapter's state and the drift monitor's."""
        with self._lock:
            for part in filter(None, (self.adapter, self.drift)):
                part.reset()
            if self.pipeline.calibrated_revision != 0:  # the state that it was set for is gone
                self.pipeline.calibrated_revision = None
            self._bound_to = None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes everything but the model's weights, the state of the stream included."""
        self.require_fitted()
        self.model.require_unchanged()
        with self._lock:
            saving.write(Path(folder), SavedGuard(ModelRecord.of(self.model), self.pipeline))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes model, detector and threshold as one ONNX file, and checks it."""
        from shiftguard.export import export

        self.require_fitted()
        with self._lock, plain_tensors():
            export(self.model, self.pipeline, Path(path))

    def __repr__(self) -> str:
        model = self.model.name or type(self.model.module).__name__
        return f"Guard({model}, detector={self.detector!s}, adapter={self.adapter!s})"

    def _open(self, data: Any) -> Source:
        return open_data(data, self.model.modality)

    def require_fitted(self) -> None:
        needed = self.detector or (self.adapter and self.adapter.needs_held_out)
        require(
            self.pipeline.census or not (needed or self.model.probed),
            "This guard is not fitted. Call fit(held_out), or pass held_out= to adapt, with normal "
            "data that the model was not trained on.",
        )

    def _judge_all(self, inputs: Any) -> Iterator[Judged]:
        self.require_fitted()
        batches = prepared_batches(self.model, self._open(inputs), self.pipeline.batch_size)
        return map(self._judge, batches)

    def _judge(self, prepared: Prepared) -> Judged:
        with self._running(prepared.inputs):
            judged = self.pipeline.judge(self.model, prepared)
            with self._lock:
                return self.pipeline.watch(judged)

    def _verdict(self, batches: list[Judged]) -> Verdict:
        return Verdict.of(batches, self.pipeline.column_names(self.model), self.classes)

    def _get_ready(self, inputs: Inputs) -> None:
        with self._lock:
            if self._bound_to is not self.model:
                self.model.trace(inputs)
                if self.adapter:
                    self.adapter.bind(self.model)
                self._bound_to = self.model

    @contextmanager
    def _running(self, inputs: Inputs | None) -> Iterator[None]:
        """Without an adapter, threads run the model side by side."""
        with plain_tensors(), self._lock if self.adapter else nullcontext():
            if inputs is not None:
                self._get_ready(inputs)
            yield


def load(
    folder: str | os.PathLike[str],
    model: ModelLike | None = None,
    *,
    preprocess: Any = None,
    device: DeviceLike = None,
) -> Guard:
    """Opens a saved guard. A module or a preprocessing function of your own is passed again."""
    with plain_tensors():
        saved = saving.read(Path(folder), SavedGuard)
        tapped = saved.model.restore(model, preprocess, device)
        guard = Guard.__new__(Guard)
        guard.__setstate__({"model": tapped, "pipeline": saved.pipeline.to(tapped.device)})
    return guard
