"""The part of a guard that judges a stream."""

import copy
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

from shiftguard.adapters import Adapter, Feed
from shiftguard.core import Inputs, Signals, plain_tensors
from shiftguard.core.digests import digest
from shiftguard.core.threads import one_thread
from shiftguard.core.transfers import on_default_stream, wait_for_own_stream
from shiftguard.data import Batch, Source, open_data
from shiftguard.data.prefetch import prefetch
from shiftguard.data.prepared import Prepared
from shiftguard.detectors import Detector
from shiftguard.detectors.with_outliers import WithOutliers
from shiftguard.drift.monitor import DriftMonitor
from shiftguard.errors import require
from shiftguard.feedback.accuracy import Accuracy
from shiftguard.feedback.classes import OnFirstProbe
from shiftguard.guard import captured
from shiftguard.guard.extraction import prepared_batches
from shiftguard.guard.fitted import Fitted
from shiftguard.guard.judging import judge, judge_adapted, watch
from shiftguard.guard.recalibration import follow_promise
from shiftguard.guard.stream import Stream
from shiftguard.guard.verdict import Judged, Verdict
from shiftguard.modalities import Modality
from shiftguard.models import TappedModel
from shiftguard.models.accelerate.accelerator import CHECKS, hurry
from shiftguard.models.accelerate.engine import Engine
from shiftguard.models.accelerate.int8 import Agreement


