"""The guard: the one place where the model, the data and the methods meet."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from shiftguard import adapters, detectors
from shiftguard.adapters import Adapter
from shiftguard.calibration.threshold import Promise
from shiftguard.core import plain_tensors
from shiftguard.core.head import Task
from shiftguard.detectors import Detector
from shiftguard.detectors.negatives import require_read
from shiftguard.detectors.with_encoder import with_encoder
from shiftguard.errors import require
from shiftguard.guard import saving
from shiftguard.guard.base import BaseGuard
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.fitting import Job, fit_parts, read_rows
from shiftguard.guard.recalibration import ThresholdMove, calibrate
from shiftguard.guard.review.review import Review, review
from shiftguard.guard.saved import SavedGuard
from shiftguard.guard.stream import Stream
from shiftguard.guard.updating import Update, update
from shiftguard.models import TappedModel, load_model
from shiftguard.models.loading import DeviceLike, EncoderLike, ModelLike

_STREAM_BATCH = 64  # what adapters' published settings assume


class Guard(BaseGuard):
    """Wraps a trained model, for out-of-distribution detection and test-time adaptation.

    Args:
        model: A hub name, a model folder or an `nn.Module`. It is never modified.
        detector: A name from `detectors.names()`, which may have options as in "knn(k=5)", a
            configured detector, or None.
        adapter: Likewise, from `adapters.names()`.
        encoder: A second, general encoder, whose features the detector reads beside the model's:
            a hub name, a folder, a module, or a (module, preprocess) pair. It sees the same files
            or texts with its own preprocessing or, if it has none, the model's tensors.
        false_alarms: The share of in-distribution inputs that may be flagged.
        certainty: The probability, over the calibration sample, that this share holds.
        head: The path of the layer that gives the logits, or "probe" to learn a new head.
        preprocess: A transform from a PIL image to a tensor, torchvision weights, a tokenizer,
            or a function from a list of texts to tensors. Hub models bring their own.
        prefix: What to put before each text, such as e5's "query: ". By default, the model's own
            prompt, if sentence-transformers declares one.
        classes: The class names, for a model that has none. With them, a CLIP or SigLIP model is
            a zero-shot classifier.
        prompts: For such a classifier, a text with {} in the place of the name, or several, whose
            embeddings are averaged. By default, "This is a photo of {}."
        negatives: For such a classifier, names of things that are unknown. The detectors `auto`
            and `mcm` read them, and they never become labels.
        task: What a module's output is: "classification", "multi-label", "regression" or
            "embedding". By default it is told from how the output is computed.
        device: By default a GPU for a model by name, and a module's own device.
        batch_size: Rows for each verdict of `stream`, and for each step of an adapter.
        precision: "bfloat16" or "float16" runs a copy of the weights in half precision. "int8"
            runs on the CPU, and is made and checked by `fit`.
        accelerate: Whether the model may move to a faster runtime. False runs the plain module.
        fast_decoding: Whether large JPEGs are decoded at a reduced size.

    Attributes:
        last_move: How far the latest `calibrate` moved the threshold, or None.
        last_update: What the latest `update` has learnt, or None.

    Raises:
        ShiftguardError: The model cannot be loaded, or an option is not valid.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        detector: str | Detector | None = "auto",
        adapter: str | Adapter | None = None,
        encoder: EncoderLike | None = None,
        false_alarms: float = 0.05,
        certainty: float = 0.9,
        head: str | None = None,
        preprocess: Any = None,
        prefix: str | None = None,
        classes: Sequence[str] | None = None,
        prompts: str | Sequence[str] | None = None,
        negatives: Sequence[str] | None = None,
        task: Task | None = None,
        device: DeviceLike = None,
        batch_size: int | None = None,
        precision: str | None = None,
        accelerate: bool = True,
        fast_decoding: bool = False,
    ) -> None:
        require(
            batch_size is None or (isinstance(batch_size, int) and batch_size > 0),
            f"batch_size must be a whole number above 0, not {batch_size!r}.",
        )
        promise = Promise(false_alarms, certainty)
        detector = None if detector is None else detectors.registry.create(detector)
        adapter = None if adapter is None else adapters.registry.create(adapter)
        require_read(negatives, [detector])
        if encoder is not None:
            require(
                detector or (adapter and adapter.follows_drift),
                "encoder= serves the detector and the drift monitor, and this guard has neither. "
                "Leave it out, or choose a detector.",
            )
            detector = detector and with_encoder(detector)
        tapped = load_model(
            model,
            head=head,
            preprocess=preprocess,
            prefix=prefix,
            classes=classes,
            prompts=prompts,
            negatives=negatives,
            task=task,
            device=device,
            precision=precision,
            fast_decoding=fast_decoding,
            encoder=encoder,
            accelerate=accelerate,
        )
        tapped.watch.follow(model)
        tapped.modality = tapped.modality.for_model(tapped.module)
        batch_size = batch_size or (_STREAM_BATCH if adapter else tapped.modality.batch_size)
        self.__setstate__((tapped, Fitted(promise, batch_size, detector), Stream(None, adapter)))

    def __setstate__(self, state: tuple[TappedModel, Fitted, Stream]) -> None:
        super().__setstate__(state)
        self.last_move: ThresholdMove | None = None
        self.last_update: Update | None = None

    def fit(self, held_out: Any, *, train: Any = None, outliers: Any = None) -> Self:
        """Fits the detector, sets the conformal threshold and starts a new stream.

        Args:
            held_out: In-distribution data that the model was not trained on.
            train: More in-distribution data, for the probe and the detector's statistics only.
            outliers: Examples of out-of-distribution inputs.

        Returns:
            The guard.

        Raises:
            ShiftguardError: The data is unreadable, too small for the promise, or has labels that
                are not the model's classes. The guard then stays as it was.
            UnsoundError: The detector or the adapter does not suit this model.
        """
        detector = self.detector and self.detector.fresh()
        adapter = self.adapter and self.adapter.fresh()
        require(
            outliers is None or detector or (adapter and adapter.follows_drift),
            "This guard has no detector to catch outliers with. Leave them out, or choose one.",
        )
        blank = Fitted(self.fitted.promise, self.fitted.batch_size, detector)
        more = (None if x is None else self._open(x) for x in (train, outliers))
        job = Job.of(self.model, blank, adapter, [self._open(held_out), *more])
        with plain_tensors():
            rows = read_rows(self.model, job)
            fitted = fit_parts(rows, blank, adapter, retain=True)
        with self._lock:
            self.model, self.fitted, self.state = rows.model, fitted, Stream.start(fitted, adapter)
        return self

    def calibrate(
        self,
        held_out: Any = None,
        *,
        false_alarms: float | None = None,
        certainty: float | None = None,
    ) -> Self:
        """Sets the threshold again, and keeps the detector. The move is logged, and in `last_move`.

        Args:
            held_out: A random sample of new in-distribution data, which is scored through the
                frozen adapter, and restarts the drift monitor. Without it, the threshold comes
                from the stored calibration scores.
            false_alarms: A new rate.
            certainty: A new certainty.

        Returns:
            The guard.

        Raises:
            ShiftguardError: The guard has no detector, the rows are too few for the promise or are
                only flagged ones, or the model is near chance on their labels.
        """
        self.require_fitted()
        with self._lock, plain_tensors():
            self.fitted, self.last_move = calibrate(
                *self.__getstate__(), held_out, false_alarms, certainty
            )
        logging.getLogger("shiftguard").warning("%s", self.last_move)
        return self

    def update(self, normal: Any = None, *, outliers: Any = None) -> Self:
        """Learns from reviewed rows, without the original data. They never set the threshold.

        Args:
            normal: Rows that were fine. A label that a probe lacks becomes a class, from 5 rows
                on. Or the verdicts, as a file or a DataFrame, with a column `review` that holds
                "ok", "unknown" or the right class.
            outliers: Rows that are confirmed as unknown.

        Returns:
            The guard. `last_update` tells what it has learnt.

        Raises:
            ShiftguardError: The reviews are unclear, a new class has too few rows or the model has
                its own head, or the guard is of format 1. The guard then stays as it was.
        """
        self.require_fitted()
        with self._lock, plain_tensors():
            updated = update(*self.__getstate__(), normal, outliers)
            self.model, self.fitted, self.state, self.last_update = updated
        return self

    def review(self, inputs: Any) -> Review:
        """Judges rows on a new stream, and groups and explains the flagged ones.

        Args:
            inputs: Any form of data. Its labels, if it has any, give the accuracy.

        Returns:
            The review. This guard's own stream stays as it was.

        Raises:
            ShiftguardError: The guard is not fitted, or the model cannot take this data.
        """
        return review(self, inputs)

    def save(self, folder: str | os.PathLike[str], *, stream: bool = False) -> None:
        """Writes everything but the model's weights.

        Args:
            folder: A new or empty folder, or a saved guard, which is replaced.
            stream: Whether to keep the stream too: the drift monitor with any alarm, and what the
                adapter has learnt. An adapter that the threshold was set through is always kept.

        Raises:
            ShiftguardError: The folder holds other files or cannot be written, the model's weights
                have changed, or a plug-in has state that it does not declare.
        """
        self.require_fitted()
        self.model.require_unchanged(exactly=True)
        with self._lock:
            fitted = replace(self.fitted, stream_name=self.stream_name)
            state = self.state if stream else self.state.at_start()
            saving.write(Path(folder), SavedGuard.of(self.model, fitted, state, Path(folder)))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes model, detector and threshold as one ONNX file, and checks it in ONNX Runtime.

        Args:
            path: The file, which appears only if it agrees with the guard.

        Raises:
            UnsoundError: The detector or the adapter needs more than one forward pass.
            ShiftguardError: The model does not export.
        """
        from shiftguard.guard.export import export

        self.require_fitted()
        self.model.require_unchanged(exactly=True)
        with self._lock, plain_tensors():
            export(self.model, self.fitted, self.adapter, Path(path))

    def __repr__(self) -> str:
        return f"Guard({self.model.title}, detector={self.detector!s}, adapter={self.adapter!s})"
