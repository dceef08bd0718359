"""Setting up a drift monitor from the rows that a detector was fitted and calibrated on."""

from shiftguard.calibration.drift import DriftMonitor
from shiftguard.calibration.lookout import Lookout
from shiftguard.detectors.base import Detector
from shiftguard.detectors.reference import Reference

_AXIS_ROWS = 1000


def lookout_for(data: Reference) -> Lookout:
    sample = data.sample(_AXIS_ROWS)
    return Lookout.fit(sample.map(lambda signals: signals.features), sample.labels)


def monitor_for(calibration: Reference, lookout: Lookout, detector: Detector) -> DriftMonitor:
    observed = calibration.map(lambda signals: lookout(signals, detector(signals)))
    return DriftMonitor.fit(observed, calibration.labels, calibration.classes)