class BaseGuard:
    """Judges a stream with a model and its fitted parts. `Guard` adds what fits and saves them."""

    def __getstate__(self) -> tuple[TappedModel, Fitted, Stream]:
        return self.model, self.fitted, self.state

    def __setstate__(self, state: tuple[TappedModel, Fitted, Stream]) -> None:
        self.model, self.fitted, self.state = state
        self._lock = threading.RLock()

    @property
    def detector(self) -> Detector | None:
        """The out-of-distribution detector."""
        detector = self.fitted.detector
        while isinstance(detector, OnFirstProbe | WithOutliers):
            detector = detector.detector
        return detector

    @property
    def adapter(self) -> Adapter | None:
        """The test-time adapter, with what it has learnt from this stream."""
        return self.state.adapter

    @property
    def drift(self) -> DriftMonitor | None:
        """The stream's monitor, once the guard is fitted with a detector or the adapter `auto`."""
        return self.state.monitor

    @property
    def classes(self) -> list[str] | None:
        """The names that `Verdict.label` indexes."""
        return self.model.classes

    @property
    def p_threshold(self) -> float | None:
        """A row is unknown when its p-value is at most this."""
        return self.fitted.threshold.p_value if self.fitted.threshold else None

    @property
    def accuracy(self) -> Accuracy | None:
        """On the rows that set the threshold, if they have labels."""
        return self.fitted.accuracy

    @property
    def agreement(self) -> Agreement | None:
        """Of a model in int8 with itself in float32, as `fit` has measured it."""
        return self.model.int8.agreement if self.model.int8 else None

    @property
    def runtime(self) -> str:
        """What runs the model now: "PyTorch", "ONNX Runtime" or "CUDA graph"."""
        if captured.is_captured(self.fitted):
            return "CUDA graph"
        return Engine.name if self.model.has_engine else "PyTorch"

    def warm_up(self, inputs: Any) -> Self:
        """Moves the model to its fastest runtime now, and not in the background of a long job.

        Args:
            inputs: A few rows like those to come. No stream sees them.

        Returns:
            The guard.

        Raises:
            ShiftguardError: The guard is not fitted, or the model cannot take this data.
        """
        self.require_fitted()
        model, fitted, _ = self.__getstate__()
        with plain_tensors(), hurry():
            for prepared in prepared_batches(model, self._open(inputs), fitted.batch_size):
                for _ in range(CHECKS + 1):
                    _judged_alone(model, fitted, prepared)
        return self

    def new_stream(self) -> Self:
        """Returns a guard with a drift monitor and an adapter state of its own, which have seen no
        row. It shares this one's model and fitted parts, as they are now."""
        with self._lock:
            return self.with_stream(self.state.at_start())

    def __call__(self, inputs: Any) -> Verdict:
        """Judges the next rows of the stream.

        Args:
            inputs: Any form of data: a path, a list, a tensor, a dataset or a `Data`.

        Returns:
            One verdict for all rows, in input order. A row that cannot be read has an `error`.

        Raises:
            ShiftguardError: The guard is not fitted, or the model cannot take this data.
        """
        if self.adapter or self.model.device.type not in captured.DEVICES:
            with one_thread(self.model.has_engine):
                return self._verdict([judged for _, judged in self.judged(inputs)])
        return self._verdict(list(self._judged_ahead(inputs)))

    def stream(self, inputs: Any) -> Iterator[Verdict]:
        """Judges as a call does, in constant memory.

        Args:
            inputs: Any form of data, which may be endless.

        Returns:
            An iterator of one verdict for each batch.

        Raises:
            ShiftguardError: The guard is not fitted, or the model cannot take this data.
        """
        return (self._verdict([judged]) for _, judged in self.judged(inputs))

    def signals(self, inputs: Inputs) -> Signals:
        """The adapted model's signals for one batch of finite inputs."""
        with plain_tensors(), self._lock:
            self.state.bind(self.model, inputs)
            feed = Feed(self.model, inputs, self.model.encoder_needs)
            return self.state.adapt(self.fitted, feed, len(inputs))[0]

    def reset(self) -> None:
        """Forgets the stream: the adapter's state and the drift monitor's."""
        with self._lock:
            self.state.reset()

    @property
    def stream_name(self) -> str:
        """Tells this guard's saved streams from those of another fit."""
        return self.fitted.stream_name or digest(self.fitted, self.state)[:16]

    def with_stream(self, stream: Stream) -> Self:
        """A guard that shares this one's model and fitted parts, and goes on with `stream`."""
        other = copy.copy(self)
        other.state = stream
        follow_promise(stream, self.fitted)
        return other

    def with_modality(self, modality: Modality) -> Self:
        """A guard that shares all with this one, and reads its inputs another way."""
        other = copy.copy(self)
        other.model = copy.copy(self.model)
        other.model.modality = modality
        return other

    def without_adapter(self) -> Self:
        """A guard that judges with the unadapted model, and goes on watching for drift.

        Raises:
            ShiftguardError: `calibrate` has set the threshold through the adapter.
        """
        require(
            self.state.is_unadapted,
            "This guard's threshold was calibrated through its adapter, and means nothing without "
            "it. Keep the adapter, or fit a guard that has none.",
        )
        return self.with_stream(Stream(copy.deepcopy(self.drift), None))

    def _open(self, data: Any) -> Source:
        wait_for_own_stream(self.model.device)
        return open_data(data, self.model.modality, self.classes)

    def require_fitted(self) -> None:
        """Raises a `ShiftguardError` if the guard cannot judge before `fit`."""
        needed = self.detector or (self.adapter and self.adapter.needs_held_out)
        require(
            self.fitted.rows or not (needed or self.model.probed or self.model.precision == "int8"),
            "This guard is not fitted. Call fit(held_out), or pass held_out= to adapt, with normal "
            "data that the model was not trained on.",
        )

    def _verdict(self, batches: Sequence[Judged]) -> Verdict:
        return Verdict.of(batches, self.fitted.column_names(self.model), self.classes)

    def judged(self, inputs: Any) -> Iterator[tuple[Batch, Judged]]:
        """Each batch with all its columns, before they are made a verdict."""
        self.require_fitted()
        batches = prepared_batches(self.model, self._open(inputs), self.fitted.batch_size)
        return ((prepared.batch, self._judge(prepared)) for prepared in batches)

    def _judged_ahead(self, inputs: Any) -> Iterator[Judged]:
        """The monitor reads one batch while a GPU runs the next."""
        self.require_fitted()
        (model, fitted, stream), source = self.__getstate__(), self._open(inputs)
        batches = prepared_batches(model, source, fitted.batch_size)
        judged = (_judged_alone(model, fitted, prepared) for prepared in batches)
        several = source.size is not None and source.size > fitted.batch_size
        for batch in prefetch(judged) if several and model.example is not None else judged:
            with self._lock:
                batch = watch(stream, batch)
            yield batch

    def _judge(self, prepared: Prepared) -> Judged:
        """Without an adapter, threads run the model side by side."""
        with (
            plain_tensors(),
            on_default_stream(self.model.device),
            one_thread(self.model.has_engine),
        ):
            with self._lock:
                model, fitted, stream = self.__getstate__()
                if prepared.inputs is not None:
                    stream.bind(model, prepared.inputs)
                if stream.adapter:
                    return judge_adapted(model, fitted, stream, prepared)
            judged = judge(model, fitted, prepared)
            with self._lock:
                return watch(stream, judged)


def _judged_alone(model: TappedModel, fitted: Fitted, prepared: Prepared) -> Judged:
    with plain_tensors(), on_default_stream(model.device):
        return judge(model, fitted, prepared)
